-- The work that falls due as time passes. Each call does a bounded amount of each kind.
--#include settle

local maintenance = {}
do
  local function due(what, limit)
    return run('ZRANGE', WAKE[what], '-inf', scores[now], 'BYSCORE', 'LIMIT', '0', limit or '$BATCH_SIZE')
  end

  local function due_tasks(place)
    local members, ids, found = due(place), {}, {}
    for n = 1, #members do
      ids[n] = string.sub(members[n], 9)
    end
    preload(ids)
    for n, id in ipairs(ids) do
      if tasks[id] then
        found[#found + 1] = tasks[id]
      else
        set_aside(id, WAKE[place], members[n])
      end
    end
    return found
  end

  local function each(items, action)
    for n = 1, #items do
      action(items[n])
    end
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

  local function sweep_receipt(key)
    write('HDEL', RECEIPTS, key)
    write('ZREM', WAKE.receipts, key)
  end

  local function sweep_key_value(both)
    local kind, name = unpair(both)
    write('HDEL', NS .. 'key_values:' .. kind, name)
    write('ZREM', WAKE.key_values, both)
  end

  function maintenance.recover()
    each(due_tasks('leased'), settle.recover)
    each(due('cancelled_leases'), changes.end_cancelled_lease)
  end

  function maintenance.run()
    each(due_tasks('timer'), transitions.schedule)
    each(due_tasks('blocked'), transitions.unblock)
    -- A task may come off its timer already expired.
    -- All are found first, since an expiry moves other tasks between a backlog and its lane.
    for _, overdue in ipairs({ due_tasks('backlog'), due_tasks('ready'), due_tasks('parked') }) do
      each(overdue, changes.expire)
    end
    each(due('limits'), limits.wake)
    delete_old()
    each(due('receipts', 4 * $BATCH_SIZE), sweep_receipt)
    each(due('key_values'), sweep_key_value)
  end

  local function earliest(indexes)
    local at = NONE
    for what in string.gmatch(indexes, '%S+') do
      at = min(at, tonumber(run('ZRANGE', WAKE[what], '0', '0', 'WITHSCORES')[2]) or NONE)
    end
    return at
  end

  -- The next time at which a worker should wake, leases aside, and the next at which maintenance has any work.
  -- Receipts and key-value entries count only for the second, since deleting them can wait.
  function maintenance.next_times()
    local at = earliest('cancelled_leases timer blocked ready backlog parked limits final')
    return at, min(at, earliest('receipts key_values'))
  end
end
