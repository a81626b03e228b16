-- Turning a packed task (see layouts.lua) into a table (see tasks.lua), and back.
--#include jobs
--#include lanes

local packing = on_demand({}, function(packing)
  -- The fields that most tasks leave at their defaults. Their other values are stored in a map.
  local OPTIONAL = {
    'digest', 'after', 'runs_after_failure', 'awaits', 'stopped_by', 'unique', 'expires', 'limits', 'gate', 'suspect',
    'replayed', 'has_edges', 'open_edges', 'failed_edges', 'cost', 'fair', 'fair_hash', 'order', 'order_skips_dead',
    'debounce', 'order_position', 'debounce_position', 'spawned_by', 'labels', 'on_failure', 'cancels_spawned', 'wait',
    'wanted', 'permits', 'has_steps',
  }
  -- The others are false or nil by default.
  local DEFAULTS = { open_edges = 0, failed_edges = 0, cost = 1, fair_hash = 0 }
  local COMPLETED_TASK = COMPLETION .. STATE .. BASE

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
      local map = cmsgpack.unpack(optional)
      task.optional = map
      for n = 1, #OPTIONAL do
        local value = map[OPTIONAL[n]]
        if value then
          task[OPTIONAL[n]] = value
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

  -- For a task with a COMPLETION, a table with only the fields that deleting it needs. Otherwise nil.
  function packing.outline(id, packed)
    if string.byte(packed) ~= COMPLETED then
      return nil
    end
    local _, finished_at, _, _, _, token, _, _, _, _, _, _, _, _, _, _, _, _, _, seq, _, _, keep, _, lane, optional,
      created_at, origin = sunpack(COMPLETED_TASK, packed)
    return {
      id = id, seq = seq, lane = lanes[lane], created_at = created_at, finished_at = finished_at, origin = origin,
      token = token, was_status = 'completed', was_place = 'final',
      was_wake_at = finished_at + (keep ~= NONE and keep or $KEEP_COMPLETED),
      labels = string.find(optional, 'labels', 1, true) and cmsgpack.unpack(optional).labels,
    }
  end

  function packing.encode(t)
    local map, is_new = t.optional or {}, not t.optional
    for n = 1, #OPTIONAL do
      local field = OPTIONAL[n]
      local value = t[field]
      -- Even storing nil makes a table grow, so that is done only to remove a field.
      if value and value ~= DEFAULTS[field] then
        map[field] = value
      elseif not is_new and map[field] ~= nil then
        map[field] = nil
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
