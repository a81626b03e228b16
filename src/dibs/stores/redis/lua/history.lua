--#include reading

local entries, rest = reading.history(args[1], args[2])
return list({ entries, pack(rest) })
