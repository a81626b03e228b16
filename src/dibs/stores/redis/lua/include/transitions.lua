-- The changes of status and place that every operation is made of.
--#include history
--#include lines
--#include graph
--#include hooks
--#include permits
--#include steps

local transitions = on_demand({}, function(transitions)
  local function has_cancelled_lease(task)
    return run('HEXISTS', NS .. 'cancelled_leases', task.id) == 1
      or (task.unique and run('HEXISTS', NS .. 'cancelled_uniques', task.unique) == 1)
  end

  -- Puts a queued or retrying task in its place: on a timer, parked, in its lines, or ready.
  function transitions.schedule(task)
    meta.notify = true
    if task.gate then
      task.gate = nil
    end
    if task.run_at > now then
      task.place, task.wake_at = 'timer', task.run_at
    else
      task.wake_at = task.expires and task.claims == 0 and task.run_at + task.expires or nil
      if (task.unique or task.replayed) and has_cancelled_lease(task) then
        task.place = 'parked'
      elseif task.order or task.debounce then
        lines.hold(task)
      else
        task.place = 'ready'
      end
    end
    save(task)
  end

  function transitions.block(task, wake_at)
    task.status, task.place, task.wake_at = 'waiting', 'blocked', wake_at
    meta.notify = meta.notify or wake_at ~= nil
    save(task)
  end

  local function stop_waiting(task)
    if task.wait then
      for channel in pairs(task.wait[$WAIT_CHANNELS]) do
        write('ZREM', NS .. 'waiting:' .. pair('', channel), task.id)
      end
      task.wait = nil
    end
  end

  function transitions.unblock(task)
    stop_waiting(task)
    task.status, task.awaits, task.run_at = 'queued', nil, max(task.run_at, now)
    transitions.schedule(task)
  end

  -- Makes the task final. If it was running, the caller must free its limit slots.
  function transitions.finish(task, status)
    stop_waiting(task)
    if task.wanted then
      permits.stop_wanting(task)
    end
    task.status, task.place, task.finished_at, meta.notify_readers = status, 'final', now, true
    if task.gate or task.awaits then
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
    if task.debounce_position then
      lines.leave(task, 'debounce')
    end
    if task.order_position and status == 'dead_letter' and not task.order_skips_dead then
      -- It blocks its line, so it is kept until an operator replays or deletes it.
      task.wake_at = nil
    elseif task.order_position then
      lines.leave(task, 'order')
    end
    save(task)
    marks.add(task.id)
    if task.limits then
      limits.leave(task.limits)
    end
    local hook = status == 'dead_letter' and hooks.insert_for(task)
    if hook then
      transitions.schedule(hook)
    end
  end

  -- Replaces the task's edges with new ones from its parents' statuses. Returns the first `after` that failed.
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

  -- Fails the task if a parent has failed, keeps it waiting if any is unfinished, and otherwise queues it.
  function transitions.follow_edges(task, failed_parent, times_out_at)
    if failed_parent and not task.runs_after_failure then
      task.stopped_by = failed_parent
      set_bytes(task, 'error', '$UPSTREAM' .. failed_parent)
      history.note(task, 'upstream_failed', '$UPSTREAM' .. failed_parent)
      transitions.finish(task, 'upstream_failed')
    elseif task.open_edges > 0 then
      transitions.block(task, times_out_at)
    else
      transitions.unblock(task)
    end
  end
end)
