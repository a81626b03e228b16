-- Tasks as Lua tables, and the indexes that hold them.
--
-- A task has the fields of a Record, except the user's bytes, and has `lane` for its queue and name.
-- A script holds one table for each task. `save` moves the task between indexes, by comparing its fields
-- with their `was_` copies, and `commit` writes each saved task once.
--#include groups
--#include backlog
--#include timers
--#include jobs
--#include deleted_seqs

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
local function decode(id, packed, shallow)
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

local function encode(t)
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

-- The tasks read so far by id, with false for one that is missing or unreadable; and those to be written.
local tasks, saved = {}, {}

local function remember_task(id, packed)
  if tasks[id] == nil then
    local intact, task = false, nil
    if packed then
      intact, task = pcall(decode, id, packed)
    end
    tasks[id] = intact and task
  end
end

local function preload(ids)
  local wanted, count = {}, 0
  for n = 1, #ids do
    if tasks[ids[n]] == nil then
      count = count + 1
      wanted[count] = ids[n]
    end
  end
  local found = fetch(TASKS, wanted)
  for n = 1, count do
    remember_task(wanted[n], found[n])
  end
end

local function find(id)
  if tasks[id] == nil then
    preload({ id })
  end
  return tasks[id]
end

-- For an id that came from an index, so that its task must exist.
local function must_find(id)
  return tasks[id] or find(id) or error({ err = 'DAMAGED a task is indexed but not stored' })
end

local function report_damaged(id)
  write('SADD', NS .. 'damaged', id)
end

-- Takes a lost or unreadable task out of an index, so that it holds up no other.
local function set_aside(id, index, member)
  write('ZREM', index, member)
  report_damaged(id)
end

-- What the task costs at one of its limits, or at one of the permit that it wants.
local function cost_of(task, key)
  for _, rule in ipairs(task.wanted and task.wanted[$PERMIT_LIMITS] or {}) do
    if rule[$RULE_KEY] == key then
      return task.wanted[$PERMIT_COST]
    end
  end
  return task.cost
end

-- Takes the task out of the indexes of the place that it was last saved in. The next `save` puts it in others.
local function leave_place(task, has_left_group)
  local place = task.was_place
  if place == 'ready' and not has_left_group then
    groups.remove(groups.of(task), groups.member(task, task.was_run_at, task.was_wake_at))
  elseif place == 'backlog' then
    local member = groups.member(task, task.was_run_at, task.was_wake_at)
    backlog.remove(task.was_gate, member, cost_of(task, task.was_gate))
  elseif place == 'timer' then
    timers.remove(task)
  end
  if task.was_wake_at then
    write('ZREM', WAKE[place], spack(WAKE_MEMBER, task.seq, task.id))
  end
  task.was_place, task.was_wake_at = 'nowhere', nil
end

local function enter_place(task)
  local place = task.place
  if place == 'ready' then
    groups.add(groups.of(task), task)
  elseif place == 'backlog' then
    backlog.add(task.gate, groups.member(task, task.run_at, task.wake_at), cost_of(task, task.gate))
  elseif place == 'timer' then
    timers.add(task)
  end
  if task.wake_at then
    write('ZADD', WAKE[place], scores[task.wake_at], spack(WAKE_MEMBER, task.seq, task.id))
  end
end

-- The ready task whose member a claim has taken out of its group, or nil if there is no such task.
local function take_from_group(id)
  local task = find(id)
  if not task then
    report_damaged(id)
  elseif task.place == 'ready' then
    leave_place(task, true)
    return task
  end
end

-- Brings the indexes into line with the task, and has it written when the script commits.
local function save(task)
  local place, was = task.place, task.was_place
  if task.status ~= task.was_status then
    local from, to = was and status_index(task.lane, task.was_status), status_index(task.lane, task.status)
    if from ~= to then
      if from then
        write('ZREM', from, task.id)
      end
      write('ZADD', to, format('%d', task.seq), task.id)
    end
    if task.was_status == 'running' and task.status ~= 'completed' then
      tally(task.lane, 'not_completed', 1)
    end
    if task.status == 'dead_letter' and task.order_position then
      write('ZADD', NS .. 'label:$BLOCKING', digits(task.seq), task.id)
    elseif task.was_status == 'dead_letter' and task.order then
      write('ZREM', NS .. 'label:$BLOCKING', task.id)
    end
    task.was_status = task.status
  end
  if task.unique then
    local held = was ~= nil and was ~= 'final'
    if held and place == 'final' then
      write('HDEL', NS .. 'holders', task.unique)
    elseif not held and place ~= 'final' then
      write('HSET', NS .. 'holders', task.unique, task.id)
    end
  end
  if place ~= was or task.wake_at ~= task.was_wake_at or task.run_at ~= task.was_run_at
    or task.gate ~= task.was_gate then
    if was then
      leave_place(task)
    end
    enter_place(task)
    task.was_place, task.was_wake_at, task.was_run_at = place, task.wake_at, task.run_at
    if task.gate ~= task.was_gate then
      task.was_gate = task.gate
    end
  end
  if not task.dirty then
    task.dirty = true
    saved[#saved + 1] = task
  end
end

-- Gives a new task its seq. It enters the indexes with its first `save`.
local function insert(task)
  take_seqs(1, task.created_at)
  task.seq, task.is_new = meta.seq, true
  tasks[task.id] = task
  if not task.lane.listed then
    task.lane.listed = true
    call('ZADD', NS .. 'known_lanes', 'NX', digits(task.seq), task.lane.key)
  end
end

local BYTE_FIELDS = { 'payload', 'spec', 'result', 'error', 'progress' }
local BYTES = memo(function(field)
  return NS .. field
end)

local function set_bytes(task, field, bytes)
  if bytes then
    write('HSET', BYTES[field], task.id, bytes)
    if field == 'spec' then
      task.has_spec = 1
    elseif field == 'payload' then
      task.payload_size = #bytes
    end
  else
    write('HDEL', BYTES[field], task.id)
    task[field] = nil
  end
end

-- Deletes a task, which must be final, with its bytes and its places in the indexes.
local function erase(task)
  leave_place(task)
  write('ZREM', status_index(task.lane, task.was_status), task.id)
  if task.was_status == 'dead_letter' and task.order then
    write('ZREM', NS .. 'label:$BLOCKING', task.id)
  end
  release_seq(task.seq)
  write('HDEL', TASKS, task.id)
  for _, field in ipairs(BYTE_FIELDS) do
    set_bytes(task, field, nil)
  end
  tasks[task.id] = false
end

local function holder_of(unique)
  return run('HGET', NS .. 'holders', unique)
end

deferred_writes[#deferred_writes + 1] = function()
  for n = 1, #saved do
    local task = saved[n]
    if tasks[task.id] then
      write('HSET', TASKS, task.id, encode(task))
      -- This result was read from a COMPLETION, which `encode` does not write.
      if task.result then
        set_bytes(task, 'result', task.result)
      end
    end
    task.dirty, saved[n] = false, nil
  end
end
