-- Reads one page of the unexpired key-value entries that match a query.
--
-- Keys: key_values:KIND, key_value_names:KIND, key_values_due:KIND, wake:key_values.
-- Arguments: a KeyValueQuery, and the name that the last call stopped at, or nil.
-- Reply: [KeyValuePage, name or nil]. There is a name if the call stopped having met only expired entries, which
--   maintenance has yet to delete. The caller must then go on from it.
--#include key_values
--#include wire

local query, stopped_at = args[1], args[2]
local kind, limit = query.kind, min(query.limit, $PAGE_ROWS)
local DUE = NS .. 'key_values_due:' .. kind
-- Some of the names may be those of expired entries.
local most = limit + $BATCH_SIZE

local function candidates()
  if query.names then
    return query.names
  elseif query.due then
    local passed = 1 + (stopped_at and call('ZRANK', DUE, stopped_at) or -1)
    local due = call('ZCOUNT', DUE, '-inf', digits(now))
    return due > passed and call('ZRANGE', DUE, passed, min(due, passed + most) - 1) or {}
  end
  local from = '(' .. (stopped_at or query.after)
  return call('ZRANGEBYLEX', NS .. 'key_value_names:' .. kind, from, '+', 'LIMIT', 0, most)
end

-- This reads no value, since one may be large.
local function has_expired(name)
  return (tonumber(call('ZSCORE', WAKE.key_values, pair(kind, name))) or NONE) <= now
end

local names, pieces, room = candidates(), {}, $PAGE_BYTES
local more = not query.names and #names == most
for _, name in ipairs(names) do
  local is_live = not has_expired(name)
  if is_live and (#pieces >= limit or room <= 0) then
    more = true
    break
  end
  local entry = is_live and key_values.find(kind, name)
  if entry then
    local values = { name = name, version = entry.version, at = entry.at, due_at = entry.due_at }
    pieces[#pieces + 1] = object(values, { value = bin(entry.value) })
    room = room - #pieces[#pieces]
  end
end
local coming = query.due and call('ZRANGEBYSCORE', DUE, '(' .. digits(now), '+inf', 'WITHSCORES', 'LIMIT', 0, 1) or {}
local page = object({ now = now, more = more, next_due = tonumber(coming[2]) }, { entries = list(pieces) })
return list({ page, pack(more and limit > 0 and not pieces[1] and names[#names] or nil) })
