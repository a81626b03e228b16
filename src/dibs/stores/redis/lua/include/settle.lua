-- Ending attempts and renewing their leases. Both need the attempt's token.
--#include jobs
--#include edges
--#include changes

local settle = {}
do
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

  local function apply(task, kind, status, data, details)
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
  local function is_repeat(id, token, kind)
    if tasks[id] and tasks[id].token == token then
      return kind == 'completed'
    end
    for _, entry in ipairs(history.entries(id)) do
      if entry.token == token and entry.kind == kind then
        return true
      end
    end
    return history.receipt(ended_key(id, token)) == kind
  end

  -- The seqs of the tasks that `release` has been given, by id. Their leases are removed along with the writes
  -- that free their slots. So if the script fails before those, a resend or recovery finds the work unfinished.
  local released = {}

  deferred_writes[#deferred_writes + 1] = function()
    for id, seq in pairs(released) do
      write('ZREM', WAKE.leased, spack(WAKE_MEMBER, seq, id))
    end
  end

  -- Does the rest of `transitions.finish` for a task that the fast path has completed, and frees its slots.
  local function release(task)
    released[task.id] = task.seq
    graph.remove_edges(task)
    if task.debounce_position then
      task.lane = lanes[task.lane_key]
      lines.leave(task, 'debounce')
    end
    lines.leave(task, 'order')
    if task.has_dependents then
      graph.mark_completed(task.id)
    end
    if task.limits then
      limits.leave(task.limits)
      limits.free(task.limits)
    end
  end

  -- Releases a completed task that still has its lease.
  local function finish_release(task)
    if not released[task.id] and run('ZSCORE', WAKE.leased, spack(WAKE_MEMBER, task.seq, task.id)) then
      local held = { id = task.id, seq = task.seq, lane_key = task.lane.key, has_dependents = true }
      release(setmetatable(held, { __index = task.optional }))
    end
  end

  -- A completion comes without its kind and status.
  local function settle_one(id, token, data, kind, status, details)
    kind = kind or 'completed'
    local verdict = token_verdict(id, token)
    if verdict == 'ok' then
      apply(tasks[id], kind, status, data, details)
    elseif verdict == 'cancelled' then
      changes.end_cancelled_lease(id)
    elseif is_repeat(id, token, kind) then
      if tasks[id] and tasks[id].status == 'completed' then
        finish_release(tasks[id])
      end
      return 'ok'
    end
    return tally_if_stale(id, verdict)
  end

  -- Settles the outcomes that the fast path left, which are the gaps in `verdicts`, and releases what the tasks
  -- in `to_release` held.
  function settle.outcomes(ids, tokens, data, non_completions, verdicts, to_release)
    local unsettled, limit_keys = {}, {}
    for n = 1, #ids do
      unsettled[#unsettled + 1] = not verdicts[n] and ids[n] or nil
    end
    preload(unsettled)
    for n = 1, #ids do
      local task = to_release[n] or tasks[ids[n]]
      local rules = task and task.limits
      for at = 1, rules and #rules or 0 do
        limit_keys[#limit_keys + 1] = rules[at][$RULE_KEY]
      end
    end
    limits.preload(limit_keys)
    for n = 1, #ids do
      local other = non_completions[n]
      if to_release[n] then
        release(to_release[n])
      elseif other then
        verdicts[n] = settle_one(ids[n], tokens[n], data[n], unpack(other))
      else
        verdicts[n] = verdicts[n] or settle_one(ids[n], tokens[n], data[n])
      end
    end
    lines.advance()
  end

  -- Returns a Verdict and the new expiry, or 0. With `linger`, a cancelled lease is extended too.
  function settle.renew(id, token, lease, linger)
    local verdict, expiry = check_token(id, token), 0
    if verdict == 'ok' then
      expiry = now + (lease or tasks[id].lease)
      tasks[id].wake_at = expiry
      save(tasks[id])
    elseif verdict == 'cancelled' and linger then
      expiry = now + (lease or cancelled_lease_of(id).lease)
      write('ZADD', WAKE.cancelled_leases, digits(expiry), id)
    end
    return { verdict, expiry }
  end

  function settle.renewals(renewals, linger)
    local ids, renewed = {}, {}
    for n, renewal in ipairs(renewals) do
      ids[n] = renewal[1]
    end
    preload(ids)
    for n, renewal in ipairs(renewals) do
      renewed[n] = settle.renew(renewal[1], renewal[2], renewal[3], linger)
    end
    return renewed
  end

  -- Ends an attempt whose lease has run out.
  function settle.recover(task)
    if task.status == 'completed' then
      return finish_release(task)
    end
    local spent = task.attempts >= (task.max_attempts or $DEFAULT_MAX_ATTEMPTS)
    tally(task.lane, 'recovered', 1)
    apply(task, 'lost', spent and 'dead_letter' or 'retry_scheduled', '$LOST')
  end
end
