-- Exports one page of tasks, oldest first, each with its first pages of history and steps.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: the seq to start after, the most tasks to return.
-- Reply: Bundles.
--#include graph
--#include links
--#include listing
--#include reads

return reads.page(page({}, args[1], args[2], false), function(id)
  local values, pieces = { gathered = graph.gathered(id) }, { record = record_piece(must_find(id)) }
  values.ancestors = links.ancestors(tasks[id])
  pieces.entries, values.more_entries = reads.history(id, '')
  pieces.steps, values.more_steps = reads.steps(id, '', $PAGE_ROWS)
  return object(values, pieces)
end)
