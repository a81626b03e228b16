-- name: append_to_buffer
-- Inserts nothing if the id is in the buffer, or if the subquery finds no row and so leaves seq NULL.
INSERT OR IGNORE INTO $insert_buffer (
    id, name, queue, priority, created_at, max_attempts, keep, digest, origin, spec, payload, seq
) VALUES (
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    (
        SELECT seq + 1 + (SELECT count(*) FROM $insert_buffer) FROM $meta
        WHERE ? BETWEEN version AND revision AND (SELECT count(*) FROM $insert_buffer) < ?
            AND NOT EXISTS (SELECT 1 FROM $tasks WHERE id = ?)
            AND NOT EXISTS (SELECT 1 FROM $receipts WHERE key = ?)
    )
)

-- name: buffered_tasks
SELECT id, seq, name, queue, priority, created_at, max_attempts, keep, digest, origin, spec, payload
FROM $insert_buffer

-- name: buffered_task
SELECT id, seq, name, queue, priority, created_at, max_attempts, keep, digest, origin, spec, payload
FROM $insert_buffer WHERE id = ?

-- name: copy_buffered_tasks
INSERT INTO $tasks (
    id, seq, name, queue, status, place, priority, run_at, created_at, max_attempts, keep, digest, origin,
    spec, payload, plain
)
SELECT
    id, seq, name, queue, 'queued', 'ready', priority, created_at, created_at, max_attempts, keep, digest, origin,
    spec, payload, 1
FROM $insert_buffer ORDER BY seq

-- name: add_buffered_lanes
INSERT OR IGNORE INTO $lanes (queue, name) SELECT queue, name FROM $insert_buffer

-- name: count_buffered_tasks
-- Without a WHERE, SQLite would read the ON as part of a join.
INSERT INTO $counts (queue, name, counter, amount) SELECT queue, name, 'queued', 1 FROM $insert_buffer WHERE true
ON CONFLICT (queue, name, counter) DO UPDATE SET amount = amount + 1

-- name: clear_buffer
DELETE FROM $insert_buffer
