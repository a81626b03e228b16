-- Checking that a token belongs to a task's current attempt.
--#include tasks

local function cancelled_lease_of(id)
  local packed = wake_time('cancelled_leases') ~= NONE and run('HGET', NS .. 'cancelled_leases', id)
  return packed and cmsgpack.unpack(packed)
end

-- 'ok' for the current token, 'cancelled' for that of a cancelled lease, and otherwise 'stale' or 'missing'.
local function token_verdict(id, token)
  local task = tasks[id] or find(id)
  if not task then
    return 'missing'
  elseif task.place == 'leased' and task.token == token then
    return 'ok'
  end
  local cancelled_lease = cancelled_lease_of(id)
  return cancelled_lease and cancelled_lease.token == token and 'cancelled' or 'stale'
end

local function tally_if_stale(id, verdict)
  if verdict == 'stale' then
    tally(tasks[id].lane, 'stale', 1)
  end
  return verdict
end

local function check_token(id, token)
  return tally_if_stale(id, token_verdict(id, token))
end
