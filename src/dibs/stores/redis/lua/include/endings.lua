-- What each way of ending an attempt does to its task. settle.lua has checked the attempt's token.
--#include edges
--#include jobs
--#include tombstones

local endings = on_demand({}, function(endings)
  local function tally_completion(lane, started_at)
    local duration = max(0, now - started_at)
    tally(lane, 'run_time', duration)
    tally(lane, bucket_of(duration), 1)
  end

  local function complete(task, result)
    tally_completion(task.lane, task.started_at or now)
    set_bytes(task, 'result', result)
    set_bytes(task, 'error', nil)
    transitions.finish(task, 'completed')
  end

  local function start_afresh(task, details)
    set_bytes(task, 'payload', details.payload)
    set_bytes(task, 'spec', details.spec)
    set_bytes(task, 'error', nil)
    steps.keep_only_signals(task.id)
    graph.unwatch(task, graph.gathered(task.id))
    task.attempts, task.has_spec, task.spec = 0, details.spec and 1 or 0, nil
  end

  -- Ends an attempt that did not complete, and gives the task the status that the worker chose.
  local function end_without_result(task, kind, status, data, details)
    history.note(task, kind, data)
    task.token = nil
    steps.forget(task.id, details.forget or {})
    if kind == 'continued' then
      start_afresh(task, details)
    elseif kind == 'released' or kind == 'suspended' or kind == 'unstarted' then
      task.attempts = task.attempts - 1
    else
      set_bytes(task, 'error', data)
    end
    if kind == 'unstarted' then
      task.claims = task.claims - 1
      if task.claims == 0 then
        task.started_at, task.worker = nil, nil
      end
    end
    if details.limits and not task.limits then
      task.limits, task.plain = details.limits, false
      limits.join(task.limits, true)
    end
    if details.hold then
      limits.hold(details.hold, now + (details.delay or 0))
    end
    if details.wanted and status == 'queued' then
      task.wanted = details.wanted
      limits.join(task.wanted[$PERMIT_LIMITS], true)
    end
    -- A write does not touch its task, so this is where a task learns that it has steps.
    task.has_steps = steps.any(task.id)
    task.awaits = details.awaits
    local later = details.delay and now + details.delay

    if status == 'dead_letter' then
      task.stopped_by = details.stopped_by
      transitions.finish(task, status)
      -- The task whose failure stopped this one may have been replayed while this outcome was on its way.
      local cause = task.stopped_by and graph.state_of(task.stopped_by)
      if cause == 'open' or cause == 'ok' then
        edges.revive(task)
      end
    elseif status ~= 'waiting' then
      -- It has run, so a due time in the future only means that the clock has stepped back.
      task.status, task.run_at = status, later or min(task.run_at, now)
      if status == 'retry_scheduled' then
        tally(task.lane, 'retried', 1)
      end
      transitions.schedule(task)
    elseif details.wait then
      waits.suspend(task, details.wait, later)
    elseif not edges.awaits_signal(task) then
      transitions.follow_edges(task, nil, later)
    elseif steps.find(task.id, task.awaits) then
      transitions.unblock(task)
    else
      transitions.block(task, later)
    end
  end

  function endings.apply(task, kind, status, data, details)
    local held = permits.surrender(task)
    if kind == 'crashed' then
      task.suspect = true
    elseif task.suspect and (kind == 'completed' or kind == 'failed' or kind == 'suspended'
      or kind == 'continued') then
      task.suspect = nil
    end
    if kind == 'completed' then
      complete(task, data)
    else
      end_without_result(task, kind, status, data, details or {})
    end
    if held then
      limits.free(held)
    end
  end

  -- Whether this outcome has been applied before, so that this is a resend.
  function endings.is_repeat(id, token, kind)
    if tasks[id] and tasks[id].token == token then
      return kind == 'completed'
    end
    for _, entry in ipairs(history.entries(id)) do
      if entry.token == token and entry.kind == kind then
        return true
      end
    end
    return tombstones.find(tombstone_of(id, nil, token)) == kind
  end
end)
