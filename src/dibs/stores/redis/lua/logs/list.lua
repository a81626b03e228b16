-- Lists logs, for an export.
--
-- Keys: log_ids.
-- Arguments: the LogId to start after or nil, the most to return.
-- Reply: LogIds.
--#include buffer

local after, limit = unpack(args, 1, 2)
local from = after and '(' .. pair(unpack(after)) or '-'
local found = call('ZRANGEBYLEX', NS .. 'log_ids', from, '+', 'LIMIT', 0, limit)
for n, id in ipairs(found) do
  found[n] = { unpair(id) }
end
return pack(found)
