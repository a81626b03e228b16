--#include reads

return reads.page(args[1], function(id)
  local task, size = reads.peek(id)
  return task and pack(task.status) or NIL, size
end)
