-- Lists one page of the tasks that match a query, newest first.
--
-- Keys: known_lanes, is:STATUS:LANE, label:LABEL, wake:leased, tasks, and the hashes of the user's bytes.
-- Arguments: a Query.
-- Reply: Records.
--#include labels
--#include listing
--#include reads

local query = args[1]
local ids = query.label and labels.newest(query.label, query.before, query.limit)
  or page(query, query.before, query.limit, true)
return reads.page(ids, function(id)
  return find(id) and record_piece(tasks[id], query.slim)
end)
