--#include tasks
-- Replies are put together from pieces of msgpack, because cmsgpack cannot write bytes as bytes.

local NIL = '\192'

local function bin(bytes)
  return bytes and spack('>BI4', 0xc6, #bytes) .. bytes or NIL
end

local function list(pieces)
  return spack('>BI4', 0xdd, #pieces) .. table.concat(pieces)
end

local function list_of(items, piece_of)
  local pieces = {}
  for n, item in ipairs(items) do
    pieces[n] = piece_of(item)
  end
  return list(pieces)
end

-- A map of ordinary values, and of pieces.
local function object(values, pieces)
  local packed = pack(values)
  local size, start = string.byte(packed) % 16, 2
  if string.byte(packed) == 0xde then
    size, start = sunpack('>I2', packed, 2)
  end
  local parts = { '', string.sub(packed, start) }
  for name, piece in pairs(pieces) do
    size = size + 1
    parts[#parts + 1] = pack(name)
    parts[#parts + 1] = piece
  end
  parts[1] = spack('>BI2', 0xde, size)
  return table.concat(parts)
end

-- With `slim`, the payload is left unread, and so is the result unless `with_result` is set.
local function record_piece(task, slim, with_result)
  if not task then
    return NIL
  end
  local values, pieces = { queue = task.lane.queue, name = task.lane.name }, {}
  for field, value in pairs(task) do
    if field ~= 'lane' and field ~= 'result' and field ~= 'optional' and not string.find(field, '^was_') then
      values[field] = value
    end
  end
  for _, field in ipairs(BYTE_FIELDS) do
    local unread = slim and (field == 'payload' or (field == 'result' and not with_result))
    local bytes = not unread and (task[field] or run('HGET', NS .. field, task.id))
    pieces[field] = bytes and bin(bytes) or nil
  end
  return object(values, pieces)
end

local function records_piece(ids, slim)
  preload(ids)
  return list_of(ids, function(id)
    return record_piece(find(id), slim)
  end)
end

local function entry_piece(entry)
  return '\151' .. pack(entry.at, entry.kind) .. bin(entry.data)
    .. pack(entry.attempt or 0, entry.worker, entry.started_at, entry.token)
end

local function step_piece(step)
  local fields = pack(step.name) .. bin(step.value) .. pack(step.at)
  -- An empty table would come out as an array.
  return next(step.aliases) and '\148' .. fields .. pack(step.aliases) or '\147' .. fields
end
