-- Commands that go through a buffer, so that a batch of tasks needs few calls to Redis.
--#include on_demand
--#include wakes
--#include unpair
--#scope

-- A whole number as text. Lua's own conversion keeps only 14 digits.
local function digits(number)
  -- The first format is quicker, but holds only 64 bits.
  return format(number < 2 ^ 63 and number > -2 ^ 63 and '%d' or '%.0f', number)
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
-- Each value holds the words of that command.
local pending = {}

local function flush(key)
  local run = pending[key]
  if run then
    pending[key] = nil
    call(unpack(run))
  end
end

local function write(command, key, first, second)
  local run = pending[key]
  local size = run and run[1] == command and #run
  if size and size < CHUNK then
    run[size + 1] = first
    if second then
      run[size + 2] = second
    end
  else
    if run then
      call(unpack(run))
    end
    pending[key] = { command, key, first, second }
  end
end

-- Sends a command at once, after any writes that are waiting for its key.
local function run(command, key, ...)
  if pending[key] then
    flush(key)
  end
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

-- Adds a member to a wake index, or moves it there.
local function add_wake(index, time, member)
  wake_by(index, time)
  write('ZADD', WAKE[index], scores[time], member)
end

-- The functions that write what modules have kept in memory. One may make work for those after it.
local DEFERRED = { 'releases', 'deletions', 'marks', 'lines', 'tasks', 'groups', 'limits', 'tallies' }
local deferred = {}

local function write_out()
  for n = 1, #DEFERRED do
    local write_module = deferred[DEFERRED[n]]
    if write_module then
      write_module()
    end
  end
  for key, words in pairs(pending) do
    pending[key] = nil
    call(unpack(words))
  end
end

-- Writes everything that is waiting, and returns the reply.
local function commit(reply)
  write_out()
  save_meta()
  return reply
end
