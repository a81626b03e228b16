-- Sets or forgets a fair key's weight, once for each request id.
--
-- Keys: weights, shares, receipts.
-- Arguments: request id, fair key, the weight as text or nil.
-- Reply: nil.
--#include history

local request, key, weight = unpack(args, 1, 3)
if not history.receipt('share:' .. request) then
  if weight then
    write('HSET', NS .. 'weights', key, weight)
    write('ZADD', NS .. 'shares', '0', key)
  else
    write('HDEL', NS .. 'weights', key)
    write('ZREM', NS .. 'shares', key)
  end
  history.put_receipt('share:' .. request)
end
return commit(pack(nil))
