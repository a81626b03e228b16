-- Sets or clears an operator's override of a limit, once for each request id.
--
-- Keys: limit_states, limits, wake:limits, wake:reviews, receipts.
-- Arguments: request id, the limit's key, a Rule or nil.
-- Reply: nil.
--#include history

local request, key, rule = unpack(args, 1, 3)
if not history.receipt('limit:' .. request) then
  limits.override(key, rule)
  history.put_receipt('limit:' .. request)
end
return commit(pack(nil))
