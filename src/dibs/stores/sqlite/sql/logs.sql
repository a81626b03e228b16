-- name: add_log
-- Makes the log with the given `dropped`, unless it exists.
INSERT OR IGNORE INTO $logs (task, name, dropped, last) VALUES (?1, ?2, ?3, ?3)

-- name: highest_log
SELECT coalesce(max(number), 0) FROM $logs

-- name: insert_log
INSERT OR FAIL INTO $logs (number, task, name, dropped, last, last_expires_at, wake_at) VALUES (?, ?, ?, ?, ?, ?, ?)

-- name: logs
-- Takes a list of [task, name], and returns the logs that exist, in the shape of `Log` in logs.py.
SELECT json_group_array(json_array(number, task, name, dropped, last, last_expires_at, wake_at))
FROM json_each(?) j
CROSS JOIN $logs ON task = json_extract(j.value, '$$[0]') AND name = json_extract(j.value, '$$[1]')

-- name: due_logs
SELECT json_group_array(json_array(number, task, name, dropped, last, last_expires_at, wake_at))
FROM (SELECT * FROM $logs WHERE wake_at <= ? ORDER BY wake_at LIMIT 0 + ?)

-- name: log_ids
SELECT task, name FROM $logs WHERE (task, name) > (?, ?) ORDER BY task, name LIMIT 0 + ?

-- name: save_log
UPDATE $logs SET dropped = ?, last = ?, last_expires_at = ?, wake_at = nullif(?, 0) WHERE number = ?

-- name: save_last
UPDATE $logs SET last = ? WHERE number = ?

-- name: drop_logs
-- Makes a task's logs vanish, and leaves their entries to maintenance.
UPDATE $logs SET task = NULL, wake_at = ? WHERE task = ?

-- name: delete_log
DELETE FROM $logs WHERE number = ?

-- name: add_log_item
INSERT OR FAIL INTO $log_items (log, position, at, expires_at, data) VALUES (?, ?, ?, ?, ?)

-- name: log_item_sizes
SELECT length(data) FROM $log_items WHERE log = ? AND position > ? ORDER BY position LIMIT 0 + ?

-- name: log_items
SELECT position, at, expires_at, data FROM $log_items WHERE log = ? AND position > ? ORDER BY position LIMIT 0 + ?

-- name: expiry_of_item
SELECT expires_at FROM $log_items WHERE log = ? AND position = ?

-- name: delete_log_items
DELETE FROM $log_items WHERE log = ? AND position <= ?

-- name: add_channel_waiter
INSERT INTO $channel_waiters (channel, position, seq) VALUES (?, ?, ?)

-- name: remove_channel_waiter
DELETE FROM $channel_waiters WHERE channel = ? AND position = ? AND seq = ?

-- name: has_channel_waiter
SELECT 1 FROM $channel_waiters WHERE channel = ? LIMIT 1

-- name: passed_waiters
-- The tasks that wait for an entry after a position below the given one, each with its size.
SELECT w.seq, length(t.payload) FROM $channel_waiters w CROSS JOIN $tasks t ON t.seq = w.seq
WHERE w.channel = ? AND w.position < ? LIMIT 0 + ?
