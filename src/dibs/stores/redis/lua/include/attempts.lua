--#include tasks
-- Whether a token proves a task's current claim.

local function cancelled_lease_of(id)
  local packed = run('HGET', NS .. 'cancelled_leases', id)
  return packed and cmsgpack.unpack(packed)
end

local function guard(id, token)
  local task = tasks[id] or find(id)
  if not task then
    return 'missing'
  elseif task.place == 'leased' and task.token == token then
    return 'ok'
  end
  local cancelled_lease = cancelled_lease_of(id)
  return cancelled_lease and cancelled_lease.token == token and 'cancelled' or 'stale'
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
