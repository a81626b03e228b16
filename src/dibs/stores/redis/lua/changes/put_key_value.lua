-- Writes a key-value entry and stores new tasks with it, if the entry has the expected version.
--
-- Keys: key_values:KIND, key_value_names:KIND, key_values_due:KIND, wake:key_values, and those of an enqueue.
-- Arguments: kind, name, value, time to live, the expected version (0 for absent, nil for any), new tasks.
-- Reply: whether it wrote the entry. Refuses with 'conflict' or 'orphan'.
--#include enqueue
--#include key_values

local kind, name, value, ttl, expect, inserts = unpack(args, 1, 6)
local live, key_value = key_values.find(kind, name)
local version = live and live.version or 0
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
key_value.due_at = nil
key_values.put(kind, key_value)
return commit(pack(true))
