-- Moves one batch of lanes from the set of format 1 to `known_lanes`, and drops the two totals that now follow
-- from the others. In the namespace's state, it drops the two wake times, and adds the new counters and the zone
-- map's last block.
--
-- Keys: meta, known_lanes, tallies:LANE, seq_blocks, damaged, and from format 1, lanes, active and ready:LANE.
-- Arguments: see include/migrating.lua.
-- Reply: a Position of migrations.py.
--#include migrating

local OLD_STATE_SIZE, OLD_ID_AT = struct.size('<dddBBBddd'), 18
local SEQ_BLOCK, SEQ_BLOCK_MEMBER = 256, '<dddI4'

-- Every readable task has left the lane for its group, so any that remain are lost. Returns how many it met.
local function report_lost_tasks(lane, most)
  local members = call('ZRANGE', NS .. 'ready:' .. lane, 0, most - 1)
  for _, member in ipairs(members) do
    call('SADD', NS .. 'damaged', string.sub(member, OLD_ID_AT))
    call('ZREM', NS .. 'ready:' .. lane, member)
  end
  return #members
end

local function move_lane(lane)
  local tallies = NS .. 'tallies:' .. lane
  local started, completed, running = unpack(call('HMGET', tallies, 'started', 'completed', 'running'))
  if completed or running then
    call('HSET', tallies, 'not_completed', format('%d', (started or 0) - (completed or 0) - (running or 0)))
    call('HDEL', tallies, 'completed', 'running')
  end
  call('ZADD', NS .. 'known_lanes', '0', lane)
  call('SREM', NS .. 'active', lane)
  call('SREM', NS .. 'lanes', lane)
  position.done = position.done + 1
end

local function extend_state()
  local seq, earliest, latest, count, _ = sunpack('<d', stored_state), 0, 0, 0, nil
  local block = call('ZRANGEBYSCORE', NS .. 'seq_blocks', format('%d', seq - seq % SEQ_BLOCK), '+inf')[1]
  if block then
    _, earliest, latest, count = sunpack(SEQ_BLOCK_MEMBER, block)
  end
  if #stored_state == OLD_STATE_SIZE then
    local front, tombstones_until = sunpack('<c27' .. string.rep('x', 16) .. 'c8', stored_state)
    local added = spack('<ddddddd', NONE, 0, 0, earliest, latest, count, 0)
    call('HSET', KEYS[1], 'state', front .. tombstones_until .. added)
  end
  if block then
    call('ZREM', NS .. 'seq_blocks', block)
  end
end

return take_step(function()
  extend_state()
  local some, budget = call('SRANDMEMBER', NS .. 'lanes', $BATCH_SIZE), $BATCH_SIZE
  for _, lane in ipairs(some) do
    budget = budget - report_lost_tasks(lane, budget)
    if budget == 0 then
      return false
    end
    move_lane(lane)
  end
  return #some < $BATCH_SIZE
end)
