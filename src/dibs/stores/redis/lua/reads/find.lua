-- Lists one page of the tasks that match a query, newest first.
--
-- Keys: known_lanes, is:STATUS:LANE, wake:leased, tasks, and the hashes of the user's bytes.
-- Arguments: a Query.
-- Reply: Records.
--#include listing
--#include reads

local query = args[1]
return reads.page(page(query, query.before, query.limit, true), function(id)
  return find(id) and record_piece(tasks[id], query.slim)
end)
