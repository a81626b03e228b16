-- name: append_to_tail
-- Inserts nothing if the id exists or the subquery is NULL: the tail is full, or the general path must judge.
INSERT OR IGNORE INTO $tasks (
    id, name, queue, priority, run_at, created_at, max_attempts, keep, digest, origin, cost, spec, payload,
    status, seq, place
) VALUES (
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    'queued',
    (SELECT max(seq, coalesce((SELECT max(seq) FROM $tasks), 0)) + 1 FROM $meta),
    (
        SELECT 'tail' FROM $meta
        WHERE version = ? AND coalesce((SELECT max(seq) FROM $tasks), 0) < seq + ?
            AND NOT EXISTS (SELECT 1 FROM $receipts WHERE key = ?)
    )
)

-- name: tail
SELECT queue, name, priority, run_at, seq FROM $tasks WHERE seq > ?

-- name: file_tail
UPDATE $tasks SET place = 'ready' WHERE seq > ?
