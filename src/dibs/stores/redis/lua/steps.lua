--#include reading

local steps, rest = reading.steps(args[1], args[2])
return list({ pack(now), steps, pack(rest) })
