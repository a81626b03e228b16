-- Building replies from pieces, which are packed msgpack values, because cmsgpack cannot write bytes as bytes.
--#include tasks

local NIL = pack(nil)

local function bin(bytes)
  return bytes and spack('>BI4', $BIN32, #bytes) .. bytes or NIL
end

local function list(pieces)
  return spack('>BI4', $ARRAY32, #pieces) .. table.concat(pieces)
end

local function list_of(items, piece_of)
  local pieces = {}
  for n, item in ipairs(items) do
    pieces[n] = piece_of(item)
  end
  return list(pieces)
end

-- One map with the fields of both tables: `values` to be packed, and `pieces` that already are.
local function object(values, pieces)
  local packed = pack(values)
  -- A map of up to 15 fields has its size in the low bits of its first byte.
  local size, start = string.byte(packed) % 16, 2
  if string.byte(packed) == $MAP16 then
    size, start = sunpack('>I2', packed, 2)
  end
  local parts = { '', string.sub(packed, start) }
  for name, piece in pairs(pieces) do
    size = size + 1
    parts[#parts + 1] = pack(name)
    parts[#parts + 1] = piece
  end
  parts[1] = spack('>BI2', $MAP16, size)
  return table.concat(parts)
end

-- The fields of a task's table that are not sent as they are. A client ignores any others that it does not know.
local NOT_SENT = {
  lane = true, result = true, optional = true, dirty = true, plain = true, has_spec = true, payload_size = true,
  was_status = true, was_place = true, was_run_at = true, was_wake_at = true, was_gate = true,
}

-- A packed Record. With `slim`, the payload is left unread, and so is the result unless `with_result` is set.
local function record_piece(task, slim, with_result)
  if not task then
    return NIL
  end
  local values, pieces = { queue = task.lane.queue, name = task.lane.name }, {}
  for field, value in pairs(task) do
    if not NOT_SENT[field] then
      values[field] = value
    end
  end
  if task.wait then
    local signals, channels, gathered = unpack(task.wait)
    -- An empty table would be packed as an array.
    values.wait, pieces.wait = nil, list({ pack(signals), object(channels, {}), pack(gathered) })
  end
  for _, field in ipairs(BYTE_FIELDS) do
    local unread = (slim and (field == 'payload' or (field == 'result' and not with_result)))
      or (field == 'spec' and task.has_spec == 0)
    local bytes = not unread and (task[field] or run('HGET', NS .. field, task.id))
    pieces[field] = bytes and bin(bytes) or nil
  end
  return object(values, pieces)
end

local function records_piece(ids)
  preload(ids)
  return list_of(ids, function(id)
    return record_piece(find(id))
  end)
end

local function entry_piece(entry)
  local attempt = pack(entry.attempt or 0, entry.worker, entry.started_at, entry.token)
  return spack('>BI4c0c0c0', $ARRAY32, 7, pack(entry.at, entry.kind), bin(entry.data), attempt)
end

local function step_piece(step)
  local aliases, position = object(step.aliases or {}, {}), pack(step.position or step.at)
  return list({ pack(step.name), bin(step.value), pack(step.at), aliases, bin(step.info or ''), position })
end
