-- name: final_tasks
-- The tasks with the listed seqs, in the shape of `_Final` in deletion.py.
SELECT json_group_array(json_array(
    t.id, t.seq, t.queue, t.name, t.status,
    length(t.payload) + length(t.spec) + coalesce(length(t.result), 0) + coalesce(length(t.error), 0)
        + coalesce(length(t.parents), 0) + coalesce(length(t.limits), 0),
    EXISTS (SELECT 1 FROM $edges WHERE parent = t.id) OR EXISTS (SELECT 1 FROM $cancelled_leases WHERE task = t.id),
    EXISTS (SELECT 1 FROM $entries WHERE task = t.id),
    EXISTS (SELECT 1 FROM $steps WHERE task = t.seq),
    EXISTS (SELECT 1 FROM $logs WHERE task = t.id),
    EXISTS (SELECT 1 FROM $edges WHERE child = t.seq),
    EXISTS (SELECT 1 FROM $links WHERE child = t.id),
    t.labels, t.order_key, t.order_position
))
FROM json_each(?) j CROSS JOIN $tasks t ON t.seq = j.value

-- name: delete_tasks
DELETE FROM $tasks WHERE seq IN (SELECT value FROM json_each(?))

-- name: add_deleted_tasks
-- Remembers until ?1 the enqueues and the completions after ?2 of the tasks with the seqs in ?3.
INSERT OR IGNORE INTO $deleted_tasks (wake_at, seq, id, origin, token)
SELECT ?1, t.seq, t.id, iif(t.created_at > ?2, t.origin, NULL), iif(t.finished_at > ?2, t.token, NULL)
FROM json_each(?3) j CROSS JOIN $tasks t ON t.seq = j.value WHERE t.created_at > ?2 OR t.finished_at > ?2

-- name: deleted_origins
-- The id and origin of each deleted task whose enqueue may still be resent, among those with the listed ids.
SELECT d.id, d.origin FROM json_each(?) j CROSS JOIN $deleted_tasks d ON d.id = j.value

-- name: completed_and_deleted
SELECT 1 FROM $deleted_tasks WHERE id = ? AND token = ?

-- name: sweep_deleted_tasks
DELETE FROM $deleted_tasks
WHERE (wake_at, seq) IN (SELECT wake_at, seq FROM $deleted_tasks WHERE wake_at <= ? LIMIT 0 + ?)
