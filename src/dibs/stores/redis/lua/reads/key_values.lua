-- Reads the unexpired key-value entries of one kind.
--
-- Keys: key_values:KIND.
-- Arguments: kind.
-- Reply: [time, KeyValues].
--#include wire

local pieces = {}
for _, packed in ipairs(call('HVALS', NS .. 'key_values:' .. args[1])) do
  local key_value = cmsgpack.unpack(packed)
  if key_value.wake_at > now then
    local values = { name = key_value.name, version = key_value.version, at = key_value.at }
    pieces[#pieces + 1] = object(values, { value = bin(key_value.value) })
  end
end
return list({ pack(now), list(pieces) })
