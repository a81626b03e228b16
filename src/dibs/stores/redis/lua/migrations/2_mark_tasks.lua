-- Rewrites one batch of tasks from format 1, and moves the ready ones from their lanes and backlogs to groups.
-- It adds each task's payload size and whether it is plain, renames two optional fields, and notes the task in
-- the zone map. The layouts are spelt out here, since layouts.lua will move on. A task is written after its
-- indexes, so a batch that is cut short does the same again.
--
-- Keys: tasks, payload, group:GROUP, heads, timers, wake:ready, wake:backlog, seq_blocks, damaged,
--   unordered_steps, and from format 1, ready:LANE, gated:KEY and gate:PLACE:KEY,LANE.
-- Arguments: see include/migrating.lua.
-- Reply: a Position of migrations.py.
--#include migrating
--#include unpair

local OLD_NEW, COMPLETED, NEW, TOP_RANK = 1, 4, 5, 2 ^ 31 - 1
local COMPLETION, STATE = '<BdBc0', '<BdI4c0ssI4c0i4i4ddddd'
local OLD_BASE, BASE = '<BddddBI4c0I4c0ddi4', '<BI4BddddBI4c0I4c0ddi4'
local OLD_MEMBER, READY_MEMBER, TIMER_MEMBER = '>Bi8i8c0', '>I4Bi8I7I4Bc0I2c0', '>I4I4c0Bi8I7c0'
local SEQ_BLOCK, SEQ_BLOCK_MEMBER = 256, '<dddI4'

local function bytes_before(a, b)
  local at = 1
  while at <= #a and string.byte(a, at) == string.byte(b, at) do
    at = at + 1
  end
  return (string.byte(a, at) or -1) < (string.byte(b, at) or -1)
end

local function group_id(lane, rules)
  local keys = {}
  for n, rule in ipairs(rules or {}) do
    keys[n] = rule[1]
  end
  table.sort(keys, bytes_before)
  for n = 1, #keys do
    keys[n] = pair(keys[n], '')
  end
  return pair(lane, keys[1] and pair('', table.concat(keys)) or '')
end

-- The STATE of a task that was due, as a ready task has it now. It is empty if the task is untouched.
local function ready_state(state)
  local form, fence, token, status, _, worker, attempts, claims, wake_at, started_at, finished_at, lease,
    default_attempts = sunpack(STATE, state)
  if status == 'queued' and fence == 0 and attempts == 0 and claims == 0 and lease == 0 and token .. worker == ''
    and min(wake_at, started_at, finished_at, default_attempts) == NONE then
    return ''
  end
  return spack(
    STATE, form, fence, #token, token, status, 'ready', #worker, worker, attempts, claims, wake_at, started_at,
    finished_at, lease, default_attempts
  )
end

-- The task in format 2, with the fields that its indexes need. Nil if it is in that format already.
local function convert(id, packed, size, has_steps)
  local at = string.byte(packed) == COMPLETED and select(-1, sunpack(COMPLETION, packed)) or 1
  local place, wake_at, _ = 'ready', NONE
  if string.byte(packed, at) ~= OLD_NEW and string.byte(packed, at) ~= NEW then
    _, _, _, _, place, _, _, _, wake_at, _, _, _, _, at = sunpack(STATE, packed, at)
  end
  if string.byte(packed, at) == NEW then
    return nil
  end
  local _, seq, run_at, max_attempts, keep, has_spec, lane, optional, created_at, origin, priority =
    sunpack(OLD_BASE, packed, at)
  local map, front = optional ~= '' and cmsgpack.unpack(optional) or {}, string.sub(packed, 1, at - 1)
  local task = {
    id = id, lane = lane, group = group_id(lane, map.limits), place = place, gate = map.gate, wake_at = wake_at,
    rank = TOP_RANK - priority, run_at = run_at, seq = seq, size = size, cost = map.cost or 1,
    created_at = created_at,
  }
  map.runs_after_failure, map.has_edges, map.tolerant, map.linked, map.gate = map.tolerant, map.linked
  for _, count in ipairs({ 'open_edges', 'failed_edges' }) do
    map[count] = map[count] ~= 0 and map[count] or nil
  end
  -- A running or final task gets this when its attempt ends or it is replayed. Signals count here, which is safe.
  map.has_steps = has_steps and place ~= 'leased' and place ~= 'final' and front ~= '' or nil
  if front ~= '' and (place == 'ready' or place == 'backlog') then
    front = ready_state(front)
  end
  -- Of the options that format 1 has, only these two are outside the list in core/fast_paths.py.
  local plain = (map.after or map.limits) and 0 or 1
  optional = next(map) and pack(map) or ''
  task.packed = front .. spack(
    BASE, NEW, size, plain, seq, run_at, max_attempts, keep, has_spec, #lane, lane, #optional, optional,
    created_at, origin, priority
  )
  return task
end

-- The members of `heads` for an open group that has this head.
local function head_entries(task, member)
  local queue, name = unpair(task.lane)
  local entry = spack('>c4I6c0c0', member, 0, member, task.group)
  return 'o' .. entry, 'l' .. pair(name, pair(queue, entry))
end

local function move_to_group(task)
  local id, after_1970 = task.id, task.run_at < 0 and 0 or 1
  local terms = (task.wake_at ~= NONE or task.cost ~= 1) and spack('>dd', task.cost, task.wake_at) or ''
  local member = spack(READY_MEMBER, task.rank, after_1970, task.run_at, task.seq, task.size, #terms, terms, #id, id)
  call('ZADD', NS .. 'group:' .. task.group, '0', member)
  local first, second = unpack(call('ZRANGE', NS .. 'group:' .. task.group, '0', '1'))
  if first == member then
    local open, by_lane = head_entries(task, first)
    call('ZADD', NS .. 'heads', '0', open, '0', by_lane)
    if second then
      call('ZREM', NS .. 'heads', head_entries(task, second))
    end
  end

  local old_member = spack(OLD_MEMBER, after_1970, task.run_at, task.seq, id)
  call('ZREM', NS .. 'ready:' .. task.lane, old_member)
  if task.gate then
    call('ZREM', NS .. 'gate:' .. task.place .. ':' .. pair(task.gate, task.lane), old_member)
    call('SREM', NS .. 'gated:' .. task.gate, task.lane)
  end
  if task.place == 'backlog' and task.wake_at ~= NONE then
    call('ZADD', NS .. 'wake:ready', format('%.0f', task.wake_at), spack('>i8c0', task.seq, id))
    call('ZREM', NS .. 'wake:backlog', spack('>i8c0', task.seq, id))
  end
end

-- If a batch is cut short straight after this, the task is counted twice. Its block is then only kept too long.
local function add_to_block(task)
  local first = task.seq - task.seq % SEQ_BLOCK
  local score, earliest, latest, count, _ = format('%d', first), task.created_at, task.created_at, 0, nil
  local old = call('ZRANGEBYSCORE', NS .. 'seq_blocks', score, score)[1]
  if old then
    _, earliest, latest, count = sunpack(SEQ_BLOCK_MEMBER, old)
    call('ZREM', NS .. 'seq_blocks', old)
  end
  earliest, latest = min(earliest, task.created_at), max(latest, task.created_at)
  call('ZADD', NS .. 'seq_blocks', score, spack(SEQ_BLOCK_MEMBER, first, earliest, latest, count + 1))
end

return take_step(function()
  position.total = call('HLEN', TASKS)
  return scan_batch(TASKS, function(id, packed)
    local has_steps = call('EXISTS', NS .. 'steps:' .. id) == 1
    local intact, task = pcall(convert, id, packed, call('HSTRLEN', NS .. 'payload', id), has_steps)
    if has_steps then
      call('SADD', NS .. 'unordered_steps', id)
    end
    if not intact then
      call('SADD', NS .. 'damaged', id)
    elseif task then
      if task.place == 'ready' or task.place == 'backlog' then
        move_to_group(task)
      elseif task.place == 'timer' then
        call('ZADD', NS .. 'timers', '0', spack(
          TIMER_MEMBER, task.rank, #task.group, task.group, task.run_at < 0 and 0 or 1, task.run_at, task.seq, id
        ))
      end
      add_to_block(task)
      call('HSET', TASKS, id, task.packed)
    end
  end)
end)
