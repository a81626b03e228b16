--#include base

local queue, name, paused = unpack(args)
write(paused and 'SADD' or 'SREM', NS .. 'pauses', pair(queue, name))
meta.hint = not paused
return commit(pack(nil))
