--#include history
--#include limits
--#include graph
-- The moves between places that every operation is made of.

local moves = {}

local function has_cancelled_lease(task)
  return run('HEXISTS', NS .. 'cancelled_leases', task.id) == 1
    or (task.unique and run('HEXISTS', NS .. 'cancelled_uniques', task.unique) == 1)
end

-- Puts a queued or retrying task where its due time, its limits and any ghost say.
function moves.schedule(task)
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

function moves.block(task, till)
  task.status, task.place, task.wake_at = 'waiting', 'blocked', till
  meta.notify = meta.notify or till ~= nil
  save(task)
end

function moves.unblock(task)
  task.status, task.awaits, task.run_at = 'queued', nil, max(task.run_at, now)
  moves.schedule(task)
end

-- Makes the task final. A running one's slots are the caller's to free.
function moves.finish(task, status)
  local gate = task.gate
  task.status, task.place, task.finished_at = status, 'final', now
  if gate or task.awaits then
    task.gate, task.awaits = nil, nil
  end
  if status == 'completed' then
    task.wake_at = now + (task.keep or $KEEP_COMPLETED)
    graph.unlink(task)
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
function moves.link(task, gathered)
  graph.unlink(task)
  local culprit
  preload(task.after or {})
  for _, parent in ipairs(task.after or {}) do
    local state = graph.state_of(parent) or 'open'
    graph.put(task, parent, false, nil, state)
    culprit = culprit or (state == 'failed' and parent or nil)
  end
  for _, parent in ipairs(gathered) do
    graph.put(task, parent, true, nil, graph.state_of(parent) or 'open')
  end
  return culprit
end

-- Fails, queues or keeps a task that waits on its edges.
function moves.judge(task, culprit)
  if culprit and not task.runs_after_failure then
    task.stopped_by = culprit
    set_bytes(task, 'error', '$UPSTREAM' .. culprit)
    history.note(task, 'upstream_failed', '$UPSTREAM' .. culprit)
    moves.finish(task, 'upstream_failed')
  elseif task.open_edges > 0 then
    moves.block(task)
  else
    moves.unblock(task)
  end
end
