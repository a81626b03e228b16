--#include reading

return reading.page(args[1], function(id)
  local task, size = reading.peek(id)
  return task and pack(task.status) or NIL, size
end)
