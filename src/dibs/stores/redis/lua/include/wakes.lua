-- The earliest time in each of the wake indexes that maintenance reads, so that it reads only those that are due.
--
-- The field `wakes` of the namespace's state has a time for each index. That may be too early, but is never too
-- late: a script lowers it before it adds to the index, and only maintenance raises it. NONE means that the index
-- is empty.
--#include meta

-- The place of each index's time, which is a double. Workers wake for the first eleven. The rest only delete what
-- nobody can see any more, which can wait.
local WAKE_TIME_AT = {
  cancelled_leases = 1, timer = 9, blocked = 17, ready = 25, backlog = 33, behind = 41, parked = 49, limits = 57,
  logs = 65, links = 73, final = 81, receipts = 89, tombstones = 97, key_values = 105, subscriptions = 113,
}
local wake_times = stored_wakes or string.rep(spack('<d', -NONE), 15)

local function wake_time(index)
  return (sunpack('<d', wake_times, WAKE_TIME_AT[index]))
end

-- When a worker is to wake for maintenance, and when maintenance has any work. Deletion may be `slack` late.
local function next_wake_times(slack)
  -- The times are in the order of WAKE_TIME_AT. They are named because `sunpack` returns a position after them.
  local a, b, c, d, e, f, g, h, i, j, final, k, l, m, n = sunpack('<ddddddddddddddd', wake_times)
  local at = min(a, b, c, d, e, f, g, h, i, j, final + slack)
  return at, min(at, k, l, m, n)
end

local function set_wake_time(index, time)
  local at = WAKE_TIME_AT[index]
  wake_times = string.sub(wake_times, 1, at - 1) .. spack('<d', time) .. string.sub(wake_times, at + 8)
end

-- Every write to a wake index follows a call of this. It writes at once, since the script may yet fail.
local function wake_by(index, time)
  if WAKE_TIME_AT[index] and time < wake_time(index) then
    set_wake_time(index, time)
    call('HSET', KEYS[1], 'wakes', wake_times)
  end
end
