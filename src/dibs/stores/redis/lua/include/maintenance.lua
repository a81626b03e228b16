-- The work that falls due as time passes. Each call does a bounded amount of each kind.
--#include key_values
--#include settle

local maintenance = {}
do
  local function due(what, limit)
    return run('ZRANGE', WAKE[what], '-inf', scores[now], 'BYSCORE', 'LIMIT', '0', limit or '$BATCH_SIZE')
  end

  -- The tasks with these ids, which came from these members of an index.
  local function tasks_of(ids, index, members)
    local found = {}
    preload(ids)
    for n, id in ipairs(ids) do
      if tasks[id] then
        found[#found + 1] = tasks[id]
      else
        set_aside(id, index, members[n])
      end
    end
    return found
  end

  local function due_tasks(place, limit)
    local members, ids = due(place, limit), {}
    for n = 1, #members do
      ids[n] = string.sub(members[n], 9)
    end
    return tasks_of(ids, WAKE[place], members)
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

  local function delete_old()
    local budget = 2 * $BATCH_SIZE
    for _, task in ipairs(due_tasks('final')) do
      local verdict, work = changes.delete(task)
      if verdict == 'needed' then
        -- Look again later, at growing intervals of up to an hour.
        task.wake_at = now + min(max(now - (task.finished_at or 0), $SECOND), 3600 * $SECOND)
        save(task)
      end
      budget = budget - 1 - work
      if budget <= 0 then
        return
      end
    end
  end

  local function prune_link(id)
    write('ZREM', WAKE.links, id)
    links.prune(id)
  end

  local function sweep_receipt(key)
    write('HDEL', RECEIPTS, key)
    write('ZREM', WAKE.receipts, key)
  end

  local function sweep_key_value(both)
    key_values.delete(unpair(both))
  end

  local function sweep_subscription(id)
    run('UNLINK', NS .. 'subscription:' .. id, NS .. 'wanted_lanes:' .. id)
    write('ZREM', WAKE.subscriptions, id)
  end

  -- Returns the ids of the running tasks that it has taken back.
  function maintenance.recover()
    local recovered = {}
    for _, task in ipairs(due_tasks('leased')) do
      recovered[#recovered + 1] = task.status == 'running' and task.id or nil
      settle.recover(task)
    end
    each(due('cancelled_leases'), changes.end_cancelled_lease)
    lines.advance()
    return recovered
  end

  -- `subscription_id` is that of the exchange's own claim, which is about to use it again.
  function maintenance.run(subscription_id)
    fire_timers()
    each(due_tasks('blocked'), transitions.unblock)
    waits.maintain(due('logs'))
    lines.advance()
    -- A task may come off its timer already expired.
    for _, place in ipairs({ 'backlog', 'ready', 'behind', 'parked' }) do
      each(due_tasks(place), changes.expire)
    end
    lines.advance()
    each(due('limits'), limits.delete_if_idle)
    delete_old()
    each(due('links'), prune_link)
    each(due('receipts', 4 * $BATCH_SIZE), sweep_receipt)
    each(due('key_values'), sweep_key_value)
    for _, id in ipairs(due('subscriptions')) do
      if id ~= subscription_id then
        sweep_subscription(id)
      end
    end
  end

  local function earliest(indexes)
    local at = NONE
    for what in string.gmatch(indexes, '%S+') do
      at = min(at, tonumber(run('ZRANGE', WAKE[what], '0', '0', 'WITHSCORES')[2]) or NONE)
    end
    return at
  end

  -- The next time at which a worker should wake, leases aside, and the next at which maintenance has any work.
  -- Receipts, key-value entries and subscriptions count only for the second, since deleting them can wait.
  function maintenance.next_times()
    local at = earliest('cancelled_leases timer blocked ready backlog behind parked limits logs links final')
    return at, min(at, earliest('receipts key_values subscriptions'))
  end
end
