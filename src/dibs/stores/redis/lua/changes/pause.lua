-- Adds or removes a pause.
--
-- Keys: pauses, limit_states, wake:reviews.
-- Arguments: queue, name ("" matches any), whether to pause.
-- Reply: nil.
--#include limits

local queue, name, paused = unpack(args)
write(paused and 'SADD' or 'SREM', NS .. 'pauses', pair(queue, name))
meta.notify, meta.no_pauses_or_marks, meta.lane_changes = not paused, 0, meta.lane_changes + 1
if paused then
  -- A limit may be keeping room for a waiter that is now paused. Any that this leaves out wakes soon anyway.
  limits.wake_until(now + $ASKED_LATELY, CHUNK)
end
return commit(pack(nil))
