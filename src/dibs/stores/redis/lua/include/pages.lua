--#include tasks
-- Paging by seq, merged from the indexes of each lane and status.

local STATUSES = { $STATUSES }

local function matches(filter, lane)
  return (filter.queue or lane.queue) == lane.queue and (filter.name or lane.name) == lane.name
end

-- Running tasks are found by their leases, of which there are no more than the workers have slots.
local function newest_running(filter, start, limit)
  local seqs, members, ids = {}, {}, {}
  for _, member in ipairs(call('ZRANGE', WAKE.leased, '0', '-1')) do
    local seq = sunpack('>i8', member)
    if seq < (start or NONE) then
      seqs[#seqs + 1], members[seq] = seq, member
    end
  end
  table.sort(seqs)
  for n = #seqs, 1, -1 do
    if #ids >= limit then
      break
    end
    local task = find(string.sub(members[seqs[n]], 9))
    ids[#ids + 1] = task and matches(filter, task.lane) and task.id or nil
  end
  return ids
end

-- The ids of up to `limit` tasks beyond the seq `start`, newest or oldest first. A status needs `newest`.
local function page(filter, start, limit, newest)
  if filter.status == 'running' then
    return newest_running(filter, start, limit)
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

  local function merge(key, skip_running)
    local beyond, enough = from, #seqs + limit
    repeat
      local found = newest and call('ZREVRANGEBYSCORE', key, beyond, till, 'WITHSCORES', 'LIMIT', 0, limit)
        or call('ZRANGEBYSCORE', key, beyond, till, 'WITHSCORES', 'LIMIT', 0, limit)
      for n = 1, #found, 2 do
        local seq = tonumber(found[n + 1])
        if not (skip_running and call('ZSCORE', WAKE.leased, spack(WAKER, seq, found[n]))) then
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

  for _, key in ipairs(call('SMEMBERS', NS .. 'lanes')) do
    local lane = lanes[key]
    if matches(filter, lane) then
      if filter.status == 'queued' then
        local running = tonumber(call('HGET', NS .. 'tallies:' .. key, 'running')) or 0
        if call('ZCARD', lane.is.queued) > running then
          merge(lane.is.queued, running > 0)
        end
      else
        for _, status in ipairs(filter.status and { filter.status } or STATUSES) do
          if status ~= 'running' then
            merge(lane.is[status])
          end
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
