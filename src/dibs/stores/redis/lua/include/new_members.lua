-- What the two fast inserts share: making new tasks ready in a group that has no fair key and no limits.
--#include seqs
--#include heads

-- Takes the seqs of `count` new tasks, and adds them to their lane's group. The last arguments are the scores and
-- READY_MEMBERs, and `best` is the first of those in the order of claims.
local function add_new_members(queue, name, lane, count, best, ...)
  local group = pair(lane, '')
  local key = NS .. 'group:' .. group
  local head = call('ZRANGE', key, '0', '0')[1]
  call('ZADD', key, ...)
  local rank, head_rank, head_run_at, _ = sunpack('>I4', best), NONE, nil, nil
  if head then
    head_rank, _, head_run_at = sunpack('>I4Bi8', head)
  end
  if rank < head_rank or (rank == head_rank and now < head_run_at) then
    local prefix, entry = lane_prefix(false, queue, name), head_entry(best, 0, group)
    call('ZADD', HEADS, '0', OPEN .. entry, '0', prefix .. entry)
    if head then
      entry = head_entry(head, 0, group)
      call('ZREM', HEADS, OPEN .. entry, prefix .. entry)
    else
      call('ZADD', NS .. 'known_lanes', 'NX', format('%d', meta.seq + 1), lane)
    end
  end
  take_seqs(count, now)
  meta.notify = true
end
