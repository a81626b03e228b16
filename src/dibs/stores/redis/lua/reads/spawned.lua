-- Reads up to BATCH_SIZE links, in the order of the parents and then by child.
--
-- Keys: spawned.
-- Arguments: the parents' ids, the id to start after among the first one's children.
-- Reply: [parent, child] for each link.
--#include links

local found, after = {}, args[2]
for _, parent in ipairs(args[1]) do
  if #found == $BATCH_SIZE then
    break
  end
  for _, child in ipairs(links.children(parent, after, $BATCH_SIZE - #found)) do
    found[#found + 1] = { parent, child }
  end
  after = ''
end
return pack(found)
