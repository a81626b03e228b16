-- What every script begins with: its arguments, the time, the schema check and the namespace's counters.
--
-- KEYS[1] is "{prefix}:meta"; the other keys share its hash tag, and are listed in base.lua. ARGV is the
-- arguments as one msgpack array and, in tests, the time. A script returns one msgpack string, or an array
-- if it refuses. Nothing is rolled back, so a script refuses before its first write.

local call, pack, format, unpack = redis.call, cmsgpack.pack, string.format, unpack
local spack, sunpack, min, max = struct.pack, struct.unpack, math.min, math.max
local NS = string.sub(KEYS[1], 1, -5)
local TASKS, RECEIPTS = NS .. 'tasks', NS .. 'receipts'
local NONE = math.huge
local CHUNK = 2000 -- `unpack` fails near 8,000
-- A task: status, place, lane, worker, token, the rare fields as a msgpack map, and the numbers.
local LAYOUT = '<ssI4c0I4c0I4c0I4c0i4i4i4ddddddddddd'
-- A member of a lane, whose bytes sort by due time, then seq. The first byte puts times before 1970 first.
local RANK = '>Bi8i8c0'
-- A member of a wake index: seq and id.
local WAKER = '>i8c0'
local args = cmsgpack.unpack(ARGV[1])

local now = ARGV[2] and tonumber(ARGV[2])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- The keys whose names hold no user text.
local function fixed_keys()
  local keys = {}
  for name in string.gmatch(
    'meta tasks payload spec result error progress lanes active pauses holders fanout marked gauges '
      .. 'limits ghosts haunts receipts damaged wake:leased wake:timer wake:blocked wake:ready wake:backlog '
      .. 'wake:parked wake:final wake:ghosts wake:limits wake:receipts wake:cells',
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

-- Until `calm`, upkeep has nothing to do, no edge is marked and nothing is paused. While that holds,
-- `next` is the earliest wake time but for those of leases.
local meta = { seq = 0, fence = 0, cancels = 0, armed = 0, calm = -NONE, next = NONE, hint = false }
if stored[1] then
  meta.seq, meta.fence, meta.cancels, meta.armed, meta.calm, meta.next = sunpack('<dddBdd', stored[2])
end

local function save_meta()
  -- One hint wakes every worker, so no more are sent until one of them has come to look.
  local armed = meta.upkeep or (meta.armed == 1 and not meta.hint)
  local state = spack('<dddBdd', meta.seq, meta.fence, meta.cancels, armed and 1 or 0, meta.calm, meta.next)
  if not stored[1] then
    call('HSET', KEYS[1], 'version', '$VERSION', 'state', state)
  elseif state ~= stored[2] then
    call('HSET', KEYS[1], 'state', state)
  end
  if meta.hint and (armed or meta.armed == 1) then
    -- An ACL may forbid the channel; workers then find the work by their poll.
    redis.pcall('PUBLISH', NS .. 'hints', '')
  end
end

-- Two strings as one, in a way that no other two share.
local function pair(first, second)
  return format('%d:', #first) .. first .. second
end

local function stored_key(id, origin)
  return spack('>c0dc0', 'stored:', origin, id)
end
