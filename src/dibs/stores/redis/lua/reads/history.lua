--#include reads

local entries, rest = reads.history(args[1], args[2])
return list({ entries, pack(rest) })
