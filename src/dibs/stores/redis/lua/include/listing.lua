-- Listing tasks in seq order, by merging the indexes of each lane and status.
--#include tasks

local STATUSES = { $STATUSES }

local function lanes_for(filter)
  local found = {}
  for _, key in ipairs(call('ZRANGE', NS .. 'known_lanes', '0', '-1')) do
    local lane = lanes[key]
    if (filter.queue or lane.queue) == lane.queue and (filter.name or lane.name) == lane.name then
      found[key] = lane
    end
  end
  return found
end

-- A lane's running totals, and how many of its tasks are running. Claims and completions are the busiest
-- writes, so the numbers completed and running are not stored, but follow from the others.
local function tallies_of(lane)
  local totals, tallies, completed = call('HGETALL', NS .. 'tallies:' .. lane.key), {}, 0
  for n = 1, #totals, 2 do
    -- They stay text, which Python reads as numbers, since they can pass 2^53.
    tallies[totals[n]] = totals[n + 1] ~= '0' and totals[n + 1] or nil
    completed = completed + (string.find(totals[n], '^run_le_') and totals[n + 1] or 0)
  end
  local running = (tallies.started or 0) - completed - (tallies.not_completed or 0)
  tallies.completed, tallies.not_completed = completed > 0 and completed or nil, nil
  return tallies, running
end

local function running_in(lane)
  return (select(2, tallies_of(lane)))
end

-- Running tasks are found by their leases, of which there are no more than the workers have slots.
local function newest_running(wanted, start, limit)
  local total, seqs, members, ids, layout = 0, {}, {}, {}, STATE .. BASE_START
  for _, lane in pairs(wanted) do
    total = total + running_in(lane)
  end
  for _, member in ipairs(total > 0 and call('ZRANGE', WAKE.leased, '0', '-1') or {}) do
    local seq = sunpack('>i8', member)
    if seq < (start or NONE) then
      seqs[#seqs + 1], members[seq] = seq, member
    end
  end
  table.sort(seqs)
  for n = #seqs, 1, -1 do
    if #ids >= min(limit, total) then
      break
    end
    -- Most may be in other lanes, and decoding each would be slow. The lane is the last value before the
    -- position that `unpack` ends with.
    local id = string.sub(members[seqs[n]], 9)
    local key = select(-2, pcall(sunpack, layout, call('HGET', TASKS, id)))
    ids[#ids + 1] = wanted[key] and id or nil
  end
  return ids
end

-- The ids of up to `limit` tasks beyond the seq `start`, newest or oldest first. A status filter needs `newest`.
local function page(filter, start, limit, newest)
  if filter.status == 'running' then
    return newest_running(lanes_for(filter), start, limit)
  end
  local seqs, ids = {}, {}
  local from, till = start and '(' .. digits(start) or '+inf', newest and '-inf' or '+inf'
  local order = newest and function(a, b)
    return a > b
  end or nil

  local function trim()
    table.sort(seqs, order)
    for n = #seqs, limit + 1, -1 do
      seqs[n] = nil
    end
  end

  local function merge(key, most, skip_running)
    local beyond, enough = from, #seqs + most
    repeat
      local found = newest and call('ZREVRANGEBYSCORE', key, beyond, till, 'WITHSCORES', 'LIMIT', 0, limit)
        or call('ZRANGEBYSCORE', key, beyond, till, 'WITHSCORES', 'LIMIT', 0, limit)
      for n = 1, #found, 2 do
        local seq = tonumber(found[n + 1])
        if not (skip_running and call('ZSCORE', WAKE.leased, spack(WAKE_MEMBER, seq, found[n]))) then
          seqs[#seqs + 1], ids[seq] = seq, found[n]
        end
      end
      beyond = #seqs < enough and #found == 2 * limit and '(' .. found[#found]
    until not beyond
    -- Once the page is full, the remaining indexes are asked only for what would get on it.
    if limit > 0 and #seqs >= 2 * limit then
      trim()
      till = digits(seqs[limit])
    end
  end

  for _, lane in pairs(lanes_for(filter)) do
    if filter.status == 'queued' then
      local running = running_in(lane)
      local live = status_index(lane, 'queued')
      merge(live, min(limit, call('ZCARD', live) - running), running > 0)
    else
      for _, status in ipairs(filter.status and { filter.status } or STATUSES) do
        if status ~= 'running' then
          merge(status_index(lane, status), limit)
        end
      end
    end
  end
  trim()
  for n, seq in ipairs(seqs) do
    seqs[n] = ids[seq]
  end
  return seqs
end
