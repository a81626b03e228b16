-- What every script begins with: its arguments, the time, and a check of the namespace's format.
--
-- KEYS[1] is "{prefix}:meta". All other keys share its hash tag, so a cluster keeps them on one node.
-- ARGV[1] is empty, or the time if a test has set the clock. ARGV[2] holds the arguments as a msgpack array.
-- Replies are msgpack too. A script that refuses returns an array of words instead, which errors.py turns
-- into an exception. Redis rolls nothing back, so a script must refuse before its first write.
--
-- The keys, after "{prefix}:". A lane is the tasks of one queue and name, and LANE is pair(queue, name).
--
--   meta                 hash  version (the oldest client allowed), revision, state (see meta.lua),
--                              wakes (see wakes.lua), next_timers (see timers.lua) and position (during a migration)
--   tasks                hash  id: the packed task (see layouts.lua)
--   payload, spec, result, error, progress
--                        hash  id: the user's bytes, though a short result may be in the packed task
--   known_lanes          zset  every lane, by the seq of its first task
--   seq_blocks           zset  the zone map of enqueue times (see seqs.lua)
--   is:STATUS:LANE       zset  ids by seq. Queued and running tasks share is:live:LANE
--   tallies:LANE         hash  running totals (see listing.lua)
--   group:GROUP          zset  the READY_MEMBERs of a group's tasks (see heads.lua)
--   heads                zset  the heads of all groups, in several indexes (see heads.lua)
--   waiters              hash  GROUP: "o" if it is open or "c", and the key of the limit that it waits at
--   subscription:ID      hash  what a claim asks for, and its cursors (see subscriptions.lua)
--   wanted_lanes:ID      list  the lanes that the subscription wants (see wanted_lanes.lua)
--   weights              hash  fair key: its weight
--   shares               zset  the same keys, for listing them in order
--   order:KEY            zset  an order line (see lines.lua)
--   debounce:NAME,KEY    zset  a debounce line
--   timer:LANE           zset  ids by due time
--   timers               zset  the same tasks by priority and group (see timers.lua)
--   wake:PLACE           zset  the WAKE_MEMBERs of the tasks in that place, by wake_at
--   wake:KEY             zset  cancelled_leases, limits, receipts, tombstones, key_values or subscriptions,
--                              by when they end
--   wake:reviews         zset  the keys of limits, by when a claim is to review them
--   pauses               set   the paused lanes, where "" matches any queue or name
--   holders              hash  unique string: the id of the unfinished task that has it
--   entries:ID           list  the task's history
--   steps:ID             hash  name: step
--   step_order:ID        zset  the same steps by position (see steps.lua)
--   logs                 hash  LOG: its header (see logs.lua)
--   log_ids              zset  the same LOGs, for listing them in order
--   log:LOG              list  the log's entries
--   waiting:LOG          zset  the ids of the tasks that wait on a channel, by the position that they have read
--   wake:logs            zset  channels, by when maintenance has work there
--   links, spawned       hash and zset  which task spawned which (see links.lua)
--   wake:links           zset  the deleted tasks whose links maintenance is to remove
--   label:LABEL          zset  ids by seq
--   in:ID                hash  parent: the state of the edge from it
--   gathered:ID          zset  the parents that `watch` added
--   out:STATE:ID         zset  the dependents whose edge from this task is in that state, by seq
--   fanout               hash  parent: its number of dependents
--   marked               zset  the parents whose edges are out of date, oldest first
--   limit_states         hash  key: the limit's state (see limit_layout.lua)
--   limits               zset  the same keys, for listing them in order
--   backlog, backlog_costs
--                        zset  the tasks that cost more than a limit's burst (see backlog.lua)
--   cancelled_leases     hash  id: the lease of a task that was cancelled while it ran
--   cancelled_uniques    hash  unique string: how many cancelled leases have it
--   receipts             hash  request: what to answer if it is sent again
--   tombstones           hash  digest: the same, for a task that is no longer stored (see tombstones.lua)
--   tombstones:TIME      list  the digests that end at that time
--   key_values:KIND      hash  name: key-value entry (see key_values.lua)
--   key_value_names:KIND zset  the same names, for listing them in order
--   key_values_due:KIND  zset  the names of the entries that have a due time, by that time
--   damaged              set   the ids of tasks that were found lost or unreadable

local call, pack, format, unpack = redis.call, cmsgpack.pack, string.format, unpack
local spack, sunpack, min, max = struct.pack, struct.unpack, math.min, math.max
-- For commands that must not fail the script, such as adding to a tally that has reached 2^63.
local try_call = redis.pcall
local NS = string.sub(KEYS[1], 1, -#'meta' - 1)
local TASKS, RECEIPTS = NS .. 'tasks', NS .. 'receipts'
-- Infinity, which stands for a missing number where nil cannot be stored.
local NONE <const> = 1e999
-- The most items in one command, since `unpack` fails near 8,000 values.
local CHUNK <const> = 2000
local args = cmsgpack.unpack(ARGV[2])

local now = ARGV[1] ~= '' and tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * $SECOND + time[2]
end

-- The keys whose names hold no user text.
local function fixed_keys()
  local keys = {}
  for name in string.gmatch([[
    meta tasks payload spec result error progress known_lanes heads waiters weights shares timers pauses
    holders fanout marked limit_states limits backlog backlog_costs cancelled_leases cancelled_uniques
    receipts damaged wake:leased wake:timer wake:blocked wake:ready wake:backlog wake:behind wake:parked
    wake:final wake:cancelled_leases wake:limits wake:reviews wake:receipts wake:key_values
    wake:subscriptions logs log_ids wake:logs links spawned wake:links seq_blocks tombstones
    wake:tombstones]], '%S+') do
    keys[#keys + 1] = NS .. name
  end
  return keys
end

-- An empty namespace counts as current, and the first write to it records that.
local revision = $REVISION
local oldest_client, stored_revision, stored_state, stored_wakes =
  unpack(call('HMGET', KEYS[1], 'version', 'revision', 'state', 'wakes'))
if oldest_client ~= '$OLDEST_CLIENT' or stored_revision ~= '$REVISION' or not stored_state then
  if (tonumber(oldest_client) or 0) > $REVISION then
    return { 'newer', oldest_client }
  elseif tonumber(oldest_client) and stored_state then
    revision = tonumber(stored_revision) or 1
  elseif call('EXISTS', unpack(fixed_keys())) > 0 then
    return { 'foreign' }
  end
end

-- An empty array with room for a small batch, since growing one from nothing is slow.
local function small_array()
  return { nil, nil, nil, nil, nil, nil, nil, nil }
end

-- Formatting a number is slow, and most strings share a few sizes.
local size_prefixes = {}

-- Joins two strings so that no other two give the same result.
local function pair(first, second)
  local size = #first
  local prefix = size_prefixes[size]
  if not prefix then
    prefix = format('%d:', size)
    size_prefixes[size] = prefix
  end
  return prefix .. first .. second
end
