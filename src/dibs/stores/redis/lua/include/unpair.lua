-- Splits what `pair` joined.
local function unpair(both)
  local colon = string.find(both, ':', 1, true)
  local last = colon + string.sub(both, 1, colon - 1)
  return string.sub(both, colon + 1, last), string.sub(both, last + 1)
end
