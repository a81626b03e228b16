-- Whether a pause applies to a lane.
--#include buffer

local function is_paused(lane)
  local matches = { lane.key, pair(lane.queue, ''), pair('', lane.name), pair('', '') }
  return max(unpack(call('SMISMEMBER', NS .. 'pauses', unpack(matches)))) == 1
end
