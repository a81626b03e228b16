-- name: append_to_tail
-- Inserts nothing if the id is in the tail, or if the subquery finds no row and so leaves seq NULL.
INSERT OR IGNORE INTO $tail (
    id, name, queue, priority, at, max_attempts, keep, digest, origin, cost, spec, payload, seq
) VALUES (
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    (
        SELECT seq + 1 + (SELECT count(*) FROM $tail) FROM $meta
        WHERE version = ? AND (SELECT count(*) FROM $tail) < ?
            AND NOT EXISTS (SELECT 1 FROM $tasks WHERE id = ?)
            AND NOT EXISTS (SELECT 1 FROM $receipts WHERE key = ?)
    )
)

-- name: tail
SELECT * FROM $tail

-- name: task_in_tail
SELECT * FROM $tail WHERE id = ?

-- name: add_tail_lanes
INSERT OR IGNORE INTO $lanes (queue, name) SELECT queue, name FROM $tail

-- name: count_tail
-- Without a WHERE, SQLite would read the ON as a join's.
INSERT INTO $counts SELECT queue, name, 'queued', 1 FROM $tail WHERE true
ON CONFLICT (queue, name, what) DO UPDATE SET n = n + 1

-- name: file_tail
INSERT INTO $tasks (
    id, seq, name, queue, status, place, priority, run_at, created_at, max_attempts, keep, digest, origin,
    cost, spec, payload
)
SELECT
    id, seq, name, queue, 'queued', 'ready', priority, at, at, max_attempts, keep, digest, origin,
    cost, spec, payload
FROM $tail ORDER BY seq

-- name: clear_tail
DELETE FROM $tail
