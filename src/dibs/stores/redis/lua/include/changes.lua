-- Cancelling and deleting tasks. A task that is cancelled while it runs leaves a cancelled lease, which keeps
-- its limit slots, its places in lines and its unique string until the worker reports or the lease expires.
--#include attempts
--#include labels
--#include links
--#include logs
--#include transitions

local changes = {}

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
    write('ZADD', WAKE.cancelled_leases, digits(task.wake_at), task.id)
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

-- Deletes a final task unless a dependent or a cancelled lease needs it. Also returns the work done, in rows.
function changes.delete(task)
  local id = task.id
  if graph.has_children(id) or cancelled_lease_of(id) then
    return 'needed', 0
  end
  -- Receipts stand in for the task, so that a resend neither stores it again nor has its outcome refused.
  local since = now - $RESEND_WINDOW
  if task.created_at > since then
    history.put_receipt(tombstone_key(id, task.origin))
    meta.tombstones_until = max(meta.tombstones_until, now + $RESEND_WINDOW)
  end
  if task.token and (task.finished_at or 0) > since then
    history.put_receipt(ended_key(id, task.token), 'completed')
  end
  -- No attempt ended after the task did, so an old task's history need not be read.
  local bytes = 0
  for _, entry in ipairs((task.finished_at or now) > since and history.entries(id) or {}) do
    bytes = bytes + $ROW_OVERHEAD + (entry.data and #entry.data or 0)
    if entry.token and entry.at > since then
      history.put_receipt(ended_key(id, entry.token), entry.kind)
    end
  end
  -- UNLINK frees a long hash or list in the background.
  run('UNLINK', NS .. 'step_order:' .. id, NS .. 'steps:' .. id, NS .. 'entries:' .. id)
  logs.delete_streams(id)
  labels.remove(task)
  lines.leave(task, 'order')
  erase(task)
  links.prune(id)
  return 'ok', math.floor(bytes / $ROW_BYTES) + graph.remove_edges(task)
end
