-- Lists the weights of fair keys, in the order of the keys.
--
-- Keys: shares, weights.
-- Arguments: the key to start after, the most to return.
-- Reply: Shares.
--#include buffer

local shares = call('ZRANGEBYLEX', NS .. 'shares', '(' .. args[1], '+', 'LIMIT', 0, args[2])
for n, weight in ipairs(fetch(NS .. 'weights', shares)) do
  shares[n] = { shares[n], tonumber(weight) or 1 }
end
return pack(shares)
