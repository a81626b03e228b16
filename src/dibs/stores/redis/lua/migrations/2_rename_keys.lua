-- Moves one batch from the keys of format 1 to their new names, and repacks the states of limits.
-- The manual's ACL does not allow RENAME.
-- Each item is written before it is deleted, so a batch that is cut short loses nothing.
--
-- Keys: those named below.
-- Arguments: see include/migrating.lua.
-- Reply: a Position of migrations.py.
--#include migrating
--#include unpair

-- The layout is spelt out here, since limit_layout.lua will move on.
local function convert_limit(packed)
  local state = cmsgpack.unpack(packed)
  local _, concurrency, rate, per, burst = unpack(state.rule)
  return spack(
    '<dddddddddI4I4I4dB', concurrency, rate, per, burst, state.used, state.tokens, state.at, state.held_until,
    state.users, 0, 0, 0, NONE, 0
  )
end

local HASHES = {
  { 'ghosts', 'cancelled_leases' }, { 'haunts', 'cancelled_uniques' }, { 'gauges', 'limit_states', convert_limit },
}

local function move_field(old, new, field, value)
  call('HSET', NS .. new, field, value)
  call('HDEL', NS .. old, field)
end

-- There is a hash for each kind of key-value entry, and only their wake index lists them all.
local function move_key_value(member)
  local kind, name = unpair(member)
  local value = call('HGET', NS .. 'cells:' .. kind, name)
  if value then
    call('ZADD', NS .. 'key_value_names:' .. kind, '0', name)
    move_field('cells:' .. kind, 'key_values:' .. kind, name, value)
  end
end

-- Returns whether the sorted set had any members left to move.
local function move_members(old, new, before_each)
  local found = call('ZRANGE', NS .. old, 0, $BATCH_SIZE - 1, 'WITHSCORES')
  for n = 1, #found, 2 do
    if before_each then
      before_each(found[n])
    end
    call('ZADD', NS .. new, found[n + 1], found[n])
    call('ZREM', NS .. old, found[n])
    position.done = position.done + 1
  end
  return found[1] ~= nil
end

return take_step(function()
  for _, names in ipairs(HASHES) do
    local old, new, convert = unpack(names)
    -- If a scan starts at the previous hash's cursor, what it misses is moved by the next scan.
    if call('EXISTS', NS .. old) == 1 then
      scan_batch(NS .. old, function(field, value)
        move_field(old, new, field, convert and convert(value) or value)
      end)
      return false
    end
  end
  return not move_members('wake:ghosts', 'wake:cancelled_leases')
    and not move_members('wake:cells', 'wake:key_values', move_key_value)
end)
