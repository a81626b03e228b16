-- Cancelling tasks. A task that is cancelled while it runs leaves a cancelled lease, which keeps
-- its limit slots, its places in lines and its unique string until the worker reports or the lease expires.
--#include attempts
--#include transitions

local changes = on_demand({}, function(changes)
  function changes.cancel(task, kind, reason)
    history.note(task, kind, reason)
    if task.place == 'leased' then
      local slots = permits.surrender(task) or {}
      local lease = { token = task.token, lease = task.lease, unique = task.unique, slots = slots }
      for _, kind_of_line in ipairs({ 'order', 'debounce' }) do
        local line, member = lines.detach(task, kind_of_line)
        lease[kind_of_line] = line and { line, member }
      end
      write('HSET', NS .. 'cancelled_leases', task.id, pack(lease))
      add_wake('cancelled_leases', task.wake_at, task.id)
      if task.unique then
        count_in(NS .. 'cancelled_uniques', task.unique, 1)
      end
      meta.cancels, meta.notify = meta.cancels + 1, true
    end
    set_bytes(task, 'error', reason)
    transitions.finish(task, 'cancelled')
  end

  function changes.expire(task)
    changes.cancel(task, 'expired', '$EXPIRED')
  end

  -- Schedules a task that was waiting for a cancelled lease to end.
  local function unpark(id)
    if id and find(id) and tasks[id].place == 'parked' then
      transitions.schedule(tasks[id])
    end
  end

  function changes.end_cancelled_lease(id)
    local cancelled_lease = cancelled_lease_of(id)
    write('HDEL', NS .. 'cancelled_leases', id)
    write('ZREM', WAKE.cancelled_leases, id)
    if cancelled_lease.unique then
      count_in(NS .. 'cancelled_uniques', cancelled_lease.unique, -1)
    end
    limits.free(cancelled_lease.slots)
    lines.release(unpack(cancelled_lease.order or {}))
    lines.release(unpack(cancelled_lease.debounce or {}))
    unpark(id)
    unpark(cancelled_lease.unique and holder_of(cancelled_lease.unique))
  end
end)
