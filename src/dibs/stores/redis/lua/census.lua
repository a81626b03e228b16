--#include pages
--#include reply

local PRIORITIES = 16

local function oldest(lane, key)
  -- A timer may have run out while no worker was there to promote it.
  local overdue = call('ZRANGEBYSCORE', NS .. 'timer:' .. key, '-inf', digits(now), 'WITHSCORES', 'LIMIT', 0, 1)
  local earliest, from = tonumber(overdue[2]), '-inf'
  for _ = 1, PRIORITIES do
    local head = call('ZRANGEBYSCORE', lane.ready, from, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not head[1] then
      break
    end
    local run_at = sunpack('>xi8', head[1])
    earliest, from = min(run_at, earliest or run_at), '(' .. head[2]
  end
  return earliest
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
    { counts = object(counts, {}), tallies = object(tallies, {}), oldest = pack(oldest(lane, key)) }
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
