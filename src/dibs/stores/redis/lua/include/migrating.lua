-- Runs one batch of a migration's step, and stores the position that it reached.
--
-- A step's script takes these arguments: the revision that the migration leads to, the oldest client that it
-- allows, the step's number and the number of steps. Its reply is that of `report`.
-- Redis does not roll back a script that fails, so every batch must be safe to run twice.
--#include prelude

local packed_position = call('HGET', KEYS[1], 'position')
local position = packed_position and cmsgpack.unpack(packed_position) or { step = 1, done = 0 }

-- Where the migration stands, as a Position of migrations.py.
-- The announcements are in hex, because cmsgpack cannot write bytes that are not text.
local function report(announcements)
  return pack({
    revision = revision, step = position.step, done = position.done, total = position.total,
    announcements = announcements or {},
  })
end

-- Workers of this dibs cannot announce themselves until the store is migrated, so these are all older.
local function live_workers()
  local announcements, key = {}, revision == 1 and 'cells:worker' or 'key_values:worker'
  for _, packed in ipairs(call('HVALS', NS .. key)) do
    local entry = cmsgpack.unpack(packed)
    if entry.wake_at > now then
      announcements[#announcements + 1] = string.gsub(entry.value, '.', function(byte)
        return format('%02x', string.byte(byte))
      end)
    end
  end
  return announcements
end

-- Calls `visit(field, value)` for the next batch of a hash, which may repeat a field. True at its end.
local function scan_batch(key, visit)
  local cursor, rows, bytes = position.cursor or '0', 0, 0
  repeat
    local found
    -- The count is small because a value may be large.
    cursor, found = unpack(call('HSCAN', key, cursor, 'COUNT', 20))
    for n = 1, #found, 2 do
      visit(found[n], found[n + 1])
      rows, bytes = rows + 1, bytes + #found[n + 1]
    end
    -- A nearly empty table can give empty pages, and those take time too.
    bytes = bytes + $ROW_BYTES
  until cursor == '0' or rows >= $BATCH_SIZE or bytes >= $PAGE_BYTES
  position.cursor, position.done = cursor ~= '0' and cursor or nil, position.done + rows
  return cursor == '0'
end

-- `run_batch()` does a bounded amount of work, and returns true once the step has none left.
-- It may keep `cursor`, `done` and `total` in `position`.
local function take_step(run_batch)
  local target, new_oldest_client, step, step_count = unpack(args)
  if revision ~= target - 1 or position.step ~= step then
    return report() -- Another process has finished this step.
  end
  if tonumber(oldest_client) < new_oldest_client then
    local announcements = live_workers()
    if announcements[1] then
      return report(announcements)
    end
    -- Every script of every dibs checks this field first, so older clients are refused from here on.
    call('HSET', KEYS[1], 'version', new_oldest_client, 'revision', revision)
  end
  if run_batch() then
    position = { step = step + 1, done = 0 }
  end
  if position.step > step_count then
    revision, position.step = target, 1
    call('HSET', KEYS[1], 'revision', revision)
    call('HDEL', KEYS[1], 'position')
  else
    call('HSET', KEYS[1], 'position', pack(position))
  end
  return report()
end
