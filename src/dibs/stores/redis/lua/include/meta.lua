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
--   tombstones_until     After this time, no deleted task has a tombstone.
--   review_at            The earliest time at which a claim is to review a limit.
--   position             The latest that was given out in any line.
--   lane_changes         How often a pause has been added or removed, or an edit has made a lane.
--   block_earliest, block_latest, block_tasks
--                        The zone map's block of the latest seq (see seqs.lua).
--   step_position        The highest position of any step.
-- A script sets `notify` if it makes work for workers, and `notify_readers` if it makes a task final or appends
-- to a log.
local META <const> = '<dddBBBdddddddd'
local meta = {
  seq = 0, fence = 0, cancels = 0, notification_wanted = 0, no_pauses_or_marks = 1, has_edges = 0,
  tombstones_until = -NONE, review_at = NONE, position = 0, lane_changes = 0, block_earliest = 0, block_latest = 0,
  block_tasks = 0, step_position = 0, notify = false, notify_readers = false,
}
if stored_state then
  meta.seq, meta.fence, meta.cancels, meta.notification_wanted, meta.no_pauses_or_marks, meta.has_edges,
    meta.tombstones_until, meta.review_at, meta.position, meta.lane_changes, meta.block_earliest, meta.block_latest,
    meta.block_tasks, meta.step_position = sunpack(META, stored_state)
end

-- `has_looked` says that a worker sent this script to look for work.
local function save_meta(has_looked)
  -- One notification wakes every worker, so no more are sent until one of them has looked for work.
  local wanted = has_looked or (meta.notification_wanted == 1 and not meta.notify)
  local state = spack(
    META, meta.seq, meta.fence, meta.cancels, wanted and 1 or 0, meta.no_pauses_or_marks, meta.has_edges,
    meta.tombstones_until, meta.review_at, meta.position, meta.lane_changes, meta.block_earliest, meta.block_latest,
    meta.block_tasks, meta.step_position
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

-- The field of `tombstones` for a task's enqueue, or with `token`, for one of its outcomes (see tombstones.lua).
-- It is 88 bits of a digest, which is the most that fits in 24 bytes of the server's memory.
local function tombstone_of(id, origin, token)
  return string.sub(redis.sha1hex(spack('<dI4c0c0', origin or -1, #id, id, token or '')), 1, 22)
end
