-- What every script begins with: its arguments, the time, the schema check and a buffer for writes.
--
-- KEYS[1] is "{prefix}:meta"; the other keys share its hash tag. ARGV is the arguments as one msgpack
-- array and, in tests, the time. A script returns one msgpack string, or an array if it refuses.
-- Nothing is rolled back, so a script refuses before its first write.
--
--   meta                   hash  version, seq, fence, cancels, armed
--   tasks                  hash  id: state (see tasks.lua)
--   payload, spec, result, error, progress
--                          hash  id: the user's bytes
--   lanes, active          set   every lane; those that may have a ready task
--   is:STATUS:LANE         zset  id by seq; its size is the count
--   ready:LANE             zset  rank by -priority
--   timer:LANE             zset  id by due time
--   tallies:LANE           hash  running totals
--   wake:WHAT              zset  a place's tasks, or ghosts, limits, receipts or cells, by wake_at
--   pauses                 set   lanes, where "" matches any queue or name
--   holders                hash  unique string: id
--   entries:ID, steps:ID   list, hash
--   in:ID, gathered:ID     hash  parent: state; zset of the parents added by `watch`
--   out:STATE:ID           zset  dependents
--   fanout, marked         hash  parent: number of edges; zset of parents, oldest mark first
--   gauges, limits         hash  key: gauge; zset of the keys
--   gated:KEY              set   lanes with tasks behind the limit
--   gate:PLACE:KEY,LANE    zset  as ready:LANE
--   ghosts, haunts         hash  id: ghost; unique string: number of ghosts
--   receipts, cells:KIND   hash

local call, pack, format, unpack = redis.call, cmsgpack.pack, string.format, unpack
local spack, sunpack, min, max = struct.pack, struct.unpack, math.min, math.max
local NS = string.sub(KEYS[1], 1, -5)
local args = cmsgpack.unpack(ARGV[1])

local now = tonumber(ARGV[2])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- The keys whose names hold no user text.
local function fixed_keys()
  local keys = {}
  for name in string.gmatch(
    'meta tasks payload spec result error progress lanes active pauses holders fanout marked gauges '
      .. 'limits ghosts haunts receipts wake:leased wake:timer wake:blocked wake:ready wake:backlog '
      .. 'wake:parked wake:final wake:ghosts wake:limits wake:receipts wake:cells',
    '%S+'
  ) do
    keys[#keys + 1] = NS .. name
  end
  return keys
end

local stored = call('HMGET', KEYS[1], 'version', 'seq', 'fence', 'cancels', 'armed')
if stored[1] ~= '$VERSION' then
  if (tonumber(stored[1]) or 0) > $VERSION then
    return { 'newer', stored[1] }
  elseif call('EXISTS', unpack(fixed_keys())) > 0 then
    return { 'foreign' }
  end
end
local meta = { seq = tonumber(stored[2]) or 0, fence = tonumber(stored[3]) or 0, hint = false }
meta.cancels = tonumber(stored[4]) or 0

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return format('%.0f', number)
end

-- Two strings as one, in a way that no other two share.
local function pair(first, second)
  return #first .. ':' .. first .. second
end

local function unpair(both)
  local colon = string.find(both, ':', 1, true)
  local last = colon + string.sub(both, 1, colon - 1)
  return string.sub(both, colon + 1, last), string.sub(both, last + 1)
end

-- A run of like writes to one key goes out as one command, at the latest when that key is next used.
local CHUNK = 2000 -- `unpack` fails near 8,000
local pending = {}

local function flush(key)
  local run = pending[key]
  if run then
    pending[key] = nil
    call(unpack(run, 1, run[0]))
  end
end

local function write(command, key, first, second)
  local run = pending[key]
  if run and run[1] == command and run[0] < CHUNK then
    local size = run[0] + 1
    run[size] = first
    if second then
      size = size + 1
      run[size] = second
    end
    run[0] = size
  else
    flush(key)
    pending[key] = { [0] = second and 4 or 3, command, key, first, second }
  end
end

local function run(command, key, ...)
  flush(key)
  return call(command, key, ...)
end

-- The values of any number of a hash's fields, with false for those it lacks.
local function fetch(key, fields)
  local count = #fields
  if count <= CHUNK then
    return count > 0 and run('HMGET', key, unpack(fields)) or {}
  end
  local values = {}
  for start = 1, count, CHUNK do
    local some = run('HMGET', key, unpack(fields, start, min(count, start + CHUNK - 1)))
    for n = 1, #some do
      values[start + n - 1] = some[n]
    end
  end
  return values
end

-- Keeps a count in a hash that holds no zeros.
local function count_in(key, field, step)
  if run('HINCRBY', key, field, step) <= 0 then
    call('HDEL', key, field)
  end
end

-- What includes have to write at the end; the last one added goes first.
local closers = {}

local function commit(reply)
  for n = #closers, 1, -1 do
    closers[n]()
  end
  -- One hint wakes every worker, so no more are sent until one of them has come to look.
  local was_armed = stored[5] == '1'
  local armed = meta.upkeep or (was_armed and not meta.hint)
  if not stored[1] then
    write('HSET', KEYS[1], 'version', '$VERSION')
  end
  if armed ~= was_armed then
    write('HSET', KEYS[1], 'armed', armed and '1' or '0')
  end
  for n, field in ipairs({ 'seq', 'fence', 'cancels' }) do
    if meta[field] ~= (tonumber(stored[n + 1]) or 0) then
      write('HSET', KEYS[1], field, digits(meta[field]))
    end
  end
  for key in pairs(pending) do
    flush(key)
  end
  if meta.hint and (was_armed or armed) then
    -- An ACL may forbid the channel; workers then find the work by their poll.
    redis.pcall('PUBLISH', NS .. 'hints', '')
  end
  return reply
end
