--#include drafts

local kind, name, value, ttl, expect, drafts = unpack(args, 1, 6)
local packed = call('HGET', NS .. 'cells:' .. kind, name)
local cell = packed and cmsgpack.unpack(packed)
local version = cell and cell.wake_at > now and cell.version or 0
if expect and expect ~= version then
  return pack(false)
end
local _, refusal = enqueue(drafts)
if refusal then
  return refusal
end
cell = { name = name, value = value, version = version + 1, at = now, wake_at = now + ttl }
write('HSET', NS .. 'cells:' .. kind, name, pack(cell))
write('ZADD', WAKE.cells, digits(cell.wake_at), pair(kind, name))
return commit(pack(true))
