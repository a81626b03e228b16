-- Key-value entries, and their indexes by name, by due time and by expiry.
--
-- An entry is a msgpack map of a KeyValue's fields and `wake_at`, when it expires, which is NONE if it never does.
--#include buffer

local key_values = on_demand({}, function(key_values)
  -- The entry if it has not expired, and the entry in any case.
  function key_values.find(kind, name)
    local packed = run('HGET', NS .. 'key_values:' .. kind, name)
    local entry = packed and cmsgpack.unpack(packed)
    return entry and entry.wake_at > now and entry, entry
  end

  function key_values.put(kind, entry)
    local name = entry.name
    write('HSET', NS .. 'key_values:' .. kind, name, pack(entry))
    write('ZADD', NS .. 'key_value_names:' .. kind, '0', name)
    if entry.due_at then
      write('ZADD', NS .. 'key_values_due:' .. kind, scores[entry.due_at], name)
    else
      write('ZREM', NS .. 'key_values_due:' .. kind, name)
    end
    if entry.wake_at ~= NONE then
      add_wake('key_values', entry.wake_at, pair(kind, name))
    else
      write('ZREM', WAKE.key_values, pair(kind, name))
    end
  end

  function key_values.delete(kind, name)
    write('HDEL', NS .. 'key_values:' .. kind, name)
    write('ZREM', NS .. 'key_value_names:' .. kind, name)
    write('ZREM', NS .. 'key_values_due:' .. kind, name)
    write('ZREM', WAKE.key_values, pair(kind, name))
  end
end)
