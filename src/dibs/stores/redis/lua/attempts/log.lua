--#include attempts
--#include history

local id, token, request, data = unpack(args, 1, 4)
if history.receipt('log:' .. request) then
  return pack('ok')
end
local verdict = token and check(id, token) or find(id) and 'ok' or 'missing'
if verdict == 'ok' then
  history.append(id, { at = now, kind = 'line', data = data })
  history.put_receipt('log:' .. request)
end
return commit(pack(verdict))
