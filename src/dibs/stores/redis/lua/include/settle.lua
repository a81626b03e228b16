-- Ending attempts and renewing their leases. Both need the attempt's token.
--#include changes
--#include endings

local settle = on_demand({}, function(settle)
  -- The seqs of the tasks that `release` has been given, by id. Their leases are removed along with the writes
  -- that free their slots. So if the script fails before those, a resend or recovery finds the work unfinished.
  local released = {}

  function deferred.releases()
    for id, seq in pairs(released) do
      write('ZREM', WAKE.leased, spack(WAKE_MEMBER, seq, id))
      released[id] = nil
    end
  end

  -- Does the rest of `transitions.finish` for a task that the fast path has completed, and frees its slots.
  local function release(task)
    released[task.id] = task.seq
    if task.has_edges then
      graph.remove_edges(task)
    end
    if task.debounce_position then
      task.lane = lanes[task.lane_key]
      lines.leave(task, 'debounce')
    end
    if task.order_position then
      lines.leave(task, 'order')
    end
    if task.has_dependents then
      marks.completed[task.id] = true
      marks.add(task.id)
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
      endings.apply(tasks[id], kind, status, data, details)
    elseif verdict == 'cancelled' then
      changes.end_cancelled_lease(id)
    elseif endings.is_repeat(id, token, kind) then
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
    if limit_keys[1] then
      limits.preload(limit_keys)
    end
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
      add_wake('cancelled_leases', expiry, id)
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
    endings.apply(task, 'lost', spent and 'dead_letter' or 'retry_scheduled', '$LOST')
  end
end)
