-- Turning a packed task (see layouts.lua) into a table (see tasks.lua), and back.
--#include jobs
--#include lanes

local packing = on_demand({}, function(packing)
  -- The fields that most tasks leave at these defaults. The rest of their values are stored in a map.
  local OPTIONAL = {
    digest = false, after = false, runs_after_failure = false, awaits = false, stopped_by = false,
    unique = false, expires = false, limits = false, gate = false, suspect = false, replayed = false,
    has_edges = false, open_edges = 0, failed_edges = 0, cost = 1, fair = false, fair_hash = 0, order = false,
    order_skips_dead = false, debounce = false, order_position = false, debounce_position = false,
    spawned_by = false, labels = false, on_failure = false, cancels_spawned = false, wait = false, wanted = false,
    permits = false, has_steps = false,
  }

  -- With `shallow`, the optional fields are left out, since `after` can be long.
  function packing.decode(id, packed, shallow)
    local status, place, worker, token, attempts, claims, fence, lease = 'queued', 'ready', '', '', 0, 0, 0, 0
    local wake_at, started_at, finished_at, default_attempts = NONE, NONE, NONE, NONE
    local at, completed_at, result, _ = 1
    if string.byte(packed) == COMPLETED then
      _, completed_at, result, at = sunpack(COMPLETION, packed)
    end
    if string.byte(packed, at) ~= NEW then
      _, fence, token, status, place, worker, attempts, claims, wake_at, started_at, finished_at, lease,
        default_attempts, at = sunpack(STATE, packed, at)
    end
    local _, size, plain, seq, run_at, max_attempts, keep, has_spec, lane, optional, created_at, origin, priority =
      sunpack(BASE, packed, at)
    max_attempts = max_attempts ~= NONE and max_attempts or default_attempts
    if completed_at then
      status, place, finished_at = 'completed', 'final', completed_at
      wake_at = completed_at + (keep ~= NONE and keep or $KEEP_COMPLETED)
    end
    wake_at = wake_at ~= NONE and wake_at or nil
    local task = {
      id = id, seq = seq, lane = lanes[lane], status = status, place = place, priority = priority,
      run_at = run_at, created_at = created_at, wake_at = wake_at, attempts = attempts, claims = claims,
      fence = fence, lease = lease, origin = origin, cost = 1, open_edges = 0, failed_edges = 0,
      payload_size = size, plain = plain == 1, has_spec = has_spec, result = result ~= '' and result or nil,
      started_at = started_at ~= NONE and started_at or nil,
      finished_at = finished_at ~= NONE and finished_at or nil,
      max_attempts = max_attempts ~= NONE and max_attempts or nil,
      keep = keep ~= NONE and keep or nil,
      worker = worker ~= '' and worker or nil,
      token = token ~= '' and token or nil,
      was_status = status, was_place = place, was_run_at = run_at, was_wake_at = wake_at, dirty = false,
    }
    if optional ~= '' and not shallow then
      -- The map is kept, so that any fields that a newer dibs has put in it are written back.
      task.optional = cmsgpack.unpack(optional)
      for field, value in pairs(task.optional) do
        if OPTIONAL[field] ~= nil then
          task[field] = value
        end
      end
      if task.gate then
        task.was_gate = task.gate
      end
      if completed_at then
        -- The fast completion gave these up without rewriting the BASE.
        task.has_edges, task.order_position, task.debounce_position = nil, nil, nil
      end
    end
    return task
  end

  function packing.encode(t)
    local map = t.optional or {}
    for field, default in pairs(OPTIONAL) do
      local value = t[field]
      -- Even storing nil makes a table grow, so a field is assigned only if it changes.
      if value == default then
        value = nil
      end
      if value ~= map[field] then
        map[field] = value or nil
      end
    end
    local first = next(map)
    local optional = first and pack(map) or ''
    local lane, worker, token = t.lane.key, t.worker or '', t.token or ''
    local base = spack(
      BASE, NEW, t.payload_size, t.plain and 1 or 0, t.seq, t.run_at, t.max_attempts or NONE, t.keep or NONE,
      t.has_spec or 0, #lane, lane, #optional, optional, t.created_at, t.origin, t.priority
    )
    if t.status == 'queued' and t.place == 'ready' and t.attempts == 0 and t.claims == 0
      and t.fence == 0 and t.lease == 0
      and not (t.wake_at or t.started_at or t.finished_at or t.worker or t.token) then
      return base
    end
    local first_run = t.plain and t.place == 'leased' and t.claims == 1 and t.started_at and is_simple(map)
    local form = first_run and FIRST_RUN or GENERAL
    return spack(
      STATE, form, t.fence, #token, token, t.status, t.place, #worker, worker, t.attempts, t.claims,
      t.wake_at or NONE, t.started_at or NONE, t.finished_at or NONE, t.lease, NONE
    ) .. base
  end
end)
