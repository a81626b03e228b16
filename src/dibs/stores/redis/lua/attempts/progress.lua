--#include attempts

local id, token, data = unpack(args)
local verdict = check(id, token)
if verdict == 'ok' then
  set_bytes(tasks[id], 'progress', data)
end
return commit(pack(verdict))
