--#include reads

local steps, rest = reads.steps(args[1], args[2])
return list({ pack(now), steps, pack(rest) })
