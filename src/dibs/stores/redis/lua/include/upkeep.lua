--#include settle
-- The bounded work that time alone brings about.

local upkeep = {}
do
  local function due(what, limit)
    return run('ZRANGE', WAKE[what], '-inf', scores[now], 'BYSCORE', 'LIMIT', '0', limit or '$STRIDE')
  end

  local function due_tasks(place)
    local found = due(place)
    for n = 1, #found do
      found[n] = string.sub(found[n], 9)
    end
    preload(found)
    for n = 1, #found do
      found[n] = indexed(found[n])
    end
    return found
  end

  local function each(items, action)
    for n = 1, #items do
      action(items[n])
    end
  end

  local function delete_old()
    local budget = 2 * $STRIDE
    for _, task in ipairs(due_tasks('final')) do
      local verdict, edges_deleted = removal.delete(task)
      if verdict == 'needed' then
        task.wake_at = now + min(max(now - (task.finished_at or 0), $SECOND), 3600 * $SECOND)
        save(task)
      end
      budget = budget - 1 - edges_deleted
      if budget <= 0 then
        return
      end
    end
  end

  local function sweep_receipt(key)
    write('HDEL', RECEIPTS, key)
    write('ZREM', WAKE.receipts, key)
  end

  local function sweep_cell(both)
    local kind, name = unpair(both)
    write('HDEL', NS .. 'cells:' .. kind, name)
    write('ZREM', WAKE.cells, both)
  end

  function upkeep.recover()
    each(due_tasks('leased'), settle.take_back)
    each(due('ghosts'), removal.end_ghost)
  end

  function upkeep.tend()
    each(due_tasks('timer'), moves.schedule)
    each(due_tasks('blocked'), moves.unblock)
    -- A task may come off its timer already expired. Backlogs go first, since expiring a head raises the next.
    each(due_tasks('backlog'), removal.expire)
    each(due_tasks('ready'), removal.expire)
    each(due_tasks('parked'), removal.expire)
    each(due('limits'), limits.wake)
    delete_old()
    each(due('receipts', 4 * $STRIDE), sweep_receipt)
    each(due('cells'), sweep_cell)
  end

  function upkeep.next_at()
    local earliest
    for what in string.gmatch('leased ghosts timer blocked ready backlog parked limits final', '%S+') do
      local at = tonumber(run('ZRANGE', WAKE[what], '0', '0', 'WITHSCORES')[2])
      earliest = at and min(at, earliest or at) or earliest
    end
    return earliest
  end
end
