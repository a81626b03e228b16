-- Append-only logs: channels, and the streams of tasks. waits.lua wakes the tasks that wait on a channel.
--
-- LOG is pair(task id, name), where a channel's task id is "". The list log:LOG holds the entries after the
-- position `dropped`, so an append to a stream writes nothing else. The hash `logs` has each log's HEADER.
--#include heads
--#include buffer

local logs = on_demand({}, function(logs)
  -- `dropped`, and for a channel, when its latest message expires.
  local HEADER = '<dd'
  -- When it was written, when it expires or NONE, and then its data.
  local ENTRY, DATA_AT = '<ddc0', 17
  local LOGS, LOG_IDS = NS .. 'logs', NS .. 'log_ids'
  local known = {}

  local function remember(id, packed)
    known[id] = false
    if packed then
      local dropped, expires_at = sunpack(HEADER, packed)
      known[id] = { id = id, key = NS .. 'log:' .. id, dropped = dropped, expires_at = expires_at }
    end
  end

  -- Reads the headers of many logs with one command.
  function logs.preload(ids)
    for n, packed in ipairs(fetch(LOGS, ids)) do
      if known[ids[n]] == nil then
        remember(ids[n], packed)
      end
    end
  end

  function logs.find(id)
    if known[id] == nil then
      remember(id, run('HGET', LOGS, id))
    end
    return known[id]
  end

  local function save_header(log)
    write('HSET', LOGS, log.id, spack(HEADER, log.dropped, log.expires_at))
  end

  -- Returns the log, which starts after the position `dropped` if it is new.
  function logs.open(id, dropped)
    if not logs.find(id) then
      known[id] = { id = id, key = NS .. 'log:' .. id, dropped = dropped, expires_at = 0 }
      save_header(known[id])
      write('ZADD', LOG_IDS, '0', id)
    end
    return known[id]
  end

  function logs.last(log)
    return log.dropped + run('LLEN', log.key)
  end

  -- Has maintenance look at the channel no later than `at`.
  function logs.wake_by(log, at)
    if not log.wakes_by or at < log.wakes_by then
      log.wakes_by = at
      wake_by('logs', at)
      run('ZADD', WAKE.logs, 'LT', digits(at), log.id)
    end
  end

  -- A message expires no sooner than the one before it, so the expired ones are always the first.
  function logs.append(log, data, at, expires_at)
    if expires_at then
      log.expires_at = max(log.expires_at, expires_at)
      save_header(log)
      logs.wake_by(log, log.expires_at)
    end
    write('RPUSH', log.key, spack(ENTRY, at, expires_at and log.expires_at or NONE, data))
    meta.notify_readers = true
  end

  -- An imported channel may have no messages, and is then kept as if its last had just expired.
  function logs.keep_empty(log)
    if log.expires_at == 0 then
      logs.wake_by(log, now + $KEEP_EMPTY_CHANNEL)
    end
  end

  local function expiry_at(log, index)
    return (select(2, sunpack('<dd', run('LINDEX', log.key, index))))
  end

  -- How many of the first `count` entries have expired.
  function logs.count_expired(log, count)
    if count == 0 or log.expires_at == 0 or expiry_at(log, 0) > now then
      return 0
    end
    local low, high = 1, count
    while low < high do
      local middle = math.floor((low + high) / 2)
      if expiry_at(log, middle) <= now then
        low = middle + 1
      else
        high = middle
      end
    end
    return low
  end

  -- The time, expiry or nil, and data of a stored entry.
  function logs.parse(entry)
    local at, expires_at = sunpack('<dd', entry)
    return at, expires_at ~= NONE and expires_at or nil, string.sub(entry, DATA_AT)
  end

  local function delete(id)
    run('UNLINK', NS .. 'log:' .. id)
    write('HDEL', LOGS, id)
    write('ZREM', LOG_IDS, id)
    known[id] = false
  end

  function logs.delete_streams(task_id)
    local prefix = pair(task_id, '')
    for _, id in ipairs(run('ZRANGEBYLEX', LOG_IDS, '[' .. prefix, '(' .. prefix .. PREFIX_END)) do
      delete(id)
    end
  end

  -- Deletes up to `most` expired messages, or the channel itself once it has long been empty, and sets its next
  -- wake time. Returns how many messages it deleted.
  function logs.trim(log, most, has_waiters)
    local count = run('LLEN', log.key)
    local expired = logs.count_expired(log, min(count, most))
    if expired > 0 then
      call('LTRIM', log.key, expired, -1)
      log.dropped = log.dropped + expired
      save_header(log)
    end
    local at = expired < count and expiry_at(log, 0) or log.expires_at + $KEEP_EMPTY_CHANNEL
    log.wakes_by = nil
    if expired < count or at > now then
      add_wake('logs', at, log.id)
    elseif has_waiters then
      add_wake('logs', now + $DAY, log.id)
    else
      write('ZREM', WAKE.logs, log.id)
      delete(log.id)
    end
    return expired
  end
end)
