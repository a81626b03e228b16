--#include inserts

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
key_value = { name = name, value = value, version = version + 1, at = now, wake_at = now + ttl }
write('HSET', NS .. 'key_values:' .. kind, name, pack(key_value))
write('ZADD', WAKE.key_values, digits(key_value.wake_at), pair(kind, name))
return commit(pack(true))
