-- Whether a pause applies to a lane.
--#include buffer

local any_pause

local function has_pauses()
  if any_pause == nil then
    any_pause = meta.no_pauses_or_marks == 0 and call('EXISTS', NS .. 'pauses') == 1
  end
  return any_pause
end

local function is_paused(lane)
  if not has_pauses() then
    return false
  elseif lane.paused == nil then
    lane.paused = 1 == max(unpack(
      call('SMISMEMBER', NS .. 'pauses', lane.key, pair(lane.queue, ''), pair('', lane.name), '0:')
    ))
  end
  return lane.paused
end
