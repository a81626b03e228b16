-- Adds a line to a task's history, once for each request id.
--
-- Keys: tasks, entries:ID, receipts.
-- Arguments: task id, token or nil, request id, the line.
-- Reply: a Verdict.
--#include attempts
--#include history

local id, token, request, data = unpack(args, 1, 4)
if history.receipt('log:' .. request) then
  return pack('ok')
end
local verdict = token and check_token(id, token) or find(id) and 'ok' or 'missing'
if verdict == 'ok' then
  history.append(id, { at = now, kind = 'line', data = data })
  history.put_receipt('log:' .. request)
end
return commit(pack(verdict))
