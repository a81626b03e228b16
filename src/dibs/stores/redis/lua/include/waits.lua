-- Suspended tasks that wait for any of several things, and the publishing that wakes them.
-- Signals wake such a task in changes/signal.lua, and the tasks that it has gathered wake it in edges.lua.
--#include logs
--#include transitions

local waits = on_demand({}, function(waits)
  local function is_over(task, wait)
    for _, name in ipairs(wait[$WAIT_SIGNALS]) do
      if call('HEXISTS', NS .. 'steps:' .. task.id, name) == 1 then
        return true
      end
    end
    -- A task that has ended but whose edge is still open is marked, and wakes this one when that is settled.
    for _, state in ipairs(fetch(NS .. 'in:' .. task.id, wait[$WAIT_TASKS])) do
      if state and state ~= 'open' then
        return true
      end
    end
    for channel, after in pairs(wait[$WAIT_CHANNELS]) do
      local log = logs.find(pair('', channel))
      -- A reader that has begun must also learn of messages that expired before it could read them.
      if log and logs.last(log) > after and (after > 0 or log.expires_at > now) then
        return true
      end
    end
    return false
  end

  -- Blocks the task, unless one of the things that it waits for is there already.
  function waits.suspend(task, wait, times_out_at)
    if is_over(task, wait) then
      return transitions.unblock(task)
    end
    task.wait = wait
    for channel, after in pairs(wait[$WAIT_CHANNELS]) do
      write('ZADD', NS .. 'waiting:' .. pair('', channel), digits(after), task.id)
    end
    transitions.block(task, times_out_at)
  end

  -- Whether the task is blocked, and has this in the list of its Wait at this index.
  function waits.lists(task, index, item)
    for _, listed in ipairs(task.wait and task.wait[index] or {}) do
      if listed == item then
        return true
      end
    end
    return false
  end

  -- How many more tasks this script may wake.
  local room = $BATCH_SIZE

  -- Wakes the tasks that the channel has passed. Returns false if it left some for maintenance.
  function waits.wake(log)
    local index = NS .. 'waiting:' .. log.id
    local ids = run('ZRANGE', index, '-inf', '(' .. digits(logs.last(log)), 'BYSCORE', 'LIMIT', '0', room + 1)
    local has_more = #ids > room
    ids[room + 1] = nil
    room = room - #ids
    preload(ids)
    for _, id in ipairs(ids) do
      if tasks[id] then
        transitions.unblock(tasks[id])
      else
        set_aside(id, index, id)
      end
    end
    if has_more then
      meta.notify = true
      logs.wake_by(log, now)
    end
    return not has_more
  end

  -- Appends each NewMessage that has not been sent before.
  function waits.publish(messages)
    local receipts, channels, seen = {}, {}, {}
    for n, message in ipairs(messages) do
      receipts[n] = 'publish:' .. message[1]
    end
    for n, was_sent in ipairs(fetch(RECEIPTS, receipts)) do
      local _, channel, data, keep = unpack(messages[n])
      if not (was_sent or seen[receipts[n]]) then
        local log = logs.open(pair('', channel), now - 1)
        logs.append(log, data, now, now + keep)
        history.put_receipt(receipts[n])
        channels[#channels + 1] = not seen[log] and log or nil
        seen[log], seen[receipts[n]] = true, true
      end
    end
    for _, log in ipairs(channels) do
      waits.wake(log)
    end
  end

  -- For the channels whose wake time has come: wakes the tasks that publishing left, and deletes what has expired.
  function waits.maintain(ids)
    local budget = $BATCH_SIZE
    logs.preload(ids)
    for _, id in ipairs(ids) do
      local log = logs.find(id)
      if not log then
        write('ZREM', WAKE.logs, id)
      elseif budget > 0 and (run('LLEN', log.key) == 0 or waits.wake(log)) then
        budget = budget - logs.trim(log, budget, run('EXISTS', NS .. 'waiting:' .. id) == 1)
      end
    end
  end
end)
