--#include reads

local ids, slim, with_results = unpack(args, 1, 3)
return reads.page(ids, function(id)
  return record_piece(find(id), slim, with_results)
end)
