-- Reads each lane's counts, totals and oldest due time.
--
-- Keys: known_lanes, pauses, heads, backlog, group:GROUP, and the indexes and tallies of each lane.
-- Arguments: none.
-- Reply: a QueueCounts.
--#include listing
--#include reads

local PRIORITIES = 16

local function earlier(first, second)
  return first and min(first, second or first) or second
end

-- The earliest due time among ready tasks and backlogs, by lane; and whether there were too many to look at all.
local function oldest_due()
  local found, left = {}, $BACKLOG_HEADS
  -- The closed groups sort first, and the open ones by lane come next.
  for _, entry in ipairs(call('ZRANGEBYLEX', HEADS, '-', '(' .. OPEN, 'LIMIT', 0, left)) do
    local head_entry = groups.without_lane_prefix(entry)
    local head, after = groups.parse(nil, head_entry, TURN_SIZE + 1)
    local id = string.sub(head_entry, after)
    local lane = unpair(id)
    for _ = 1, PRIORITIES do
      found[lane], left = earlier(found[lane], head.run_at), left - 1
      local from = '(' .. spack('>I4', head.rank) .. PREFIX_END
      local member = left > 0 and call('ZRANGEBYLEX', NS .. 'group:' .. id, from, '+', 'LIMIT', 0, 1)[1]
      if not member then
        break
      end
      head = groups.parse(nil, member, 1)
    end
  end
  for _, entry in ipairs(left > 0 and call('ZRANGE', NS .. 'backlog', 0, left - 1) or {}) do
    local task = reads.peek(groups.parse(nil, select(2, unpair(entry)), 1).id)
    left = left - 1
    if task then
      found[task.lane.key] = earlier(found[task.lane.key], task.run_at)
    end
  end
  return found, left <= 0
end

local oldest_by_lane, too_many = oldest_due()

-- The earliest due time among the first tasks that are still queued in the lane.
local function oldest_in_window(lane, running)
  local earliest, left = nil, $BACKLOG_WINDOW
  -- Running tasks share this index, and are passed over.
  for _, id in ipairs(call('ZRANGE', status_index(lane, 'queued'), 0, left + min(running, $BATCH_SIZE) - 1)) do
    local task = left > 0 and reads.peek(id)
    if task and task.status == 'queued' then
      local is_due = task.place == 'ready' or task.place == 'backlog'
      earliest, left = earlier(earliest, is_due and task.run_at or nil), left - 1
    end
  end
  return earliest
end

local function oldest(lane, running)
  -- A timer may have run out while no worker was there to promote it.
  local timers = NS .. 'timer:' .. lane.key
  local overdue = call('ZRANGEBYSCORE', timers, '-inf', digits(now), 'WITHSCORES', 'LIMIT', 0, 1)
  local earliest = earlier(tonumber(overdue[2]), oldest_by_lane[lane.key])
  return too_many and earlier(earliest, oldest_in_window(lane, running)) or earliest
end

local function lane_piece(key)
  local lane, counts = lanes[key], {}
  local tallies, running = tallies_of(lane)
  for _, status in ipairs(STATUSES) do
    local count = status == 'running' and running or call('ZCARD', status_index(lane, status))
    count = status == 'queued' and count - running or count
    counts[status] = count > 0 and count or nil
  end
  local delayed = call('ZCOUNT', NS .. 'timer:' .. key, '(' .. digits(now), '+inf')
  return object(
    { queue = lane.queue, name = lane.name, delayed = delayed },
    { counts = object(counts, {}), tallies = object(tallies, {}), oldest = pack(oldest(lane, running)) }
  )
end

local pauses = call('SMEMBERS', NS .. 'pauses')
for n, both in ipairs(pauses) do
  pauses[n] = { unpair(both) }
end
return object(
  { now = now, pauses = pauses, fence = meta.fence },
  { lanes = list_of(call('ZRANGE', NS .. 'known_lanes', '0', '-1'), lane_piece) }
)
