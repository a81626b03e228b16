-- Lists limits in the order of their keys.
--
-- Keys: limits, limit_states.
-- Arguments: the key to start after, the most to return.
-- Reply: LimitStates.
--#include wire

local keys = call('ZRANGEBYLEX', NS .. 'limits', '(' .. args[1], '+', 'LIMIT', 0, args[2])
limits.preload(keys)
return list_of(keys, function(key)
  return pack(limits.get(key).state)
end)
