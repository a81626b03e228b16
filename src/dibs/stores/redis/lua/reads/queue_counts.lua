-- Reads each lane's counts, totals and oldest due time.
--
-- Keys: lanes, pauses, limits, and the indexes and tallies of each lane.
-- Arguments: none.
-- Reply: a QueueCounts.
--#include listing
--#include reads

local PRIORITIES = 16

local function earlier(first, second)
  return first and min(first, second or first) or second
end

-- The earliest due time among the heads of an index's highest priorities, and how many heads it read.
local function oldest_head(index, most)
  local earliest, from = nil, '-inf'
  for count = 0, most - 1 do
    local head = call('ZRANGEBYSCORE', index, from, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not head[1] then
      return earliest, count
    end
    earliest, from = earlier(earliest, (sunpack('>xi8', head[1]))), '(' .. head[2]
  end
  return earliest, most
end

-- The earliest due time behind a limit, by lane; and whether there were too many backlogs to look at all.
local function oldest_behind_limits()
  local found, left = {}, $BACKLOG_HEADS
  local gates = call('ZRANGE', NS .. 'limits', 0, left - 1)
  for _, gate in ipairs(gates) do
    for _, key in ipairs(call('SMEMBERS', NS .. 'gated:' .. gate)) do
      local due, heads = oldest_head(gate_key('backlog', gate, lanes[key]), left)
      found[key], left = earlier(found[key], due), left - max(heads, 1)
      if left <= 0 then
        return found, true
      end
    end
  end
  return found, #gates == $BACKLOG_HEADS
end

local behind_limits, too_many = oldest_behind_limits()

-- The earliest due time behind a limit, among the first tasks that are still queued in the lane.
local function oldest_in_window(lane, running)
  local earliest, left = nil, $BACKLOG_WINDOW
  -- Running tasks share this index, and are passed over.
  for _, id in ipairs(call('ZRANGE', lane.is.queued, 0, left + min(running, $BATCH_SIZE) - 1)) do
    local task = left > 0 and reads.peek(id)
    if task and task.status == 'queued' then
      earliest, left = earlier(earliest, task.place == 'backlog' and task.run_at or nil), left - 1
    end
  end
  return earliest
end

local function oldest(lane, running)
  -- A timer may have run out while no worker was there to promote it.
  local timers = NS .. 'timer:' .. lane.key
  local overdue = call('ZRANGEBYSCORE', timers, '-inf', digits(now), 'WITHSCORES', 'LIMIT', 0, 1)
  local earliest = earlier(tonumber(overdue[2]), behind_limits[lane.key])
  earliest = earlier(earliest, (oldest_head(lane.ready, PRIORITIES)))
  return too_many and earlier(earliest, oldest_in_window(lane, running)) or earliest
end

local function lane_piece(key)
  local lane, counts, tallies = lanes[key], {}, {}
  -- They stay text, which Python reads as numbers, since they can pass 2^53.
  local totals = call('HGETALL', NS .. 'tallies:' .. key)
  for n = 1, #totals, 2 do
    tallies[totals[n]] = totals[n + 1] ~= '0' and totals[n + 1] or nil
  end
  local running = tonumber(tallies.running) or 0
  tallies.running = nil
  for _, status in ipairs(STATUSES) do
    local count = status == 'running' and running or call('ZCARD', lane.is[status])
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
  { lanes = list_of(call('SMEMBERS', NS .. 'lanes'), lane_piece) }
)
