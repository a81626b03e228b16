-- Tasks as Lua tables, and the indexes that hold them.
--
-- A task has the fields of a Record, except the user's bytes, and has `lane` for its queue and name.
-- A script holds one table for each task. `save` moves the task between indexes, by comparing its fields
-- with their `was_` copies, and `commit` writes each saved task once.
--#include groups
--#include backlog
--#include timers
--#include jobs
--#include packing
--#include seqs

-- The tasks read so far by id, with false for one that is missing or unreadable; and those to be written.
local tasks, saved = {}, {}

local function remember_task(id, packed)
  if tasks[id] == nil then
    local intact, task = false, nil
    if packed then
      intact, task = pcall(packing.decode, id, packed)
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
    add_wake(place, task.wake_at, spack(WAKE_MEMBER, task.seq, task.id))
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

local function holder_of(unique)
  return run('HGET', NS .. 'holders', unique)
end

function deferred.tasks()
  for n = 1, #saved do
    local task = saved[n]
    if tasks[task.id] then
      write('HSET', TASKS, task.id, packing.encode(task))
      -- This result was read from a COMPLETION, which `encode` does not write.
      if task.result then
        set_bytes(task, 'result', task.result)
      end
    end
    task.dirty, saved[n] = false, nil
  end
end
