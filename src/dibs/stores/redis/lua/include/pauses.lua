--#include base

local function is_paused(lane)
  local found = call('SMISMEMBER', NS .. 'pauses', lane.key, pair(lane.queue, ''), pair('', lane.name), pair('', ''))
  return max(unpack(found)) == 1
end
