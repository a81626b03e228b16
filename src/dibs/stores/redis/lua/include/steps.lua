-- A task's steps, and the index that keeps them in order.
--
-- A member of step_order:ID is a step's position and name. Each signal has a second member, SIGNALS_AT and its
-- name, which sorts after all the others.
--#include buffer

local STEP_MEMBER <const> = '>I8c0'
local SIGNALS_AT <const> = '\255'

local function is_signal(name)
  return string.find(name, '$SIGNAL', 1, true) == 1
end

local steps = on_demand({}, function(steps)
  -- No step that was stored before this script has a later position than this.
  local latest_before = meta.step_position
  -- The highest position of each task that this script has given a step.
  local highest = {}

  local function next_position(id)
    local last = highest[id]
    if not last and now <= latest_before then
      local order = NS .. 'step_order:' .. id
      local member = run('ZRANGE', order, '(' .. SIGNALS_AT, '-', 'BYLEX', 'REV', 'LIMIT', '0', '1')[1]
      last = member and sunpack('>I8', member)
    end
    return last and last >= now and last + 1 or now
  end

  function steps.find(id, name)
    local packed = call('HGET', NS .. 'steps:' .. id, name)
    return packed and cmsgpack.unpack(packed)
  end

  -- Stores the step, unless one has its name. Returns whether it did. It is given a position if it has none.
  function steps.add(id, step)
    local order, name, position = NS .. 'step_order:' .. id, step.name, step.position or next_position(id)
    step.position = position
    if call('HSETNX', NS .. 'steps:' .. id, name, pack(step)) == 0 then
      return false
    end
    write('ZADD', order, '0', spack(STEP_MEMBER, position, name))
    if is_signal(name) then
      write('ZADD', order, '0', SIGNALS_AT .. name)
    end
    highest[id] = position
    if position > meta.step_position then
      meta.step_position = position
    end
    return true
  end

  function steps.forget(id, names)
    for _, name in ipairs(names) do
      local step = steps.find(id, name)
      if step then
        -- A step from format 1 has its time as its position.
        local member = spack(STEP_MEMBER, step.position or step.at, name)
        write('ZREM', NS .. 'step_order:' .. id, member, SIGNALS_AT .. name)
        call('HDEL', NS .. 'steps:' .. id, name)
      end
    end
  end

  -- UNLINK frees a long hash in the background.
  function steps.delete_all(id)
    run('UNLINK', NS .. 'step_order:' .. id, NS .. 'steps:' .. id)
  end

  -- Signals are few, so they are copied, and the rest need not be read.
  function steps.keep_only_signals(id)
    local signals = run('ZRANGEBYLEX', NS .. 'step_order:' .. id, '[' .. SIGNALS_AT, '+')
    for n, member in ipairs(signals) do
      signals[n] = steps.find(id, string.sub(member, 2))
    end
    steps.delete_all(id)
    for _, signal in ipairs(signals) do
      signal.position = signal.position or signal.at
      steps.add(id, signal)
    end
  end

  -- True if the task has any step that is not a signal, or else nil.
  function steps.any(id)
    local count = call('HLEN', NS .. 'steps:' .. id)
    return count > 0 and count > run('ZLEXCOUNT', NS .. 'step_order:' .. id, '[' .. SIGNALS_AT, '+') or nil
  end
end)
