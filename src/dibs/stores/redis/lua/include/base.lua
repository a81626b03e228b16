--#include head
--#include unpair
-- The keys, and a buffer for writes to them.
--
--   meta                   hash  version, state (see head.lua)
--   tasks                  hash  id: state (see head.lua)
--   payload, spec, result, error, progress
--                          hash  id: the user's bytes; but a short result may be in the state
--   lanes, active          set   every lane; those that may have a ready task
--   is:STATUS:LANE         zset  id by seq; its size is the count. Queued and running share is:live:LANE
--   ready:LANE             zset  rank by -priority
--   timer:LANE             zset  id by due time
--   tallies:LANE           hash  totals, and the number now running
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
--   damaged                set   tasks that were found lost or unreadable
--   receipts, cells:KIND   hash

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return format('%.0f', number)
end

-- A run of like writes to one key goes out as one command, at the latest when that key is next used.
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

local function write_out()
  for n = #closers, 1, -1 do
    closers[n]()
  end
  for key in pairs(pending) do
    flush(key)
  end
end

local function commit(reply)
  write_out()
  -- There may be new work for upkeep; the next exchange finds out.
  meta.calm = -NONE
  save_meta()
  return reply
end
