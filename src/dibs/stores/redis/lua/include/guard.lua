--#include tasks
-- Whether a token proves a task's current claim.

local function ghost_of(id)
  local packed = run('HGET', NS .. 'ghosts', id)
  return packed and cmsgpack.unpack(packed)
end

local function guard(id, token)
  local task = tasks[id] or find(id)
  if not task then
    return 'missing'
  elseif task.place == 'leased' and task.token == token then
    return 'ok'
  end
  local ghost = ghost_of(id)
  return ghost and ghost.token == token and 'cancelled' or 'stale'
end

local function counted(id, verdict)
  if verdict == 'stale' then
    tally(tasks[id].lane, 'stale', 1)
  end
  return verdict
end

local function check(id, token)
  return counted(id, guard(id, token))
end
