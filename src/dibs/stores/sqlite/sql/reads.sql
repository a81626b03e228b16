-- name: lanes
SELECT
    queue, name, waiting, queued, running, retry_scheduled, completed, dead_letter, cancelled, upstream_failed,
    timers, total_started, total_wait_time, total_completed, total_run_time, total_retried, total_dead_letter,
    total_recovered, total_stale, total_run_le_0, total_run_le_1, total_run_le_2, total_run_le_3,
    total_run_le_4, total_run_le_5, total_run_le_6
FROM $lanes

-- name: pauses
SELECT queue, name FROM $pauses

-- name: overdue_timers
-- For each lane, how many timers have run out, and the earliest of them.
SELECT queue, name, count(*), min(wake_at) FROM $tasks INDEXED BY $wakes
WHERE place = 'timer' AND wake_at <= ? GROUP BY queue, name

-- name: next_priority
-- The first ready task of the next group, or of the same group's next priority.
-- The third value keeps SQLite from stepping through the given priority.
SELECT group_key, rank, run_at FROM $members WHERE (group_key, rank, run_at) > (?, ?, 9223372036854775807)
ORDER BY group_key, rank, run_at LIMIT 1

-- name: first_in_backlogs
SELECT t.queue, t.name, t.run_at FROM $backlog b CROSS JOIN $tasks t ON t.seq = b.seq
WHERE b.limit_key >= '' LIMIT 0 + ?

-- name: groups_ahead
-- Up to ?6 groups of the queue ?1 whose heads have a rank below ?2, or have that rank and the fair hash ?3 and
-- come before (?4, ?5). Each branch is one index range for each lane.
SELECT g.key, g.fair_hash FROM $lanes l CROSS JOIN $groups g INDEXED BY $by_lane
WHERE l.queue = ?1 AND g.closed IN (0, 1) AND g.name = l.name AND g.queue = ?1 AND g.rank < ?2
UNION ALL
SELECT g.key, g.fair_hash FROM $lanes l CROSS JOIN $groups g INDEXED BY $by_lane
WHERE l.queue = ?1 AND g.closed IN (0, 1) AND g.name = l.name AND g.queue = ?1 AND g.rank = ?2
    AND g.fair_hash = ?3 AND (g.run_at, g.seq) < (?4, ?5)
LIMIT 0 + ?6

-- name: members_before
-- Counts, up to a bound, the members of a group that come before (rank, run_at, seq).
SELECT count(*) FROM (SELECT 1 FROM $members WHERE group_key = ? AND (rank, run_at, seq) < (?, ?, ?) LIMIT 0 + ?)

-- name: waits_at
SELECT waits_at FROM $groups WHERE key = ?

-- name: newest
SELECT seq FROM $tasks WHERE seq < ? ORDER BY seq DESC LIMIT 0 + ?

-- name: newest_in
SELECT seq FROM $tasks INDEXED BY $by_status
WHERE queue = ? AND name = ? AND status = ? AND seq < ? AND place != 'leased'
ORDER BY seq DESC LIMIT 0 + ?

-- name: newest_running
-- Running tasks are not in the status index, so they are found by their leases.
SELECT seq FROM $tasks INDEXED BY $wakes
WHERE place = 'leased' AND wake_at IS NOT NULL AND queue = coalesce(?, queue) AND name = coalesce(?, name)
    AND seq < ?
ORDER BY seq DESC LIMIT 0 + ?

-- name: oldest_in_window
-- The earliest due time of a task that is ready or in a backlog, among a lane's first few queued tasks.
SELECT min(run_at) FILTER (WHERE place IN ('ready', 'backlog')) FROM (
    SELECT run_at, place FROM $tasks INDEXED BY $by_status
    WHERE queue = ? AND name = ? AND status = 'queued' AND place != 'leased' ORDER BY seq LIMIT 0 + ?
)

-- name: oldest
SELECT id FROM $tasks WHERE seq > ? ORDER BY seq LIMIT 0 + ?

-- name: ids_by_seq
SELECT t.seq, t.id FROM json_each(?) j CROSS JOIN $tasks t ON t.seq = j.value

-- name: read_task
-- SQLite follows a column's overflow pages only if the CASE chooses that column.
SELECT id, seq, name, queue, status, place, priority, run_at, created_at, wake_at, started_at, finished_at,
    attempts, max_attempts, claims, worker, token, fence, lease, keep, digest, origin, parents, runs_after_failure,
    open_edges, failed_edges, awaits, stopped_by, unique_key, expires, limits, cost, gate, suspect, replayed,
    progress, error, spec, CASE WHEN ? THEN result END, CASE WHEN ? THEN payload ELSE x'' END,
    fair, fair_hash, order_key, order_skips_dead, debounce_key, order_position, debounce_position,
    spawned_by, labels, on_failure, cancels_spawned, wait, wanted, permits
FROM $tasks WHERE id = ?

-- name: digest_of
SELECT digest FROM $tasks WHERE id = ?

-- name: step_sizes
-- A task's steps after (position, name). The length of a blob is in its row's header, so this reads no values.
SELECT json_group_array(size) FROM (
  SELECT length(info) + length(aliases) + length(value) AS size FROM $steps
  WHERE task = (SELECT seq FROM $tasks WHERE id = ?) AND (position, name) > (?, ?) ORDER BY position, name LIMIT 0 + ?
)

-- name: small_steps
-- The rows of `steps` as one JSON array, with their blobs in hex.
SELECT json_group_array(json_array(name, hex(value), at, hex(aliases), hex(info), position)) FROM (
  SELECT name, value, at, aliases, info, position FROM $steps
  WHERE task = (SELECT seq FROM $tasks WHERE id = ?) AND (position, name) > (?, ?) ORDER BY position, name LIMIT 0 + ?
)

-- name: steps
SELECT name, value, at, aliases, info, position FROM $steps
WHERE task = (SELECT seq FROM $tasks WHERE id = ?) AND (position, name) > (?, ?) ORDER BY position, name LIMIT 0 + ?

-- name: entry_sizes
SELECT position, coalesce(length(data), 0) FROM $entries
WHERE task = ? AND position >= ? ORDER BY position LIMIT 0 + ?

-- name: entries
SELECT at, kind, data, attempt, worker, started_at, token FROM $entries WHERE task = ? AND position >= ?
ORDER BY position LIMIT 0 + ?

-- name: steps_and_entries_size
-- In bytes, with ?2 added for each row, for the task with the id ?1 and the seq ?3.
SELECT (SELECT coalesce(sum(?2 + length(aliases) + length(value)), 0) FROM $steps WHERE task = ?3)
    + (SELECT coalesce(sum(?2 + coalesce(length(data), 0)), 0) FROM $entries WHERE task = ?1)

-- name: edges_in
SELECT count(*) FROM $edges WHERE child = ?

-- name: dependents
SELECT t.id, t.name, t.status FROM $edges e CROSS JOIN $tasks t ON t.seq = e.child WHERE e.parent = ? LIMIT 0 + ?

-- name: task_at_seq
SELECT id, name, status FROM $tasks WHERE seq = ?

-- name: names_and_statuses
-- Of the listed tasks, including those in the insert buffer.
SELECT t.id, t.name, t.status FROM json_each(?1) j CROSS JOIN $tasks t ON t.id = j.value
UNION ALL
SELECT t.id, t.name, 'queued' FROM json_each(?1) j CROSS JOIN $insert_buffer t ON t.id = j.value
