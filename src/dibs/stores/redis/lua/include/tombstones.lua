-- Tombstones stand in for tasks that are not stored, so that a resend neither stores such a task again nor has its
-- outcome refused. That of an enqueue is empty, or holds the id of the task that took a debounced payload. That of
-- an outcome holds its kind.
--
-- With a short `keep`, every task leaves two, and they can outnumber the tasks. So they are short digests, and all
-- that end in the same second share one list and one member of wake:tombstones.
--#include buffer

local tombstones = on_demand({}, function(tombstones)
  local TOMBSTONES = NS .. 'tombstones'
  local ends_at, ending = now - now % $SECOND + $SECOND + $RESEND_WINDOW, nil

  function tombstones.put(field, value)
    if not ending then
      ending, meta.tombstones_until = TOMBSTONES .. ':' .. scores[ends_at], max(meta.tombstones_until, ends_at)
      add_wake('tombstones', ends_at, scores[ends_at])
    end
    write('RPUSH', ending, field)
    write('HSET', TOMBSTONES, field, value)
  end

  function tombstones.find(field)
    return run('HGET', TOMBSTONES, field)
  end

  -- Deletes up to `room` of the tombstones that end at these times.
  function tombstones.sweep(times, room)
    for n = 1, #times do
      local key = TOMBSTONES .. ':' .. times[n]
      local fields = call('LRANGE', key, '0', room - 1)
      for at = 1, #fields do
        write('HDEL', TOMBSTONES, fields[at])
      end
      flush(TOMBSTONES)
      call('LTRIM', key, #fields, '-1')
      room = room - #fields
      if room == 0 then
        return
      end
      write('ZREM', WAKE.tombstones, times[n])
    end
  end
end)
