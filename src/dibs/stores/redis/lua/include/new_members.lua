-- What the two fast inserts share. Each adds its tasks to their groups without making a table for either.
--#include seqs
--#include heads

-- Whether a task that is enqueued now, with this rank, goes before the one that has this READY_MEMBER.
local function goes_before(rank, member)
  local other_rank, _, run_at = sunpack('>I4Bi8', member)
  return rank < other_rank or (rank == other_rank and now < run_at)
end

-- The members of `heads` for an open group that has this head and is no waiter. `prefix` is that of its lane.
local function open_entries(prefix, group_id, hash, member)
  local entry = head_entry(member, hash, group_id)
  return OPEN .. entry, prefix .. entry
end
