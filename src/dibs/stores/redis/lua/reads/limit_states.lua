--#include wire

local keys = call('ZRANGEBYLEX', NS .. 'limits', '(' .. args[1], '+', 'LIMIT', 0, args[2])
return list(fetch(NS .. 'limit_states', keys))
