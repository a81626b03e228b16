-- Deletes one page of the namespace's keys. The fixed keys go last and together, so a drop that is cut
-- short can be repeated.
--
-- Keys: all in the namespace.
-- Arguments: a SCAN cursor, which starts at "0".
-- Reply: the next cursor, or "0" at the end.
--#include buffer

local fixed, is_fixed = fixed_keys(), {}
for _, key in ipairs(fixed) do
  is_fixed[key] = true
end
local cursor, keys = unpack(call('SCAN', args[1], 'MATCH', NS .. '*', 'COUNT', 2000))
for _, key in ipairs(keys) do
  if not is_fixed[key] then
    call('UNLINK', key)
  end
end
if cursor == '0' then
  call('UNLINK', unpack(fixed))
end
return pack(cursor)
