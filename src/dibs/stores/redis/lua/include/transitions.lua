--#include history
--#include limits
--#include graph
-- The moves between places that every operation is made of.

local transitions = {}

local function has_cancelled_lease(task)
  return run('HEXISTS', NS .. 'cancelled_leases', task.id) == 1
    or (task.unique and run('HEXISTS', NS .. 'cancelled_uniques', task.unique) == 1)
end

-- Puts a queued or retrying task where its due time, its limits and any ghost say.
function transitions.schedule(task)
  task.gate, meta.notify = nil, true
  if task.run_at > now then
    task.place, task.wake_at = 'timer', task.run_at
  else
    task.wake_at = task.expires and task.claims == 0 and task.run_at + task.expires or nil
    if (task.unique or task.replayed) and has_cancelled_lease(task) then
      task.place = 'parked'
    elseif task.limits and task.limits[1] then
      task.place, task.gate = 'backlog', task.limits[1][1]
    else
      task.place = 'ready'
    end
  end
  save(task)
  if task.gate then
    limits.refresh(task.gate, task.lane)
  end
end

function transitions.block(task, till)
  task.status, task.place, task.wake_at = 'waiting', 'blocked', till
  meta.notify = meta.notify or till ~= nil
  save(task)
end

function transitions.unblock(task)
  task.status, task.awaits, task.run_at = 'queued', nil, max(task.run_at, now)
  transitions.schedule(task)
end

-- Makes the task final. A running one's slots are the caller's to free.
function transitions.finish(task, status)
  local gate = task.gate
  task.status, task.place, task.finished_at = status, 'final', now
  if gate or task.awaits then
    task.gate, task.awaits = nil, nil
  end
  if status == 'completed' then
    task.wake_at = now + (task.keep or $KEEP_COMPLETED)
    graph.remove_edges(task)
  else
    task.wake_at, task.token = now + (task.keep or $KEEP_FAILED), nil
  end
  if status == 'dead_letter' then
    tally(task.lane, 'dead_letter', 1)
  end
  save(task)
  graph.mark(task.id)
  if gate then
    limits.refresh(gate, task.lane)
  end
  if task.limits then
    limits.leave(task)
  end
end

-- Makes the task's edges afresh from its parents' statuses. Returns the first `after` that failed.
function transitions.rebuild_edges(task, gathered)
  graph.remove_edges(task)
  local failed_parent
  preload(task.after or {})
  for _, parent in ipairs(task.after or {}) do
    local state = graph.state_of(parent) or 'open'
    graph.put(task, parent, false, nil, state)
    failed_parent = failed_parent or (state == 'failed' and parent or nil)
  end
  for _, parent in ipairs(gathered) do
    graph.put(task, parent, true, nil, graph.state_of(parent) or 'open')
  end
  return failed_parent
end

-- Fails, queues or keeps a task that waits on its edges.
function transitions.follow_edges(task, failed_parent)
  if failed_parent and not task.runs_after_failure then
    task.stopped_by = failed_parent
    set_bytes(task, 'error', '$UPSTREAM' .. failed_parent)
    history.note(task, 'upstream_failed', '$UPSTREAM' .. failed_parent)
    transitions.finish(task, 'upstream_failed')
  elseif task.open_edges > 0 then
    transitions.block(task)
  else
    transitions.unblock(task)
  end
end
