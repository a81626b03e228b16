-- The general enqueue. It checks every new task before it writes any, since Redis rolls nothing back.
--#include changes
--#include insert_fields
--#include labels
--#include links
--#include tombstones

local function new_task(params, lane)
  local task = {
    id = params[ID], seq = 0, lane = lane, status = 'queued', place = 'blocked', priority = params[PRIORITY],
    created_at = now, origin = params[ORIGIN], plain = params[PLAIN], attempts = 0, claims = 0,
    fence = 0, lease = 0, cost = 1, open_edges = 0, failed_edges = 0, wake_at = nil, gate = nil,
    was_status = nil, was_place = nil, was_run_at = nil, was_wake_at = nil, was_gate = nil, dirty = false,
  }
  if params[OPTIONS] then
    for field, value in pairs(params[OPTIONS]) do
      task[field] = value
    end
  end
  task.run_at = task.run_at or now + (task.delay or 0)
  if task.debounce then
    task.run_at = max(task.run_at, now + (task.quiet or 0))
  end
  return task
end

-- Gives a pending task the payload of a later one, and moves its due time as core/lines.py says.
local function replace_payload(pending, later, payload)
  local due = min(later.run_at, max(pending.created_at + (later.max_wait or 0), pending.run_at))
  -- The member of a ready task holds the size of its payload.
  leave_place(pending)
  set_bytes(pending, 'payload', payload)
  if due > now or pending.run_at > now then
    pending.run_at = due
    if due > now then
      lines.leave(pending, 'order')
    end
    transitions.schedule(pending)
  else
    save(pending)
  end
  tombstones.put(tombstone_of(later.id, later.origin), pending.id)
end

-- Returns the tasks to store and the answers, both by position, or else a refusal as the third value.
-- An answer is the id of the task to report for a new one: a duplicate, a unique holder, the pending task
-- that takes its payload, or itself if it has parents or is stored as cancelled.
local function prepare(inserts)
  local ids, fields = {}, {}
  for n = 1, #inserts do
    ids[n] = inserts[n][ID]
    fields[n] = meta.tombstones_until >= now and tombstone_of(ids[n], inserts[n][ORIGIN]) or nil
  end
  preload(ids)
  local gone = fetch(NS .. 'tombstones', fields)
  local to_store, answers, accepted, fails_at_once, holders, lane = {}, {}, {}, {}, {}, {}

  -- By debounce line, the task that takes payloads; and by id, the task that has taken a new one's payload.
  local pending_in, given_to = {}, {}

  local function pending_for(task)
    local line = pair(task.lane.name, task.debounce)
    local pending = pending_in[line] or lines.pending(task)
    -- A replayed task has the steps of its old payload.
    pending = pending and not pending.replayed and pending or nil
    pending_in[line] = pending or (not task.spawner_is_cancelled and task)
    return pending
  end

  local function consider(n, params)
    local id = params[ID]
    if params[NAME] ~= lane.name or params[QUEUE] ~= lane.queue then
      lane = lanes[pair(params[QUEUE], params[NAME])]
    end
    local task, earlier = new_task(params, lane), accepted[id] or tasks[id]
    if earlier then
      answers[n] = id
      return earlier.digest ~= task.digest and { 'conflict', id } or nil
    end
    answers[n] = task.unique and (holders[task.unique] or holder_of(task.unique)) or nil
    answers[n] = answers[n] or given_to[id]
    if answers[n] then
      return
    end
    local spawner = task.spawned_by and find(task.spawned_by)
    if spawner and spawner.cancels_spawned then
      task.spawner_is_cancelled = true
    end
    local pending = task.debounce and pending_for(task)
    if pending then
      to_store[n], answers[n], given_to[id] = task, pending.id, pending.id
      return
    end
    if task.spawner_is_cancelled then
      answers[n], fails_at_once[id] = id, true
    end
    if task.after then
      preload(task.after)
      for _, parent in ipairs(task.after) do
        local state = accepted[parent] and (fails_at_once[parent] and 'failed' or 'open')
          or graph.state_of(parent)
        if not state then
          return { 'orphan', lane.name, parent }
        end
        fails_at_once[id] = fails_at_once[id] or (state == 'failed' and not task.runs_after_failure)
      end
      answers[n] = id
    end
    if task.unique and not fails_at_once[id] then
      holders[task.unique] = id
    end
    to_store[n], accepted[id] = task, task
  end

  for n = 1, #inserts do
    local refusal = not gone[n] and consider(n, inserts[n])
    if gone[n] and gone[n] ~= '' and find(gone[n]) then
      answers[n] = gone[n]
    end
    if refusal then
      return nil, nil, refusal
    end
  end
  return to_store, answers
end

-- Stores all of the new tasks or none. Returns their answers, or else a refusal as the second value.
local function enqueue(inserts)
  local to_store, answers, refusal = prepare(inserts)
  if refusal then
    return nil, refusal
  end
  local spawned, limit_keys = {}, small_array()
  for _, task in pairs(to_store) do
    spawned[#spawned + 1] = task.spawned_by and task.id
    for n = 1, task.limits and #task.limits or 0 do
      limit_keys[#limit_keys + 1] = task.limits[n][$RULE_KEY]
    end
  end
  if limit_keys[2] then
    limits.preload(limit_keys)
  end
  if spawned[1] then
    links.preload(spawned)
  end
  for n = 1, #inserts do
    local task = to_store[n]
    if task and answers[n] and answers[n] ~= task.id then
      replace_payload(tasks[answers[n]], task, inserts[n][PAYLOAD])
    elseif task then
      insert(task)
      if task.debounce then
        lines.join(task, 'debounce')
      end
      set_bytes(task, 'payload', inserts[n][PAYLOAD])
      if task.spec then
        set_bytes(task, 'spec', task.spec)
        task.spec = nil
      end
      if task.limits then
        limits.join(task.limits, true)
      end
      if task.spawned_by then
        links.add(task)
      end
      if task.labels then
        labels.add(task)
      end
      if task.spawner_is_cancelled then
        transitions.rebuild_edges(task, {})
        changes.cancel(task, 'cancelled', '$SPAWNER_CANCELLED' .. task.spawned_by)
      elseif task.after then
        transitions.follow_edges(task, transitions.rebuild_edges(task, {}))
      else
        transitions.schedule(task)
      end
    end
  end
  lines.advance()
  return answers
end
