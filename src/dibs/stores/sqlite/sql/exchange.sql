-- name: plain_holders
-- Running tasks that complete without touching a limit, a unique string or an edge.
-- As JSON, which crosses to Python quicker than rows do.
SELECT json_group_array(json_array(j.key, t.token, t.seq, t.queue, t.name, t.started_at))
FROM json_each(?) j CROSS JOIN $tasks t ON t.id = j.value
WHERE t.place = 'leased' AND t.plain AND (
    -- Asked once: there may be no edges at all.
    NOT EXISTS (SELECT 1 FROM $edges WHERE child >= '') OR (
        NOT EXISTS (SELECT 1 FROM $edges WHERE parent = t.id)
        AND NOT EXISTS (SELECT 1 FROM $edges WHERE child = t.id)
    )
)

-- name: complete_holders
-- ?3 is all of the results, end to end. ?4 maps each seq to where its own starts, above 16 bits of length.
UPDATE $tasks SET
    status = 'completed', place = 'final', finished_at = ?1, wake_at = ?1 + coalesce(keep, ?2),
    result = substr(?3, (j.value >> 16) + 1, j.value & 65535), error = NULL, suspect = 0
FROM json_each(?4) j
WHERE seq = CAST(j.key AS INTEGER) AND +place = 'leased'

-- name: renew_if_held
UPDATE $tasks SET wake_at = ? + coalesce(?, lease) WHERE id = ? AND token = ? AND place = 'leased'
RETURNING wake_at

-- name: open_lanes
SELECT queue, name FROM $lanes l
WHERE NOT EXISTS (SELECT 1 FROM $pauses p WHERE p.queue IN ('', l.queue) AND p.name IN ('', l.name))
    AND EXISTS (
        SELECT 1 FROM $tasks t INDEXED BY $ready
        WHERE t.queue = l.queue AND t.name = l.name AND t.place = 'ready'
    )

-- name: paused
SELECT 1 FROM $pauses WHERE queue IN ('', ?) AND name IN ('', ?)

-- name: turns
SELECT -priority, run_at, seq FROM $tasks INDEXED BY $ready WHERE queue = ? AND name = ? AND place = 'ready'
ORDER BY priority DESC, run_at, seq LIMIT 0 + ?

-- name: candidates
-- Each column costs about as much as finding its row, so those that are seldom set are left to `particulars`.
SELECT
    -priority, run_at, seq, id,
    CASE
        WHEN gate IS NOT NULL OR wake_at IS NOT NULL THEN 2
        ELSE status != 'queued' OR attempts OR parents IS NOT NULL OR suspect OR limits IS NOT NULL
            OR cost != 1
    END,
    ?, max_attempts, spec, CASE WHEN length(payload) <= ? THEN payload END
FROM $tasks INDEXED BY $ready WHERE queue = ? AND name = ? AND place = 'ready'
ORDER BY priority DESC, run_at, seq LIMIT 0 + ?

-- name: claimed_payload
SELECT payload FROM $tasks WHERE seq = ?

-- name: particulars
SELECT seq, status, attempts, parents, suspect, limits IS NULL, cost
FROM json_each(?) j CROSS JOIN $tasks t ON t.seq = j.value

-- name: claim_if_ready
-- ?1 maps each token to its task's seq, above 16 bits that hold its place in the claim.
UPDATE $tasks SET
    status = 'running', place = 'leased', token = j.key, fence = ?2 + (j.value & 65535), worker = ?3,
    lease = ?4, started_at = ?5, wake_at = ?5 + ?4, attempts = attempts + 1, claims = claims + 1,
    max_attempts = coalesce(max_attempts, nullif(?6, 0)), gate = NULL, awaits = NULL
FROM json_each(?1) j
WHERE seq = j.value >> 16 AND +place = 'ready' AND status IN ('queued', 'retry_scheduled')
    AND (wake_at IS NULL OR wake_at > ?5)

-- name: next_wakes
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
