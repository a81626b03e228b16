--#include graph
--#include pages
--#include reading

return reading.page(page({}, args[1], args[2], false), function(id)
  local values, pieces = { gathered = graph.gathered(id) }, { record = record_piece(indexed(id)) }
  pieces.entries, values.more_entries = reading.history(id, '')
  pieces.steps, values.more_steps = reading.steps(id, '')
  return object(values, pieces)
end)
