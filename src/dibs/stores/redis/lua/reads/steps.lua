-- Reads one page of a task's steps, in order.
--
-- Keys: steps:ID, step_order:ID.
-- Arguments: task id, the start of the page or "", the most to return.
-- Reply: [time, Steps, the start of the next page or nil].
--#include reads

local page, rest = reads.steps(unpack(args))
return list({ pack(now), page, pack(rest) })
