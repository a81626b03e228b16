-- A task's history entries, and the receipts of requests.
--#include tasks

local history = on_demand({}, function(history)
  local function unpack_each(packed)
    for n = 1, #packed do
      packed[n] = cmsgpack.unpack(packed[n])
    end
    return packed
  end

  function history.append(id, entry)
    local key = NS .. 'entries:' .. id
    if call('RPUSH', key, pack(entry)) > $MAX_ENTRIES then
      call('LTRIM', key, -$MAX_ENTRIES, -1)
    end
  end

  function history.add_lines(id, lines)
    local key, first, packed = NS .. 'entries:' .. id, max(1, #lines - $MAX_ENTRIES + 1), {}
    for n = first, #lines do
      packed[n - first + 1] = pack({ at = now, kind = 'line', data = lines[n] })
    end
    if call('RPUSH', key, unpack(packed)) > $MAX_ENTRIES then
      call('LTRIM', key, -$MAX_ENTRIES, -1)
    end
  end

  function history.ending(task, at, kind, data)
    return {
      at = at, kind = kind, data = data,
      attempt = task.attempts, worker = task.worker, started_at = task.started_at, token = task.token,
    }
  end

  -- Adds an entry to the task's history. If the task is running, the entry also records the attempt that it ends.
  function history.note(task, kind, data)
    local ending = task.place == 'leased' and history.ending(task, now, kind, data)
    history.append(task.id, ending or { at = now, kind = kind, data = data })
  end

  function history.entries(id)
    return unpack_each(call('LRANGE', NS .. 'entries:' .. id, 0, -1))
  end

  function history.receipt(key)
    return run('HGET', RECEIPTS, key)
  end

  -- Maintenance deletes receipts. They are not left to expire, since Redis evicts expiring keys first.
  function history.put_receipt(key, value)
    write('HSET', RECEIPTS, key, value or '')
    add_wake('receipts', now + $RESEND_WINDOW, key)
  end
end)
