-- Reads one page of tasks' statuses.
--
-- Keys: tasks.
-- Arguments: ids.
-- Reply: a Status or nil for each id that fits on the page.
--#include reads

return reads.page(args[1], function(id)
  local task, size = reads.peek(id)
  return task and pack(task.status) or NIL, size
end)
