--#include base

local queue, name, paused = unpack(args)
write(paused and 'SADD' or 'SREM', NS .. 'pauses', pair(queue, name))
meta.notify, meta.clear = not paused, 0
return commit(pack(nil))
