-- name: lanes
SELECT queue, name FROM $lanes

-- name: counts
SELECT queue, name, counter, amount FROM $counts WHERE amount != 0

-- name: pauses
SELECT queue, name FROM $pauses

-- name: overdue_timers
-- For each lane, how many timers have run out, and the earliest of them.
SELECT queue, name, count(*), min(wake_at) FROM $tasks INDEXED BY $wakes
WHERE place = 'timer' AND wake_at <= ? GROUP BY queue, name

-- name: head_below
-- The first ready task at the lane's next priority below the given one.
SELECT priority, run_at FROM $tasks INDEXED BY $ready
WHERE queue = ? AND name = ? AND place = 'ready' AND priority < ? ORDER BY priority DESC, run_at LIMIT 1

-- name: ahead
-- Counts, up to ?6, the ready tasks that come before (priority, run_at, seq). Each branch is one index range.
SELECT count(*) FROM (
    SELECT 1 FROM $tasks INDEXED BY $ready WHERE queue = ?1 AND name = ?2 AND place = 'ready' AND priority > ?3
    UNION ALL
    SELECT 1 FROM $tasks INDEXED BY $ready
    WHERE queue = ?1 AND name = ?2 AND place = 'ready' AND priority = ?3 AND run_at < ?4
    UNION ALL
    SELECT 1 FROM $tasks INDEXED BY $ready
    WHERE queue = ?1 AND name = ?2 AND place = 'ready' AND priority = ?3 AND run_at = ?4 AND seq < ?5
    LIMIT 0 + ?6
)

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

-- name: next_gate
-- The next limit, by key, that has a task behind it.
SELECT gate FROM $tasks INDEXED BY $gated WHERE gate > ? ORDER BY gate LIMIT 1

-- name: backlog_head_below
-- As `head_below`, for the tasks that wait behind one limit.
SELECT priority, run_at FROM $tasks INDEXED BY $gated
WHERE gate = ? AND queue = ? AND name = ? AND place = 'backlog' AND priority < ?
ORDER BY priority DESC, run_at LIMIT 1

-- name: oldest_in_window
-- The earliest due time behind a limit, among a lane's first few queued tasks.
SELECT min(run_at) FILTER (WHERE place = 'backlog') FROM (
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
    fair, fair_hash, order_key, order_skips_dead, debounce_key, order_position, debounce_position
FROM $tasks WHERE id = ?

-- name: digest_of
SELECT digest FROM $tasks WHERE id = ?

-- name: step_sizes
-- The length of a blob is in its row's header, so this reads no values.
SELECT name, length(aliases) + length(value) FROM $steps WHERE task = ? AND name >= ? ORDER BY name LIMIT 0 + ?

-- name: steps
SELECT name, value, at, aliases FROM $steps WHERE task = ? AND name >= ? ORDER BY name LIMIT 0 + ?

-- name: entry_sizes
SELECT position, coalesce(length(data), 0) FROM $entries
WHERE task = ? AND position >= ? ORDER BY position LIMIT 0 + ?

-- name: entries
SELECT at, kind, data, attempt, worker, started_at, token FROM $entries WHERE task = ? AND position >= ?
ORDER BY position LIMIT 0 + ?

-- name: steps_and_entries_size
-- In bytes, with ?2 added for each row.
SELECT (SELECT coalesce(sum(?2 + length(aliases) + length(value)), 0) FROM $steps WHERE task = ?1)
    + (SELECT coalesce(sum(?2 + coalesce(length(data), 0)), 0) FROM $entries WHERE task = ?1)

-- name: edges_in
SELECT count(*) FROM $edges WHERE child = ?

-- name: any_has_edges_in
SELECT 1 FROM json_each(?) j WHERE EXISTS (SELECT 1 FROM $edges WHERE child = j.value) LIMIT 1

-- name: dependents
SELECT t.id, t.name, t.status FROM $edges e CROSS JOIN $tasks t ON t.id = e.child WHERE e.parent = ? LIMIT 0 + ?

-- name: names_and_statuses
-- Of the listed tasks, including those in the insert buffer.
SELECT t.id, t.name, t.status FROM json_each(?1) j CROSS JOIN $tasks t ON t.id = j.value
UNION ALL
SELECT t.id, t.name, 'queued' FROM json_each(?1) j CROSS JOIN $insert_buffer t ON t.id = j.value
