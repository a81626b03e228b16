-- name: meta
-- Every transaction begins with this. It fails if the tables are missing or at revision 1.
SELECT version, revision, (SELECT count(*) FROM $insert_buffer), seq, fence, notifications, cancels,
    reader_notifications
FROM $meta

-- name: take_write_lock
-- Changes nothing, but waits for the write lock as any write does.
UPDATE $meta SET version = version WHERE 0

-- name: save_meta
UPDATE $meta SET seq = ?, fence = ?, notifications = ?, cancels = ?, reader_notifications = ?

-- name: task
-- The columns are in the order of Record's fields, here and in the next two statements and `read_task`.
SELECT id, seq, name, queue, status, place, priority, run_at, created_at, wake_at, started_at, finished_at,
    attempts, max_attempts, claims, worker, token, fence, lease, keep, digest, origin, parents, runs_after_failure,
    open_edges, failed_edges, awaits, stopped_by, unique_key, expires, limits, cost, gate, suspect, replayed,
    progress, error, spec, result, payload,
    fair, fair_hash, order_key, order_skips_dead, debounce_key, order_position, debounce_position,
    spawned_by, labels, on_failure, cancels_spawned, wait, wanted, permits
FROM $tasks WHERE id = ?

-- name: tasks_by_seq
SELECT t.id, seq, name, queue, status, place, priority, run_at, created_at, wake_at, started_at, finished_at,
    attempts, max_attempts, claims, worker, token, fence, lease, keep, digest, origin, parents, runs_after_failure,
    open_edges, failed_edges, awaits, stopped_by, unique_key, expires, limits, cost, gate, suspect, replayed,
    progress, error, spec, result, payload,
    fair, fair_hash, order_key, order_skips_dead, debounce_key, order_position, debounce_position,
    spawned_by, labels, on_failure, cancels_spawned, wait, wanted, permits
FROM json_each(?) j CROSS JOIN $tasks t ON t.seq = j.value

-- name: insert_task
INSERT OR FAIL INTO $tasks (
    id, seq, name, queue, status, place, priority, run_at, created_at, wake_at, started_at, finished_at,
    attempts, max_attempts, claims, worker, token, fence, lease, keep, digest, origin, parents, runs_after_failure,
    open_edges, failed_edges, awaits, stopped_by, unique_key, expires, limits, cost, gate, suspect, replayed,
    progress, error, spec, result, payload,
    fair, fair_hash, order_key, order_skips_dead, debounce_key, order_position, debounce_position,
    spawned_by, labels, on_failure, cancels_spawned, wait, wanted, permits
) VALUES (
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    ?, ?, ?, ?, ?, ?, ?
)

-- name: insert_ready_task
INSERT INTO $tasks (
    id, seq, name, queue, priority, run_at, created_at, max_attempts, keep, digest, origin, spec, payload,
    status, place
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'queued', 'ready')

-- name: save_task
-- A task can gain limits, but they never change. Keeping what is stored also keeps what a newer dibs wrote there.
UPDATE $tasks SET
    status = ?, place = ?, run_at = ?, wake_at = ?, started_at = ?, finished_at = ?, attempts = ?,
    claims = ?, worker = ?, token = ?, open_edges = ?, failed_edges = ?, awaits = ?, stopped_by = ?,
    limits = coalesce(limits, ?), gate = ?, suspect = ?, replayed = ?, progress = ?, error = ?, result = ?,
    order_position = ?, debounce_position = ?, cancels_spawned = ?, wait = ?, wanted = ?, permits = ?
WHERE seq = ?

-- name: replace_payload
UPDATE $tasks SET payload = ?, spec = ? WHERE seq = ?

-- name: move_task
UPDATE $tasks SET queue = ?, priority = ? WHERE seq = ?

-- name: known_ids
SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM $tasks WHERE id = value)

-- name: statuses
SELECT json_group_object(t.id, t.status) FROM json_each(?) j CROSS JOIN $tasks t ON t.id = j.value

-- name: holder
-- The unfinished task that has this unique string.
SELECT id FROM $tasks WHERE unique_key = ? AND place != 'final'

-- name: add_lane
INSERT OR IGNORE INTO $lanes (queue, name) VALUES (?, ?)

-- name: count
-- `Tx.write_counts` puts the counters that have changed in place of this one.
UPDATE $lanes SET queued = queued + ? WHERE queue = ? AND name = ?

-- name: pause
INSERT OR IGNORE INTO $pauses (queue, name) VALUES (?, ?)

-- name: resume
DELETE FROM $pauses WHERE queue = ? AND name = ?

-- name: last_entry
SELECT coalesce(max(position), 0) FROM $entries WHERE task = ?

-- name: add_entry
INSERT INTO $entries (task, position, at, kind, data, attempt, worker, started_at, token)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)

-- name: trim_entries
DELETE FROM $entries WHERE task = ? AND position <= ?

-- name: ended_with
-- How the attempt with this token ended, according to the history.
SELECT kind FROM $entries WHERE task = ? AND token = ?

-- name: recent_endings
-- The attempts that ended after the given time, whose outcomes may still be resent.
SELECT token, kind FROM $entries WHERE task = ? AND token IS NOT NULL AND at > ?

-- name: delete_entries
DELETE FROM $entries WHERE task = ?

-- name: receipt
SELECT value FROM $receipts WHERE key = ?

-- name: known_receipts
SELECT r.key, r.value FROM json_each(?) j CROSS JOIN $receipts r ON r.key = j.value

-- name: put_receipt
INSERT INTO $receipts (key, wake_at, value) VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET wake_at = excluded.wake_at, value = excluded.value

-- name: cancelled_lease
SELECT token, lease, unique_key, slots, spots FROM $cancelled_leases WHERE task = ?

-- name: has_cancelled_lease
-- Whether a cancelled task with this id, or with this unique string, may still be running.
SELECT 1 FROM $cancelled_leases WHERE task = ? UNION ALL SELECT 1 FROM $cancelled_leases WHERE unique_key = ?

-- name: add_cancelled_lease
INSERT INTO $cancelled_leases (task, token, lease, wake_at, unique_key, slots, spots) VALUES (?, ?, ?, ?, ?, ?, ?)

-- name: renew_cancelled_lease
UPDATE $cancelled_leases SET wake_at = ? WHERE task = ?

-- name: delete_cancelled_lease
DELETE FROM $cancelled_leases WHERE task = ?
