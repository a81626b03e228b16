-- What every script begins with: the time, the schema check and the namespace's counters.
--
-- KEYS[1] is "{prefix}:meta"; the other keys share its hash tag, and are listed in base.lua. ARGV is the
-- time, which is empty but in tests, and the arguments as one msgpack array. A script that refuses returns
-- an array of words. Nothing is rolled back, so it refuses before its first write.

local call, pack, format, unpack = redis.call, cmsgpack.pack, string.format, unpack
local spack, sunpack, min, max = struct.pack, struct.unpack, math.min, math.max
-- For what must not fail the script, such as a tally that has reached 2^63.
local try_call = redis.pcall
local NS = string.sub(KEYS[1], 1, -5)
local TASKS, RECEIPTS = NS .. 'tasks', NS .. 'receipts'
local NONE = math.huge
local CHUNK = 2000 -- `unpack` fails near 8,000
-- A task is stored as [ENDING] [STANDING] BASE, so that the usual claim and the usual completion each just
-- put a part in front. The first byte of a part is its form.
local FRESH, FIRST_RUN, OTHER, COMPLETED = 1, 2, 3, 4
-- FRESH, seq, run_at, max_attempts, keep, whether it has a spec, lane; then the rare fields as a msgpack map,
-- created_at, origin and priority. By itself, it is a plain task that is ready and was never claimed.
local BASE_START = '<BddddBI4c0'
local BASE = '<BddddBI4c0I4c0ddi4'
-- FIRST_RUN (of a plain task) or OTHER, fence and token.
local PROOF = '<BdI4c0'
-- Status, place, worker, attempts, claims, wake_at, started_at, finished_at, lease, and the max_attempts
-- that a claim stamped.
local TERMS = '<ssI4c0i4i4ddddd'
local STANDING = PROOF .. TERMS
-- COMPLETED, when, and the result if it is short. A hash field of its own would cost more than it holds.
local ENDING = '<BdBc0'
-- A member of a lane, whose bytes sort by due time, then seq. The first byte puts times before 1970 first.
local RANK = '>Bi8i8c0'
-- A member of a wake index: seq and id, as they end a rank.
local WAKER = '>i8c0'
-- A lone draft comes as words of its own instead; see enqueue.lua.
local args = not ARGV[3] and cmsgpack.unpack(ARGV[2])

local now = ARGV[1] ~= '' and tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- The keys whose names hold no user text.
local function fixed_keys()
  local keys = {}
  for name in string.gmatch(
    'meta tasks payload spec result error progress lanes active pauses holders fanout marked limit_states '
      .. 'limits cancelled_leases cancelled_uniques receipts damaged wake:leased wake:timer wake:blocked wake:ready wake:backlog '
      .. 'wake:parked wake:final wake:cancelled_leases wake:limits wake:receipts wake:key_values',
    '%S+'
  ) do
    keys[#keys + 1] = NS .. name
  end
  return keys
end

local stored = call('HMGET', KEYS[1], 'version', 'state')
if stored[1] ~= '$VERSION' or not stored[2] then
  if (tonumber(stored[1]) or 0) > $VERSION then
    return { 'newer', stored[1] }
  elseif call('EXISTS', unpack(fixed_keys())) > 0 then
    return { 'foreign' }
  end
end

-- What lets the usual call skip work:
--   clear   1 only if no edge is marked and nothing is paused
--   linked  0 only if there is no edge
--   calm    until then upkeep has nothing to do, and `next` is the earliest wake time but for those of leases
--   buried  from then on, no deleted task has a tombstone
local META = '<dddBBBddd'
local meta = {
  seq = 0, fence = 0, cancels = 0, armed = 0, clear = 1, linked = 0, calm = -NONE, next = NONE, buried = -NONE,
  notify = false, maintenance = false,
}
if stored[1] then
  meta.seq, meta.fence, meta.cancels, meta.armed, meta.clear, meta.linked, meta.calm, meta.next, meta.buried =
    sunpack(META, stored[2])
end

local function save_meta()
  -- One hint wakes every worker, so no more are sent until one of them has come to look.
  local armed = meta.maintenance or (meta.armed == 1 and not meta.notify)
  local state = spack(
    META, meta.seq, meta.fence, meta.cancels, armed and 1 or 0, meta.clear, meta.linked, meta.calm, meta.next,
    meta.buried
  )
  if not stored[1] then
    call('HSET', KEYS[1], 'version', '$VERSION', 'state', state)
  elseif state ~= stored[2] then
    call('HSET', KEYS[1], 'state', state)
  end
  if meta.notify and (armed or meta.armed == 1) then
    -- An ACL may forbid the channel; workers then find the work by their poll.
    try_call('PUBLISH', NS .. 'hints', '')
  end
end

-- Two strings as one, in a way that no other two share.
local function pair(first, second)
  return format('%d:', #first) .. first .. second
end

local function stored_key(id, origin)
  return spack('>c0dc0', 'stored:', origin, id)
end
