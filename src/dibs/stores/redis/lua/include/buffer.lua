-- Commands that go through a buffer, so that a batch of tasks needs few calls to Redis.
--#include meta
--#include unpair

-- A whole number as text. Lua's own conversion keeps only 14 digits.
local function digits(number)
  return format('%.0f', number)
end

-- A table that makes each value when it is first asked for.
local function memo(make)
  return setmetatable({}, {
    __index = function(made, key)
      local value = make(key)
      made[key] = value
      return value
    end,
  })
end

-- Numbers as text. The tasks of a batch share a few times and ranks, and formatting is slow.
local scores = memo(digits)

local WAKE = memo(function(what)
  return NS .. 'wake:' .. what
end)

-- Consecutive writes of one kind to one key are sent as one command, at the latest when that key is next used.
-- Each value holds the words of that command, and their number at index 0.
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

-- Sends a command at once, after any writes that are waiting for its key.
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

-- Adds to a count in a hash, and deletes the field at zero.
local function count_in(key, field, step)
  if run('HINCRBY', key, field, step) <= 0 then
    call('HDEL', key, field)
  end
end

-- Functions that write what an include has kept in memory. The last one added runs first.
local deferred_writes = {}

local function write_out()
  for n = #deferred_writes, 1, -1 do
    deferred_writes[n]()
  end
  for key in pairs(pending) do
    flush(key)
  end
end

-- Writes everything that is waiting, and returns the reply.
local function commit(reply)
  write_out()
  -- The script may have made work for maintenance, so the next exchange must look.
  meta.maintenance_at = -NONE
  save_meta()
  return reply
end
