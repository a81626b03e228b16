-- Counting the tasks that a claim would find. It reads Redis directly, so the buffer must be written first.
--#include groups
--#include pauses

-- How many ready tasks of this name there are, up to `most`, and the earliest due time among them.
local function peek_name(name, most, queues)
  local name_prefix = 'l' .. pair(name, '')
  local from, count, earliest = '[' .. name_prefix, 0, NONE
  while count < most do
    local entry = call('ZRANGEBYLEX', HEADS, from, '(' .. name_prefix .. PREFIX_END, 'LIMIT', '0', '1')[1]
    if not entry then
      break
    end
    local queue = unpair(string.sub(entry, #name_prefix + 1))
    local prefix = lane_prefix(false, queue, name)
    if (queues and not queues[queue]) or is_paused(lanes[pair(queue, name)]) then
      from = '(' .. prefix .. PREFIX_END
    else
      local id = string.sub(entry, select(2, groups.parse(nil, entry, #prefix + TURN_SIZE + 1)))
      for _, member in ipairs(call('ZRANGE', NS .. 'group:' .. id, '0', most - count - 1)) do
        count, earliest = count + 1, min(earliest, (sunpack('>xxxxxi8', member)))
      end
      from = '(' .. entry
    end
  end
  return count, earliest
end

-- Answers a Peek, with nil in place of an empty map.
local function peek(names, queues)
  local peeked = {}
  for name, most in pairs(names) do
    local count, earliest = peek_name(name, most, queues)
    peeked[name] = count > 0 and { count, earliest } or nil
  end
  return next(peeked) and peeked
end
