-- Adds or removes a pause.
--
-- Keys: pauses.
-- Arguments: queue, name ("" matches any), whether to pause.
-- Reply: nil.
--#include buffer

local queue, name, paused = unpack(args)
write(paused and 'SADD' or 'SREM', NS .. 'pauses', pair(queue, name))
meta.notify, meta.no_pauses_or_marks = not paused, 0
return commit(pack(nil))
