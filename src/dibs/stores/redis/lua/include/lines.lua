-- Order lines and debounce lines, of which only the first task may be ready (see docs/internals/scheduling.md).
--
-- A line is a sorted set of position, seq and id. A cancelled lease keeps its task's members in their lines, so
-- a member counts as a task's own only if the task has that position.
-- A due task is first put BEHIND. `lines.advance` then handles all such tasks together, so that they join in
-- the right order and are read with one command.
--#include tasks

-- Until a line is used, there is nothing to advance.
local lines = on_demand({ advance = function() end }, function(lines)
  local MEMBER = '>I7I7c0'
  local POSITION = { order = 'order_position', debounce = 'debounce_position' }
  -- The first member of each line that has been read, or false if it is empty.
  local firsts = {}
  -- The lines that a member has left, and the tasks that may have come to the front.
  local left, candidates = {}, {}

  local function key_of(task, kind)
    return NS .. (kind == 'order' and 'order:' .. task.order or 'debounce:' .. pair(task.lane.name, task.debounce))
  end

  local function member_of(task, kind)
    return spack(MEMBER, task[POSITION[kind]], task.seq, task.id)
  end

  local function first_member(key)
    if firsts[key] == nil then
      firsts[key] = run('ZRANGE', key, '0', '0')[1] or false
    end
    return firsts[key]
  end

  -- The task that a member names, and whether the member is its own.
  local function task_of(member, kind)
    local task = member and find(string.sub(member, 15))
    return task, task and task[POSITION[kind]] == sunpack('>I7', member)
  end

  -- The first in the task's line of this kind, and whether that is a task and not its cancelled lease.
  function lines.first(task, kind)
    return task_of(task[kind] and first_member(key_of(task, kind)), kind)
  end

  local function is_first(task, kind)
    return first_member(key_of(task, kind)) == member_of(task, kind)
  end

  -- For a task that is BEHIND, the first in the line that holds it back.
  function lines.blocker(task)
    return (lines.first(task, task.debounce and not is_first(task, 'debounce') and 'debounce' or 'order'))
  end

  -- The last task in the debounce line that this task would join, if that has yet to start.
  function lines.pending(task)
    local last, is_own = task_of(run('ZRANGE', key_of(task, 'debounce'), '-1', '-1')[1], 'debounce')
    return is_own and last.claims == 0 and last or nil
  end

  function lines.join(task, kind)
    local key = key_of(task, kind)
    meta.position = meta.position + 1
    task[POSITION[kind]] = meta.position
    local member = member_of(task, kind)
    write('ZADD', key, '0', member)
    if firsts[key] == false then
      firsts[key] = member
    end
  end

  -- Clears the task's position, and returns the line and the member, which stay until `release` is given them.
  function lines.detach(task, kind)
    if task[POSITION[kind]] then
      local key, member = key_of(task, kind), member_of(task, kind)
      task[POSITION[kind]] = nil
      return key, member
    end
  end

  function lines.release(key, member)
    if key then
      write('ZREM', key, member)
      firsts[key], left[#left + 1] = nil, key
    end
  end

  function lines.leave(task, kind)
    lines.release(lines.detach(task, kind))
  end

  -- Puts a due task BEHIND until the next `advance`. The caller saves it.
  function lines.hold(task)
    task.place, candidates[#candidates + 1] = 'behind', task
  end

  -- Gives an imported task the position that it had. That may be ahead of one that was imported before it.
  function lines.restore(task, kind)
    local key, former, is_own = key_of(task, kind), lines.first(task, kind)
    meta.position, firsts[key] = max(meta.position, task[POSITION[kind]]), nil
    write('ZADD', key, '0', member_of(task, kind))
    local place = is_own and former.place
    if (place == 'ready' or place == 'backlog' or place == 'behind') and is_first(task, kind) then
      if kind == 'debounce' then
        -- Otherwise each of the two could be ahead of the other in one line.
        lines.leave(former, 'order')
      end
      former.gate = nil
      lines.hold(former)
      save(former)
    end
  end

  local function find_new_firsts()
    local keys, ids = {}, {}
    for _, key in ipairs(left) do
      local member = first_member(key)
      if member then
        keys[#keys + 1], ids[#ids + 1] = key, string.sub(member, 15)
      end
    end
    left = {}
    preload(ids)
    for n, id in ipairs(ids) do
      if tasks[id] then
        candidates[#candidates + 1] = tasks[id]
      elseif firsts[keys[n]] then
        report_damaged(id)
        lines.release(keys[n], firsts[keys[n]])
      end
    end
  end

  -- Tasks that are enqueued together join by seq alone, whatever their due times.
  local function joins_before(a, b)
    local one, other = a.is_new and now or a.run_at, b.is_new and now or b.run_at
    return one < other or (one == other and a.seq < b.seq)
  end

  local function make_ready_if_first(task)
    if task.place == 'behind' and (not task.order or is_first(task, 'order')) then
      task.place, meta.notify = 'ready', true
      save(task)
    end
  end

  -- Lets due tasks join their order lines, and makes ready those that are now first in all their lines.
  function lines.advance()
    while left[1] do
      find_new_firsts()
    end
    if not candidates[1] then
      return
    end
    local joining = {}
    for _, task in ipairs(candidates) do
      if task.place == 'behind' and (not task.debounce or is_first(task, 'debounce')) then
        if task.order and not task.order_position then
          joining[#joining + 1] = task
        else
          make_ready_if_first(task)
        end
      end
    end
    candidates = {}
    table.sort(joining, joins_before)
    for _, task in ipairs(joining) do
      if not task.order_position then
        -- The line is read before it is written, so that all who join it share one command.
        first_member(key_of(task, 'order'))
        lines.join(task, 'order')
        save(task)
        make_ready_if_first(task)
      end
    end
  end

  deferred.lines = lines.advance
end)
