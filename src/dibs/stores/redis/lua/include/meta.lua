-- The namespace's counters and flags. Every script that includes this needs a fully migrated store.
--#include prelude

if revision < $REVISION then
  return { 'older' }
end

-- These fields are stored, in this order. Most of them let the usual call skip work.
--   seq, fence           The latest that were given out.
--   cancels              How many running tasks have been cancelled.
--   notification_wanted  1 if a worker has looked for work since the last notification.
--   no_pauses_or_marks   1 only if nothing is paused and no parent's edges are out of date.
--   has_edges            0 only if no task depends on another.
--   maintenance_at       Maintenance has nothing to do before this time.
--   next_wake_at         The earliest wake time, leases aside. It is valid until maintenance_at.
--   tombstones_until     After this time, no deleted task has a tombstone.
--   review_at            The earliest time at which a claim is to review a limit.
--   position             The latest that was given out in any line.
--   lane_changes         How often a pause has been added or removed, or an edit has made a lane.
--   block_earliest, block_latest, block_tasks
--                        The zone map's block of the latest seq (see seqs.lua).
--   step_position        The highest position of any step.
-- A script sets `notify` if it makes work for workers, and `request_notification` if a worker sent it.
-- It sets `notify_readers` if it makes a task final or appends to a log.
local META = '<dddBBBdddddddddd'
local meta = {
  seq = 0, fence = 0, cancels = 0, notification_wanted = 0, no_pauses_or_marks = 1, has_edges = 0,
  maintenance_at = -NONE, next_wake_at = NONE, tombstones_until = -NONE,
  review_at = NONE, position = 0, lane_changes = 0, block_earliest = 0, block_latest = 0, block_tasks = 0,
  step_position = 0,
  notify = false, request_notification = false, notify_readers = false,
}
if stored_state then
  meta.seq, meta.fence, meta.cancels, meta.notification_wanted, meta.no_pauses_or_marks, meta.has_edges,
    meta.maintenance_at, meta.next_wake_at, meta.tombstones_until, meta.review_at, meta.position,
    meta.lane_changes, meta.block_earliest, meta.block_latest, meta.block_tasks, meta.step_position =
    sunpack(META, stored_state)
end

local function save_meta()
  -- One notification wakes every worker, so no more are sent until one of them has looked for work.
  local wanted = meta.request_notification or (meta.notification_wanted == 1 and not meta.notify)
  local state = spack(
    META, meta.seq, meta.fence, meta.cancels, wanted and 1 or 0, meta.no_pauses_or_marks, meta.has_edges,
    meta.maintenance_at, meta.next_wake_at, meta.tombstones_until, meta.review_at, meta.position,
    meta.lane_changes, meta.block_earliest, meta.block_latest, meta.block_tasks, meta.step_position
  )
  if not stored_state then
    call('HSET', KEYS[1], 'version', '$OLDEST_CLIENT', 'revision', '$REVISION', 'state', state)
  elseif state ~= stored_state then
    call('HSET', KEYS[1], 'state', state)
  end
  if meta.notify and (wanted or meta.notification_wanted == 1) then
    -- An ACL may forbid the channel. Workers then find the work when they poll.
    try_call('PUBLISH', NS .. '$CHANNEL', '')
  end
  if meta.notify_readers then
    try_call('PUBLISH', NS .. '$READERS_CHANNEL', '')
  end
end

-- The receipt that keeps a resent enqueue from storing its task again. It is empty for a task that has been
-- deleted. For a debounced one that gave its payload to another, it holds that task's id.
local function tombstone_key(id, origin)
  return spack('>c0dc0', 'stored:', origin, id)
end
