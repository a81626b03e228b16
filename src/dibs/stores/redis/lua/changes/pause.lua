-- Adds or removes a pause, once for each request id.
--
-- Keys: pauses, limit_states, wake:reviews, receipts.
-- Arguments: queue, name ("" matches any), whether to pause, a request id or nil.
-- Reply: nil.
--#include history
--#include limits

local queue, name, paused, request = unpack(args, 1, 4)
if request then
  if history.receipt('pause:' .. request) then
    return commit(pack(nil))
  end
  history.put_receipt('pause:' .. request)
end
write(paused and 'SADD' or 'SREM', NS .. 'pauses', pair(queue, name))
meta.notify, meta.no_pauses_or_marks, meta.lane_changes = not paused, 0, meta.lane_changes + 1
if paused then
  -- A limit may be keeping room for a waiter that is now paused. Any that this leaves out wakes soon anyway.
  limits.wake_until(now + $ASKED_LATELY, CHUNK)
end
return commit(pack(nil))
