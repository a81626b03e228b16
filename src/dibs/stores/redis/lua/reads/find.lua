--#include listing
--#include reads

local query = args[1]
return reads.page(page(query, query.before, query.limit, true), function(id)
  return find(id) and record_piece(tasks[id], query.slim)
end)
