-- name: meta
SELECT version, (SELECT count(*) FROM $tail), seq, fence, notifications, cancels FROM $meta

-- name: take_write_lock
UPDATE $meta SET version = version WHERE 0

-- name: save_meta
UPDATE $meta SET seq = ?, fence = ?, notifications = ?, cancels = ?

-- name: task
SELECT * FROM $tasks WHERE id = ?

-- name: insert_task
INSERT INTO $tasks VALUES (
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?
)

-- name: insert_plain
INSERT INTO $tasks (
    id, seq, name, queue, status, place, priority, run_at, created_at, wake_at, max_attempts, keep,
    digest, origin, cost, spec, payload
) VALUES (?, ?, ?, ?, 'queued', ?, ?, ?, ?, nullif(?, 0), ?, ?, ?, ?, ?, ?, ?)

-- name: save_task
UPDATE $tasks SET
    status = ?, place = ?, run_at = ?, wake_at = ?, started_at = ?, finished_at = ?, attempts = ?,
    claims = ?, worker = ?, token = ?, open_edges = ?, failed_edges = ?, awaits = ?, stopped_by = ?,
    limits = ?, gate = ?, suspect = ?, replayed = ?, progress = ?, error = ?, result = ?
WHERE seq = ?

-- name: delete_task
DELETE FROM $tasks WHERE id = ?

-- name: known_ids
SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM $tasks WHERE id = value)

-- name: holder
SELECT id FROM $tasks WHERE uniq = ? AND place != 'final'

-- name: add_lane
INSERT OR IGNORE INTO $lanes (queue, name) VALUES (?, ?)

-- name: count
INSERT INTO $counts VALUES (?, ?, ?, ?) ON CONFLICT (queue, name, what) DO UPDATE SET n = n + excluded.n

-- name: pause
INSERT OR IGNORE INTO $pauses VALUES (?, ?)

-- name: resume
DELETE FROM $pauses WHERE queue = ? AND name = ?

-- name: last_entry
SELECT coalesce(max(n), 0) FROM $entries WHERE task = ?

-- name: add_entry
INSERT INTO $entries (task, n, at, kind, data, attempt, worker, started_at, token)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)

-- name: trim_entries
DELETE FROM $entries WHERE task = ? AND n <= ?

-- name: ended_with
SELECT kind FROM $entries WHERE task = ? AND token = ?

-- name: recent_endings
SELECT token, kind FROM $entries WHERE task = ? AND token IS NOT NULL AND at > ?

-- name: delete_entries
DELETE FROM $entries WHERE task = ?

-- name: step
SELECT name, value, at, aliases FROM $steps WHERE task = ? AND name = ?

-- name: add_step
INSERT INTO $steps (task, name, value, at, aliases) VALUES (?, ?, ?, ?, ?)

-- name: delete_step
DELETE FROM $steps WHERE task = ? AND name = ?

-- name: delete_steps
DELETE FROM $steps WHERE task = ?

-- name: receipt
SELECT value FROM $receipts WHERE key = ?

-- name: known_receipts
SELECT j.value FROM json_each(?) j WHERE EXISTS (SELECT 1 FROM $receipts r WHERE r.key = j.value)

-- name: put_receipt
INSERT INTO $receipts VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET wake_at = excluded.wake_at, value = excluded.value

-- name: cancelled_lease
SELECT token, lease, uniq, slots FROM $cancelled_leases WHERE task = ?

-- name: has_cancelled_lease
SELECT 1 FROM $cancelled_leases WHERE task = ? UNION ALL SELECT 1 FROM $cancelled_leases WHERE uniq = ?

-- name: add_cancelled_lease
INSERT INTO $cancelled_leases VALUES (?, ?, ?, ?, ?, ?)

-- name: renew_cancelled_lease
UPDATE $cancelled_leases SET wake_at = ? WHERE task = ?

-- name: delete_cancelled_lease
DELETE FROM $cancelled_leases WHERE task = ?

-- name: key_values
SELECT name, value, version, at FROM $key_values WHERE kind = ? AND wake_at > ? ORDER BY name

-- name: key_value_version
SELECT version FROM $key_values WHERE kind = ? AND name = ? AND wake_at > ?

-- name: put_key_value
INSERT OR REPLACE INTO $key_values VALUES (?, ?, ?, ?, ?, ?)
