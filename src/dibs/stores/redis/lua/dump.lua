--#include graph
--#include history
--#include pages
--#include reply

local ids = page({}, args[1], args[2], false)
preload(ids)
return list_of(ids, function(id)
  return object({ gathered = graph.gathered(id) }, {
    record = record_piece(indexed(id)),
    entries = list_of(history.entries(id), entry_piece),
    steps = list_of(history.steps(id), step_piece),
  })
end)
