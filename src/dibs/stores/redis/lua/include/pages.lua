--#include tasks
-- Paging by seq, merged from the indexes of each lane and status.

local STATUSES = { $STATUSES }

-- The ids of up to `limit` tasks beyond the seq `start`, newest or oldest first.
local function page(filter, start, limit, newest)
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

  local function merge(key)
    local found = newest and call('ZREVRANGEBYSCORE', key, from, till, 'WITHSCORES', 'LIMIT', 0, limit)
      or call('ZRANGEBYSCORE', key, from, till, 'WITHSCORES', 'LIMIT', 0, limit)
    for n = 1, #found, 2 do
      local seq = tonumber(found[n + 1])
      seqs[#seqs + 1], ids[seq] = seq, found[n]
    end
    -- Once the page is full, the remaining indexes are asked only for what would get on it.
    if limit > 0 and #seqs >= 2 * limit then
      trim()
      till = digits(seqs[limit])
    end
  end

  for _, key in ipairs(call('SMEMBERS', NS .. 'lanes')) do
    local lane = lanes[key]
    if (filter.queue or lane.queue) == lane.queue and (filter.name or lane.name) == lane.name then
      for _, status in ipairs(filter.status and { filter.status } or STATUSES) do
        merge(lane.is[status])
      end
    end
  end
  trim()
  for n, seq in ipairs(seqs) do
    seqs[n] = ids[seq]
  end
  return seqs
end
