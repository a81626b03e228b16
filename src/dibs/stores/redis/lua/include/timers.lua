-- The index of timers by priority and group, which lets maintenance share a batch between groups.
--
-- A member of `timers` is the rank and the GROUP, which are its **section**, then 0 for a due time before 1970
-- or else 1, run_at, seq and id. A task with an order key is left out, since it must join its line in order.
--#include groups

local timers = on_demand({}, function(timers)
  local TIMERS, SECTION, DUE = NS .. 'timers', '>I4I4c0', '>Bi8'
  -- A call looks at this many sections of the highest priorities, and this many from where the last stopped.
  local URGENT_SECTIONS, OTHER_SECTIONS = 16, 48

  local function member(task, run_at)
    local id = groups.id_of(task)
    return spack(
      SECTION .. DUE .. 'I7c0', TOP_RANK - task.priority, #id, id, run_at < 0 and 0 or 1, run_at, task.seq, task.id
    )
  end

  function timers.add(task)
    write('ZADD', NS .. 'timer:' .. task.lane.key, scores[task.run_at], task.id)
    if not task.order then
      write('ZADD', TIMERS, '0', member(task, task.run_at))
    end
  end

  function timers.remove(task)
    write('ZREM', NS .. 'timer:' .. task.lane.key, task.id)
    if not task.order then
      write('ZREM', TIMERS, member(task, task.was_run_at))
    end
  end

  -- Looks at up to `most` sections after `from`, and adds those that have a due timer to `due`.
  -- Returns where it stopped, or nil at the end of the index.
  local function find_sections(due, from, most)
    for _ = 1, most do
      local first = run('ZRANGEBYLEX', TIMERS, from, '+', 'LIMIT', '0', '1')[1]
      if not first then
        return nil
      end
      local _, _, after = sunpack(SECTION, first)
      local section = string.sub(first, 1, after - 1)
      if select(2, sunpack(DUE, first, after)) <= now and not due[section] then
        due[#due + 1], due[section] = section, true
      end
      from = '(' .. section .. PREFIX_END
    end
    return from
  end

  -- Calls `fire(ids, members)` for each section's equal share of `room` due timers. Returns the room left.
  function timers.share(room, fire)
    local due = {}
    local from = find_sections(due, '-', URGENT_SECTIONS)
    if from then
      local stopped = find_sections(due, call('HGET', KEYS[1], 'next_timers') or from, OTHER_SECTIONS)
      if stopped then
        call('HSET', KEYS[1], 'next_timers', stopped)
      else
        call('HDEL', KEYS[1], 'next_timers')
      end
    end
    for n, section in ipairs(due) do
      local share, till = math.ceil(room / (#due - n + 1)), '(' .. section .. spack(DUE, 1, now + 1)
      local members, ids = run('ZRANGEBYLEX', TIMERS, '[' .. section, till, 'LIMIT', '0', share), {}
      for at = 1, #members do
        ids[at] = string.sub(members[at], #section + 17)
      end
      fire(ids, members)
      room = room - #members
    end
    return room
  end
end)
