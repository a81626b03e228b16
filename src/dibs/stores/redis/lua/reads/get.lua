-- Reads one page of tasks by id.
--
-- Keys: tasks, and the hashes of the user's bytes.
-- Arguments: ids, whether to leave out payloads and results, whether to read results all the same.
-- Reply: a Record or nil for each id that fits on the page.
--#include reads

local ids, slim, with_results = unpack(args, 1, 3)
return reads.page(ids, function(id)
  return record_piece(find(id), slim, with_results)
end)
