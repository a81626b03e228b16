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
            AND NOT EXISTS (SELECT 1 FROM $deleted_tasks WHERE id = ? AND origin = ?)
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
    spec, payload
)
SELECT
    id, seq, name, queue, 'queued', 'ready', priority, created_at, created_at, max_attempts, keep, digest, origin,
    spec, payload
FROM $insert_buffer ORDER BY seq

-- name: buffered_lanes
SELECT json_group_array(json_array(queue, name, seq)) FROM $insert_buffer

-- name: clear_buffer
DELETE FROM $insert_buffer
