-- Lists one page of the groups: the closed ones and then the open ones, each by lane.
--
-- Keys: heads, waiters, group:GROUP.
-- Arguments: the member of `heads` to start after, or "".
-- Reply: [time, Groups, the member to start the next page after or nil].
--#include wire

-- A member holds all of its group's keys, so pages are short.
local GROUPS = 250
local entries = call('ZRANGEBYLEX', HEADS, '(' .. args[1], '(' .. OPEN, 'LIMIT', 0, GROUPS + 1)
local last = table.remove(entries, GROUPS + 1) and entries[GROUPS]
for n, entry in ipairs(entries) do
  entries[n] = groups.without_lane_prefix(entry)
end
local pieces = list_of(groups.indexed_as(entries, ''), function(group)
  return list({
    pack(group.lane.queue), pack(group.lane.name), pack(group.fair ~= '' and group.fair or nil),
    pack(min(call('ZCARD', group.key), $GROUP_COUNT)), pack(group.head.run_at), pack(group.waits_at or nil),
  })
end)
return list({ pack(now), pieces, bin(last) })
