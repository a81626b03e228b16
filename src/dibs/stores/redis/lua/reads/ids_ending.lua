-- Scans about 5,000 ids for those with an ending.
--
-- Keys: tasks.
-- Arguments: the ending, and a scan's cursor or "".
-- Reply: [ids, the next cursor or nil].
--#include meta

local SCANS = 10
local pattern = '*' .. string.gsub(args[1], '%p', '\\%0')
local cursor, ids, room = args[2] ~= '' and args[2] or '0', {}, $PAGE_BYTES
-- A scan also returns each task that matches, and one may be large. So it is made in parts.
for _ = 1, SCANS do
  local found
  cursor, found = unpack(call('HSCAN', TASKS, cursor, 'MATCH', pattern, 'COUNT', $BATCH_SIZE))
  for n = 1, #found, 2 do
    ids[#ids + 1], room = found[n], room - #found[n + 1]
  end
  if cursor == '0' or room <= 0 then
    break
  end
end
return spack('>BI2c0', $ARRAY16, 2, pack(ids, cursor ~= '0' and cursor or nil))
