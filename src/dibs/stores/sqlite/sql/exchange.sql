-- name: running_plain_tasks
-- Which of the listed tasks the fast completion may take. JSON reaches Python sooner than rows do.
SELECT json_group_array(json_array(j.key, t.token, t.seq, t.queue, t.name, t.started_at))
FROM json_each(?) j CROSS JOIN $tasks t ON t.id = j.value
WHERE t.place = 'leased' AND t.plain AND (
    -- SQLite evaluates this test once, which saves two probes for each task if there are no edges at all.
    NOT EXISTS (SELECT 1 FROM $edges WHERE child >= '') OR (
        NOT EXISTS (SELECT 1 FROM $edges WHERE parent = t.id)
        AND NOT EXISTS (SELECT 1 FROM $edges WHERE child = t.id)
    )
)

-- name: complete_plain_tasks
-- ?3 is all of the results, end to end. ?4 maps each seq to where its own starts, above 16 bits of length.
-- The "+" keeps SQLite from searching by place instead of by seq.
UPDATE $tasks SET
    status = 'completed', place = 'final', finished_at = ?1, wake_at = ?1 + coalesce(keep, ?2),
    result = substr(?3, (j.value >> 16) + 1, j.value & 65535), error = NULL, suspect = 0
FROM json_each(?4) j
WHERE seq = CAST(j.key AS INTEGER) AND +place = 'leased'

-- name: renew_if_held
-- Takes the time and the lease's length, or NULL for the length that it was claimed with.
UPDATE $tasks SET wake_at = ? + coalesce(?, lease) WHERE id = ? AND token = ? AND place = 'leased'
RETURNING wake_at

-- name: open_lanes
-- The lanes that are not paused and have a ready task.
SELECT queue, name FROM $lanes l
WHERE NOT EXISTS (SELECT 1 FROM $pauses p WHERE p.queue IN ('', l.queue) AND p.name IN ('', l.name))
    AND EXISTS (
        SELECT 1 FROM $tasks t INDEXED BY $ready
        WHERE t.queue = l.queue AND t.name = l.name AND t.place = 'ready'
    )

-- name: paused
SELECT 1 FROM $pauses WHERE queue IN ('', ?) AND name IN ('', ?)

-- name: sort_keys
-- The start of a lane in claim order, read from the index alone.
SELECT -priority, run_at, seq FROM $tasks INDEXED BY $ready WHERE queue = ? AND name = ? AND place = 'ready'
ORDER BY priority DESC, run_at, seq LIMIT 0 + ?

-- name: candidates
-- Rows in the shape of `Candidate` in claim.py. ?1 is the largest payload for the fast path, and ?2 is the
-- lane's number. The size is tested first, because reading `plain` means reading past the payload. A column
-- that was edited by hand may hold text, hence the casts.
SELECT
    -priority, run_at, seq, id,
    CASE
        WHEN length(payload) <= ?1 AND plain AND status = 'queued' AND attempts = 0 AND NOT suspect
            AND cost = 1 AND fair IS NULL AND wake_at IS NULL THEN 0
        ELSE 1
    END,
    ?2, max_attempts, CAST(spec AS BLOB), CASE WHEN length(payload) <= ?1 THEN CAST(payload AS BLOB) END
FROM $tasks INDEXED BY $ready WHERE queue = ?3 AND name = ?4 AND place = 'ready'
ORDER BY priority DESC, run_at, seq LIMIT 0 + ?5

-- name: claim_if_ready
-- ?1 maps each token to its task's seq, above 16 bits that hold its position in the claim. ?2 is the
-- first fence, ?3 the worker, ?4 the lease, ?5 the time, and ?6 the max_attempts to give, or 0.
UPDATE $tasks SET
    status = 'running', place = 'leased', token = j.key, fence = ?2 + (j.value & 65535), worker = ?3,
    lease = ?4, started_at = ?5, wake_at = ?5 + ?4, attempts = attempts + 1, claims = claims + 1,
    max_attempts = coalesce(max_attempts, nullif(?6, 0)), gate = NULL, awaits = NULL
FROM json_each(?1) j
WHERE seq = j.value >> 16 AND +place = 'ready' AND status IN ('queued', 'retry_scheduled')
    AND (wake_at IS NULL OR wake_at > ?5)

-- name: next_wakes
-- When each kind of maintenance is next due, in the order of `_WAKES` in maintenance.py.
SELECT
    (SELECT min(wake_at) FROM $tasks WHERE place = 'leased' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $cancelled_leases),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'timer' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'blocked' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'ready' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'backlog' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'parked' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $limits WHERE wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $tasks WHERE place = 'final' AND wake_at IS NOT NULL),
    (SELECT min(wake_at) FROM $receipts),
    (SELECT min(wake_at) FROM $key_values)

-- name: due_tasks
-- The tasks in one place whose time has come, each with its size.
SELECT id, length(payload) + coalesce(length(result), 0)
FROM $tasks INDEXED BY $wakes WHERE place = ? AND wake_at <= ? ORDER BY wake_at, seq LIMIT 0 + ?

-- name: due_cancelled_leases
SELECT task FROM $cancelled_leases WHERE wake_at <= ? ORDER BY wake_at LIMIT 0 + ?

-- name: due_limits
SELECT key FROM $limits WHERE wake_at <= ? ORDER BY wake_at LIMIT 0 + ?

-- name: sweep_receipts
DELETE FROM $receipts WHERE rowid IN (SELECT rowid FROM $receipts WHERE wake_at <= ? LIMIT 0 + ?)

-- name: sweep_key_values
DELETE FROM $key_values WHERE rowid IN (SELECT rowid FROM $key_values WHERE wake_at <= ? LIMIT 0 + ?)
