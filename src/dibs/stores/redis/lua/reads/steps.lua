-- Reads one page of a task's steps.
--
-- Keys: steps:ID.
-- Arguments: task id, the start of the page or "".
-- Reply: [time, Steps, the start of the next page or nil].
--#include reads

local steps, rest = reads.steps(args[1], args[2])
return list({ pack(now), steps, pack(rest) })
