-- Reads that stop once they have filled a page, so that no script holds up the server for long.
--#include steps
--#include wire

local reads = {}

-- A list of the pieces of the first items. `piece_of` may return false to skip an item. It may also return
-- how many bytes it read, if that is more than its piece.
function reads.page(items, piece_of)
  local pieces, room = {}, $PAGE_BYTES
  for _, item in ipairs(items) do
    local piece, size = piece_of(item)
    if piece then
      pieces[#pieces + 1], room = piece, room - (size or #piece)
    end
    if room <= 0 then
      break
    end
  end
  return list(pieces)
end

-- Returns the task without its optional fields, or false, and the bytes read. That task must not be saved.
function reads.peek(id)
  local packed = run('HGET', TASKS, id)
  local intact, task = pcall(packing.decode, id, packed, true)
  return intact and task, packed and #packed or 0
end

-- A page of steps as a piece, and the start of the next page. A start is a `Step.cursor`, or "".
function reads.steps(id, start, limit)
  local position, name = string.match(start, '^(%d+):(.*)$$')
  local from = position and '(' .. spack(STEP_MEMBER, tonumber(position), name) or '-'
  local members = call('ZRANGEBYLEX', NS .. 'step_order:' .. id, from, '(' .. SIGNALS_AT, 'LIMIT', 0, limit + 1)
  local pieces, room = {}, $PAGE_BYTES
  for n, member in ipairs(members) do
    if n > limit or room <= 0 then
      return list(pieces), position and digits(position) .. ':' .. name
    end
    position, name = sunpack('>I8', member), string.sub(member, 9)
    -- They are read one at a time, because each may be large.
    local step = steps.find(id, name)
    if step then
      pieces[#pieces + 1] = step_piece(step)
      room = room - #pieces[#pieces]
    end
  end
  return list(pieces), nil
end

-- A page of history as a piece, and the start of the next page. A full history loses its oldest entry
-- with each new one, which moves the rest, so a start holds both the index and the SHA-1 of its entry.
function reads.history(id, start)
  local key, pieces, room = NS .. 'entries:' .. id, {}, $PAGE_BYTES
  local function entry_at(index)
    return call('LRANGE', key, index, index)[1]
  end
  local index, digest = string.match(start, '^(%d+):(%x+)$$')
  index = tonumber(index) or 0
  local packed = entry_at(index)
  while index > 0 and packed and redis.sha1hex(packed) ~= digest do
    index = index - 1
    packed = entry_at(index)
  end
  while packed and room > 0 do
    pieces[#pieces + 1], room = entry_piece(cmsgpack.unpack(packed)), room - #packed
    index = index + 1
    packed = entry_at(index)
  end
  return list(pieces), packed and index .. ':' .. redis.sha1hex(packed)
end
