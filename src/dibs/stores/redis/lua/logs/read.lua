-- Reads part of each of several logs, until the reply fills a page.
--
-- Keys: logs, log:LOG, tasks.
-- Arguments: LogQuerys.
-- Reply: [time, a LogPage for each query that it reached].
--#include logs
--#include reads

-- Entries are read a few at a time, because each may be large.
local MOST_AT_ONCE = 64
local room = $PAGE_BYTES

local function items_after(log, position, last)
  local pieces, size = {}, 1
  while position < last and room > 0 do
    local index, largest = position - log.dropped, 1
    for _, entry in ipairs(call('LRANGE', log.key, index, index + min(size, last - position) - 1)) do
      if room > 0 then
        local at, expires_at, data = logs.parse(entry)
        position, room, largest = position + 1, room - $ROW_OVERHEAD - #data, max(largest, #entry)
        pieces[#pieces + 1] = spack('>BI4c0c0', $ARRAY32, 4, pack(position, at, expires_at), bin(data))
      end
    end
    size = max(1, min(4 * size, MOST_AT_ONCE, math.floor(room / largest)))
  end
  return pieces
end

local pages = {}
for n, query in ipairs(args[1]) do
  local log_id, after, limit = unpack(query)
  local log, task = logs.find(pair(log_id[1], log_id[2])), log_id[1] ~= '' and reads.peek(log_id[1])
  local items, dropped, last = {}, 0, 0
  if log then
    last = logs.last(log)
    dropped = log.dropped + logs.count_expired(log, last - log.dropped)
    after = max(after, dropped)
    items = items_after(log, after, min(last, after + limit))
  end
  pages[n] = list({ pack(log_id), list(items), pack(dropped), pack(last), pack(task and task.status or nil) })
  if room <= 0 then
    break
  end
end
return list({ pack(now), list(pages) })
