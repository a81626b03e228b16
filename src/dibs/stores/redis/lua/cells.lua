--#include reply

local pieces = {}
for _, packed in ipairs(call('HVALS', NS .. 'cells:' .. args[1])) do
  local cell = cmsgpack.unpack(packed)
  if cell.wake_at > now then
    local values = { name = cell.name, version = cell.version, at = cell.at }
    pieces[#pieces + 1] = object(values, { value = bin(cell.value) })
  end
end
return list({ pack(now), list(pieces) })
