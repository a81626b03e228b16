-- The work that falls due as time passes. Each call does a bounded amount of each kind.
--#include deletion
--#include key_values
--#include settle

local maintenance = on_demand({}, function(maintenance)
  local function is_due(index)
    return wake_time(index) <= now
  end

  local function due(what, limit)
    return run('ZRANGE', WAKE[what], '-inf', scores[now], 'BYSCORE', 'LIMIT', '0', limit or '$BATCH_SIZE')
  end

  -- A task with many parents is large. Once this much has been read, each kind of work gets one task, and the rest
  -- stay due.
  local bytes_left = $PAGE_BYTES

  -- The packed tasks of as many of these ids as there are bytes left for. They are read a few at a time.
  local function read_first(ids)
    local found, size = small_array(), bytes_left > 0 and 16 or 1
    while ids[#found + 1] and size > 0 do
      local count, largest = #found, 1
      for n, packed in ipairs(run('HMGET', TASKS, unpack(ids, count + 1, min(#ids, count + size)))) do
        local bytes = packed and #packed or 0
        found[count + n], bytes_left, largest = packed, bytes_left - bytes, max(largest, bytes)
      end
      size = min(4 * size, 128, math.ceil(bytes_left / largest))
    end
    return found
  end

  -- The first of the tasks with these ids, which came from these members of an index.
  local function tasks_of(ids, index, members)
    local found = {}
    for n, packed in ipairs(read_first(ids)) do
      local id = ids[n]
      remember_task(id, packed)
      if tasks[id] then
        found[#found + 1] = tasks[id]
      else
        set_aside(id, index, members[n])
      end
    end
    return found
  end

  local function ids_of(wake_members)
    local ids = small_array()
    for n = 1, #wake_members do
      ids[n] = string.sub(wake_members[n], 9)
    end
    return ids
  end

  local function due_tasks(place, limit)
    local members = due(place, limit)
    return tasks_of(ids_of(members), WAKE[place], members)
  end

  local function each(items, action)
    for n = 1, #items do
      action(items[n])
    end
  end

  -- If more timers are due than one batch, half of it is shared between groups, so a burst holds up no other.
  local function fire_timers()
    local half = $BATCH_SIZE / 2
    local oldest = due_tasks('timer', half)
    each(oldest, transitions.schedule)
    if not oldest[1] or not due('timer', 1)[1] then
      return
    end
    local room = half
    if run('ZRANGE', WAKE.timer, '-inf', scores[now], 'BYSCORE', 'LIMIT', half, '1')[1] then
      room = timers.share(half, function(ids, members)
        each(tasks_of(ids, NS .. 'timers', members), transitions.schedule)
      end)
    end
    each(due_tasks('timer', room), transitions.schedule)
  end

  local function delete_old(most)
    local members, budget = due('final', scores[most]), $BATCH_SIZE + most
    local ids = ids_of(members)
    for n, task in ipairs(deletion.prepare(ids, read_first(ids))) do
      local verdict, work = nil, 0
      if task then
        verdict, work = deletion.delete(task)
      else
        set_aside(ids[n], WAKE.final, members[n])
      end
      if verdict == 'needed' then
        -- Look again later, at growing intervals of up to an hour.
        task = must_find(task.id)
        task.wake_at = now + min(max(now - (task.finished_at or 0), $SECOND), 3600 * $SECOND)
        save(task)
      end
      budget = budget - 1 - work
      if budget <= 0 then
        return
      end
    end
  end

  -- Returns the ids of the running tasks that it has taken back.
  function maintenance.recover()
    local recovered, copied = {}, 0
    for _, task in ipairs(due_tasks('leased')) do
      recovered[#recovered + 1] = task.status == 'running' and task.id or nil
      settle.recover(task)
      -- The failure hook of a dead letter gets a copy of its payload.
      copied = copied + (task.status == 'dead_letter' and task.payload_size or 0)
      if copied >= $PAGE_BYTES then
        break
      end
    end
    each(due('cancelled_leases'), changes.end_cancelled_lease)
    lines.advance()
    return recovered
  end

  local function expire(place)
    if is_due(place) then
      each(due_tasks(place), changes.expire)
    end
  end

  -- Deletes what nobody can see any more.
  local function sweep(subscription_id)
    if is_due('links') then
      for _, id in ipairs(due('links')) do
        write('ZREM', WAKE.links, id)
        links.prune(id)
      end
    end
    if is_due('receipts') then
      for _, key in ipairs(due('receipts', 4 * $BATCH_SIZE)) do
        write('HDEL', RECEIPTS, key)
        write('ZREM', WAKE.receipts, key)
      end
    end
    if is_due('tombstones') then
      tombstones.sweep(due('tombstones'), 8 * $BATCH_SIZE)
    end
    if is_due('key_values') then
      for _, both in ipairs(due('key_values')) do
        key_values.delete(unpair(both))
      end
    end
    if is_due('subscriptions') then
      for _, id in ipairs(due('subscriptions')) do
        if id ~= subscription_id then
          run('UNLINK', NS .. 'subscription:' .. id, NS .. 'wanted_lanes:' .. id)
          write('ZREM', WAKE.subscriptions, id)
        end
      end
    end
  end

  -- `subscription_id` is that of the exchange's own claim, which is about to use it again. It deletes a batch more
  -- than the exchange has `outcomes`, so that deletion keeps up with a worker of any size.
  function maintenance.run(subscription_id, outcomes, deletion_slack)
    if is_due('timer') then
      fire_timers()
    end
    if is_due('blocked') then
      each(due_tasks('blocked'), transitions.unblock)
    end
    if is_due('logs') then
      waits.maintain(due('logs'))
    end
    lines.advance()
    -- A task may come off its timer already expired.
    expire('backlog')
    expire('ready')
    expire('behind')
    expire('parked')
    lines.advance()
    if is_due('limits') then
      each(due('limits'), limits.delete_if_idle)
    end
    if wake_time('final') + deletion_slack <= now then
      delete_old($BATCH_SIZE + outcomes)
    end
    sweep(subscription_id)
  end

  -- Raises the wake times that have come to those of their indexes. Nothing may be waiting to be written.
  function maintenance.look_ahead()
    for index in pairs(WAKE_TIME_AT) do
      if is_due(index) then
        set_wake_time(index, tonumber(call('ZRANGE', WAKE[index], '0', '0', 'WITHSCORES')[2]) or NONE)
      end
    end
    call('HSET', KEYS[1], 'wakes', wake_times)
  end
end)
