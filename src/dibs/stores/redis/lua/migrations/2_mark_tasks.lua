-- Rewrites one batch of tasks from format 1: adds each one's payload size and whether it is plain, and
-- renames two optional fields. The layouts are spelt out here, since layouts.lua will move on.
--
-- Keys: tasks, payload.
-- Arguments: see include/migrating.lua.
-- Reply: a Position of migrations.py.
--#include migrating

local OLD_NEW, COMPLETED, NEW = 1, 4, 5
local COMPLETION, STATE = '<BdBc0', '<BdI4c0ssI4c0i4i4ddddd'
local OLD_BASE, BASE = '<BddddBI4c0I4c0ddi4', '<BI4ddddBI4c0I4c0ddi4B'

-- The index of the byte after the part that starts at `at`.
local function skip(layout, packed, at)
  return (select(-1, sunpack(layout, packed, at)))
end

-- The task in format 2, or nil if it is in that format already.
local function convert(packed, payload_size)
  local at = string.byte(packed) == COMPLETED and skip(COMPLETION, packed, 1) or 1
  if string.byte(packed, at) ~= OLD_NEW and string.byte(packed, at) ~= NEW then
    at = skip(STATE, packed, at)
  end
  if string.byte(packed, at) ~= OLD_NEW then
    return nil
  end
  local _, seq, run_at, max_attempts, keep, has_spec, lane, optional, created_at, origin, priority =
    sunpack(OLD_BASE, packed, at)
  local plain = 1
  if optional ~= '' then
    local map = cmsgpack.unpack(optional)
    map.runs_after_failure, map.has_edges, map.tolerant, map.linked = map.tolerant, map.linked, nil, nil
    for _, count in ipairs({ 'open_edges', 'failed_edges' }) do
      map[count] = map[count] ~= 0 and map[count] or nil
    end
    -- Of the options that format 1 has, only these two are outside the list in core/fast_paths.py.
    optional, plain = pack(map), (map.after or map.limits) and 0 or 1
  end
  return string.sub(packed, 1, at - 1) .. spack(
    BASE, NEW, payload_size, seq, run_at, max_attempts, keep, has_spec, #lane, lane, #optional, optional,
    created_at, origin, priority, plain
  )
end

return take_step(function()
  position.total = call('HLEN', TASKS)
  return scan_batch(TASKS, function(id, packed)
    -- An unreadable task is left as it is. It is reported as damaged when a claim comes to it.
    local intact, converted = pcall(convert, packed, call('HSTRLEN', NS .. 'payload', id))
    if intact and converted then
      call('HSET', TASKS, id, converted)
    end
  end)
end)
