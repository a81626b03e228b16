-- name: running_tasks
-- Those of the listed tasks that are running, in the shape of `_Running` in settle.py.
SELECT json_group_array(json_array(
    j.key, t.token, t.seq, t.queue, t.name, t.started_at,
    CASE WHEN coalesce(t.limits, t.permits, t.order_position, t.debounce_position) IS NOT NULL THEN json_array(
        CAST(t.limits AS TEXT), t.permits, t.order_key, t.order_position, t.debounce_key, t.debounce_position
    ) END
))
FROM json_each(?) j CROSS JOIN $tasks t ON t.id = j.value WHERE t.place = 'leased'

-- name: complete_tasks
-- Takes the time twice, the default retention, and rows of a seq and its result.
-- The "+" keeps SQLite from searching by place instead of by seq.
UPDATE OR FAIL $tasks SET
    status = 'completed', place = 'final', finished_at = ?, wake_at = ? + coalesce(keep, ?),
    result = j.column2, error = NULL, suspect = 0,
    open_edges = 0, failed_edges = 0, order_position = NULL, debounce_position = NULL, permits = NULL
FROM (VALUES (?, ?)) j
WHERE seq = j.column1 AND +place = 'leased'

-- name: renew_if_held
-- Takes the time and the lease's length, or NULL for the length that it was claimed with.
UPDATE $tasks SET wake_at = ? + coalesce(?, lease) WHERE id = ? AND token = ? AND place = 'leased'
RETURNING wake_at

-- name: jobs
-- What a worker needs of the tasks with the listed seqs. The last column is for `fill_in_job` in wire.py.
-- A column that was edited by hand may hold text, hence the casts.
SELECT
    t.id, CAST(payload AS BLOB), CAST(spec AS BLOB), max_attempts,
    -- SQLite evaluates the first test only once, which saves a probe for each task if none has a step.
    CASE WHEN EXISTS (SELECT 1 FROM $steps WHERE task >= 0) THEN
        EXISTS (SELECT 1 FROM $steps WHERE task = t.seq AND substr(name, 1, 7) != 'signal:')
    END,
    CASE
        WHEN attempts OR suspect OR cost != 1 OR status != 'queued'
            OR coalesce(parents, limits, fair, order_key, debounce_key) IS NOT NULL
        THEN json_array(
            status, attempts, CAST(parents AS TEXT), suspect, limits IS NULL, fair, order_key, debounce_key
        )
    END
FROM json_each(?) j CROSS JOIN $tasks t ON t.seq = j.value

-- name: claim_if_ready
-- ?1 maps each token to its task: see `_lease` in claim.py. ?2 is the first fence, ?3 the worker, ?4 the lease,
-- ?5 the time, and ?6 the max_attempts to give, if any. The permit that a task wanted becomes the one that it holds.
UPDATE OR FAIL $tasks SET
    status = 'running', place = 'leased', token = j.key, fence = ?2 + (j.value & 65535), worker = ?3,
    lease = ?4, started_at = ?5, wake_at = ?5 + ?4, attempts = attempts + 1, claims = claims + 1,
    max_attempts = coalesce(max_attempts, ?6), awaits = NULL,
    permits = '[' || wanted || ']', wanted = NULL
FROM json_each(?1) j
WHERE seq = j.value >> 16 AND +place = 'ready' AND status IN ('queued', 'retry_scheduled')
    AND (wake_at IS NULL OR wake_at > ?5)

-- name: next_wakes
-- When each kind of maintenance is next due, in the order of `_WAKES` in maintenance.py.
-- Takes how long a deletion may be put off, and how long a subscription is kept.
SELECT
    (SELECT min(wake_at) FROM $tasks WHERE place = 'leased' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $cancelled_leases),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'timer' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'blocked' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'ready' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'backlog' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'behind' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'parked' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $limits WHERE wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $logs WHERE wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'final' AND wake_at IS NOT NULL) + ?,
    (SELECT min(wake_at) FROM $receipts),
    (SELECT min(wake_at) FROM $deleted_tasks),
    (SELECT min(wake_at) FROM $key_values),
    (SELECT min(asked_at) + ? FROM $subscriptions)

-- name: due_tasks
-- The tasks in one place whose time has come, each with its size and that time.
SELECT seq, length(payload) + coalesce(length(result), 0), wake_at
FROM $tasks INDEXED BY $wakes WHERE place = ? AND wake_at <= ? ORDER BY wake_at, seq LIMIT 0 + ?

-- name: due_cancelled_leases
SELECT task FROM $cancelled_leases WHERE wake_at <= ? ORDER BY wake_at LIMIT 0 + ?

-- name: sweep_receipts
DELETE FROM $receipts WHERE rowid IN (SELECT rowid FROM $receipts WHERE wake_at <= ? LIMIT 0 + ?)

-- name: sweep_key_values
DELETE FROM $key_values WHERE rowid IN (SELECT rowid FROM $key_values WHERE wake_at <= ? LIMIT 0 + ?)
