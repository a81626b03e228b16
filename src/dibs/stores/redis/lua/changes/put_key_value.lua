-- Writes a key-value entry and stores new tasks with it, if the entry has the expected version.
--
-- Keys: key_values:KIND, wake:key_values, and those of an enqueue.
-- Arguments: kind, name, value, time to live, the expected version (0 for absent, nil for any), new tasks.
-- Reply: whether it wrote the entry. Refuses with 'conflict' or 'orphan'.
--#include enqueue

local kind, name, value, ttl, expect, inserts = unpack(args, 1, 6)
local packed = call('HGET', NS .. 'key_values:' .. kind, name)
local key_value = packed and cmsgpack.unpack(packed)
local version = key_value and key_value.wake_at > now and key_value.version or 0
if expect and expect ~= version then
  return pack(false)
end
local _, refusal = enqueue(inserts)
if refusal then
  return refusal
end
-- The stored table is reused, so that any fields that a newer dibs has added are kept.
key_value = key_value or { name = name }
key_value.value, key_value.version, key_value.at, key_value.wake_at = value, version + 1, now, now + ttl
write('HSET', NS .. 'key_values:' .. kind, name, pack(key_value))
write('ZADD', WAKE.key_values, digits(key_value.wake_at), pair(kind, name))
return commit(pack(true))
