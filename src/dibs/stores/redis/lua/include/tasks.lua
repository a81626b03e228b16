--#include base
-- Tasks as tables with the fields of a Record, but for the user's bytes, and with `lane` for queue and name.
-- A script holds one table per task. `save` moves it between indexes, and `commit` writes it once.

-- A table that makes each value when it is first asked for.
local function memo(make)
  return setmetatable({}, {
    __index = function(made, key)
      local value = make(key)
      made[key] = value
      return value
    end,
  })
end

local WAKE = memo(function(what)
  return NS .. 'wake:' .. what
end)

local lanes = memo(function(key)
  local queue, name = unpair(key)
  local by_status = memo(function(status)
    -- Queued and running tasks share an index, so that a claim need not touch it.
    return NS .. 'is:' .. ((status == 'queued' or status == 'running') and 'live' or status) .. ':' .. key
  end)
  return { key = key, queue = queue, name = name, ready = NS .. 'ready:' .. key, is = by_status, tallies = {} }
end)

-- With `shallow`, the rare fields are left out, since `after` can be long.
local function decode(id, packed, shallow)
  local status, place, worker, token, attempts, claims, fence, lease = 'queued', 'ready', '', '', 0, 0, 0, 0
  local wake_at, started_at, finished_at, stamp, at, completed_at, result, _ = NONE, NONE, NONE, NONE, 1
  if string.byte(packed) == COMPLETED then
    _, completed_at, result, at = sunpack(ENDING, packed)
  end
  if string.byte(packed, at) ~= FRESH then
    _, fence, token, status, place, worker, attempts, claims, wake_at, started_at, finished_at, lease, stamp,
      at = sunpack(STANDING, packed, at)
  end
  local _, seq, run_at, max_attempts, keep, has_spec, lane, rare, created_at, origin, priority =
    sunpack(BASE, packed, at)
  max_attempts = max_attempts ~= NONE and max_attempts or stamp
  if completed_at then
    status, place, finished_at = 'completed', 'final', completed_at
    wake_at = completed_at + (keep ~= NONE and keep or $KEEP_COMPLETED)
  end
  wake_at = wake_at ~= NONE and wake_at or nil
  local task = {
    id = id, seq = seq, lane = lanes[lane], status = status, place = place, priority = priority,
    run_at = run_at, created_at = created_at, wake_at = wake_at, attempts = attempts, claims = claims,
    fence = fence, lease = lease, origin = origin, cost = 1, open_edges = 0, failed_edges = 0,
    has_spec = has_spec, result = result ~= '' and result or nil,
    started_at = started_at ~= NONE and started_at or nil,
    finished_at = finished_at ~= NONE and finished_at or nil,
    max_attempts = max_attempts ~= NONE and max_attempts or nil,
    keep = keep ~= NONE and keep or nil,
    worker = worker ~= '' and worker or nil,
    token = token ~= '' and token or nil,
    was_status = status, was_place = place, was_run_at = run_at, was_wake_at = wake_at, dirty = false,
  }
  if rare ~= '' and not shallow then
    for field, value in pairs(cmsgpack.unpack(rare)) do
      task[field] = value
    end
    task.was_gate = task.gate
  end
  return task
end

local function encode(t)
  local rare, plain = '', not (t.linked or t.after or t.runs_after_failure or t.awaits or t.stopped_by or t.unique
    or t.expires or t.limits or t.suspect or t.replayed or t.cost ~= 1)
  if t.digest or not plain then
    rare = pack({
      digest = t.digest, after = t.after, runs_after_failure = t.runs_after_failure, awaits = t.awaits, stopped_by = t.stopped_by,
      unique = t.unique, expires = t.expires, limits = t.limits, gate = t.gate, suspect = t.suspect,
      replayed = t.replayed, cost = t.cost ~= 1 and t.cost or nil,
      linked = t.linked, open_edges = t.linked and t.open_edges, failed_edges = t.linked and t.failed_edges,
    })
  end
  local lane, worker, token = t.lane.key, t.worker or '', t.token or ''
  local base = spack(
    BASE, FRESH, t.seq, t.run_at, t.max_attempts or NONE, t.keep or NONE, t.has_spec or 0, #lane, lane,
    #rare, rare, t.created_at, t.origin, t.priority
  )
  if plain and t.status == 'queued' and t.place == 'ready' and t.attempts == 0 and t.claims == 0
    and t.fence == 0 and t.lease == 0
    and not (t.wake_at or t.started_at or t.finished_at or t.worker or t.token) then
    return base
  end
  local form = plain and t.place == 'leased' and t.claims == 1 and t.started_at and FIRST_RUN or OTHER
  return spack(
    STANDING, form, t.fence, #token, token, t.status, t.place, #worker, worker, t.attempts, t.claims,
    t.wake_at or NONE, t.started_at or NONE, t.finished_at or NONE, t.lease, NONE
  ) .. base
end

local tasks, saved = {}, {} -- false in `tasks`: known not to exist, or unreadable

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
    local intact, task = false, nil
    if found[n] then
      intact, task = pcall(decode, wanted[n], found[n])
    end
    tasks[wanted[n]] = intact and task
  end
end

local function find(id)
  if tasks[id] == nil then
    preload({ id })
  end
  return tasks[id]
end

local function indexed(id)
  return tasks[id] or find(id) or error({ err = 'DAMAGED a task is indexed but not stored' })
end

-- Takes a lost or unreadable task out of an index, so that it holds up no other.
local function set_aside(id, index, member)
  write('ZREM', index, member)
  write('SADD', NS .. 'damaged', id)
end

local function rank(task, run_at)
  return spack(RANK, run_at < 0 and 0 or 1, run_at, task.seq, task.id)
end

local function ranked_id(member)
  return string.sub(member, 18)
end

-- Numbers are compared, because Lua compares strings by the server's locale.
local function precedes(a, b)
  if a.priority ~= b.priority then
    return a.priority > b.priority
  elseif a.run_at ~= b.run_at then
    return a.run_at < b.run_at
  end
  return a.seq < b.seq
end

local function gate_key(place, gate, lane)
  return NS .. 'gate:' .. place .. ':' .. pair(gate, lane.key)
end

-- A batch shares a few instants and priorities, and formatting them is slow.
local scores = memo(digits)

local function leave_place(task)
  local lane, place = task.lane, task.was_place
  if place == 'ready' then
    write('ZREM', lane.ready, rank(task, task.was_run_at))
  elseif place == 'timer' then
    write('ZREM', NS .. 'timer:' .. lane.key, task.id)
  end
  if task.was_gate then
    write('ZREM', gate_key(place, task.was_gate, lane), rank(task, task.was_run_at))
  end
  if task.was_wake_at then
    write('ZREM', WAKE[place], spack(WAKER, task.seq, task.id))
  end
end

local function enter_place(task)
  local lane, place = task.lane, task.place
  if place == 'ready' then
    write('ZADD', lane.ready, scores[0 - task.priority], rank(task, task.run_at))
    lane.grown = true
    if not lane.active then
      lane.active = true
      write('SADD', NS .. 'active', lane.key)
    end
  elseif place == 'timer' then
    write('ZADD', NS .. 'timer:' .. lane.key, scores[task.run_at], task.id)
  end
  if task.gate then
    write('ZADD', gate_key(place, task.gate, lane), scores[0 - task.priority], rank(task, task.run_at))
    write('SADD', NS .. 'gated:' .. task.gate, lane.key)
  end
  if task.wake_at then
    write('ZADD', WAKE[place], scores[task.wake_at], spack(WAKER, task.seq, task.id))
  end
end

local function write_tally(lane, what, amount)
  try_call('HINCRBY', NS .. 'tallies:' .. lane.key, what, digits(amount))
end

local function tally(lane, what, amount)
  local before = lane.tallies[what] or 0
  if before + amount >= 2 ^ 53 then
    write_tally(lane, what, before)
    before = 0
  end
  lane.tallies[what] = before + amount
end

local function save(task)
  local place, was = task.place, task.was_place
  if task.status ~= task.was_status then
    local from, to = was and task.lane.is[task.was_status], task.lane.is[task.status]
    if from ~= to then
      if from then
        write('ZREM', from, task.id)
      end
      write('ZADD', to, format('%d', task.seq), task.id)
    end
    if task.status == 'running' or task.was_status == 'running' then
      tally(task.lane, 'running', task.status == 'running' and 1 or -1)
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
    task.was_gate = task.gate
  end
  if not task.dirty then
    task.dirty = true
    saved[#saved + 1] = task
  end
end

-- Gives a new task its seq. It enters the indexes with its first `save`.
local function insert(task)
  meta.seq = meta.seq + 1
  task.seq = meta.seq
  tasks[task.id] = task
  if not task.lane.listed then
    task.lane.listed = true
    write('SADD', NS .. 'lanes', task.lane.key)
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
    end
  else
    write('HDEL', BYTES[field], task.id)
    task[field] = nil
  end
end

-- Only for a final task.
local function erase(task)
  leave_place(task)
  write('ZREM', task.lane.is[task.was_status], task.id)
  write('HDEL', TASKS, task.id)
  for _, field in ipairs(BYTE_FIELDS) do
    set_bytes(task, field, nil)
  end
  tasks[task.id] = false
end

local function holder_of(unique)
  return run('HGET', NS .. 'holders', unique)
end

closers[#closers + 1] = function()
  for n = 1, #saved do
    local task = saved[n]
    if tasks[task.id] then
      write('HSET', TASKS, task.id, encode(task))
      -- It came with an ENDING, which `encode` does not write.
      if task.result then
        set_bytes(task, 'result', task.result)
      end
    end
    task.dirty, saved[n] = false, nil
  end
  for _, lane in pairs(lanes) do
    for what, amount in pairs(lane.tallies) do
      if amount ~= 0 then
        write_tally(lane, what, amount)
      end
      lane.tallies[what] = nil
    end
  end
end
