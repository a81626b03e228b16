-- Adds one batch of steps to the index that keeps them in order. A step's position is its time.
-- 2_mark_tasks.lua has listed the tasks that have steps in `unordered_steps`.
--
-- Keys: meta, unordered_steps, steps:ID, step_order:ID.
-- Arguments: see include/migrating.lua.
-- Reply: a Position of migrations.py.
--#include migrating

local PENDING = NS .. 'unordered_steps'

return take_step(function()
  -- The highest position of any step is the last number in the namespace's state.
  local highest, rows, bytes = sunpack('<d', stored_state, #stored_state - 7), 0, 0
  local id = position.task or call('SRANDMEMBER', PENDING)
  while id and rows < $BATCH_SIZE and bytes < $PAGE_BYTES do
    -- The count is 1 because each step may be large.
    local cursor, found = unpack(call('HSCAN', NS .. 'steps:' .. id, position.cursor or '0', 'COUNT', 1))
    for n = 1, #found, 2 do
      local name, at = found[n], cmsgpack.unpack(found[n + 1]).at
      call('ZADD', NS .. 'step_order:' .. id, '0', spack('>I8c0', at, name))
      if string.find(name, '$SIGNAL', 1, true) == 1 then
        call('ZADD', NS .. 'step_order:' .. id, '0', '\255' .. name)
      end
      bytes, position.done = bytes + #found[n + 1], position.done + 1
      if at > highest then
        highest = at
        call('HSET', KEYS[1], 'state', string.sub(stored_state, 1, -9) .. spack('<d', highest))
      end
    end
    rows, position.cursor = rows + max(1, #found / 2), cursor ~= '0' and cursor or nil
    if cursor == '0' then
      call('SREM', PENDING, id)
      id = call('SRANDMEMBER', PENDING)
    end
  end
  position.task = id or nil
  return not id
end)
