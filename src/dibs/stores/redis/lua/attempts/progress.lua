-- Sets a running task's progress.
--
-- Keys: tasks, progress.
-- Arguments: task id, token, the progress.
-- Reply: a Verdict.
--#include attempts

local id, token, data = unpack(args)
local verdict = check_token(id, token)
if verdict == 'ok' then
  set_bytes(tasks[id], 'progress', data)
end
return commit(pack(verdict))
