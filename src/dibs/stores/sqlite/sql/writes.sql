-- name: tokens
-- Maps each listed task that exists to its seq, its token if it is running, and its fence.
SELECT json_group_object(t.id, json_array(t.seq, iif(t.place = 'leased', t.token, NULL), t.fence))
FROM json_each(?) j CROSS JOIN $tasks t ON t.id = j.value

-- name: last_entries
SELECT json_group_array((SELECT coalesce(max(position), 0) FROM $entries WHERE task = j.value)) FROM json_each(?) j

-- name: add_line
INSERT OR FAIL INTO $entries (task, position, at, kind, attempt, data) VALUES (?, ?, ?, 'line', 0, ?)

-- name: set_progress
UPDATE $tasks SET progress = ? WHERE seq = ?

-- name: highest_steps
-- The highest position among the steps of each task with a listed seq.
SELECT json_group_array((SELECT coalesce(max(position), 0) FROM $steps WHERE task = j.value)) FROM json_each(?) j

-- name: highest_step
SELECT coalesce(max(position), 0) FROM $steps WHERE task = ?

-- name: step
SELECT name, value, at, aliases, info, position FROM $steps
WHERE task = (SELECT seq FROM $tasks WHERE id = ?) AND name = ?

-- name: add_step
INSERT OR IGNORE INTO $steps (task, name, position, at, info, aliases, value) VALUES (?, ?, ?, ?, ?, ?, ?)

-- name: delete_step
DELETE FROM $steps WHERE task = ? AND name = ?

-- name: delete_steps
DELETE FROM $steps WHERE task = ?

-- name: delete_steps_after
DELETE FROM $steps WHERE task = ? AND position > ?

-- name: delete_steps_but_signals
DELETE FROM $steps WHERE task = ? AND substr(name, 1, 7) != 'signal:'

-- name: has_any_step
SELECT 1 FROM json_each(?2) j WHERE EXISTS (SELECT 1 FROM $steps WHERE task = ?1 AND name = j.value) LIMIT 1

-- name: has_steps
SELECT 1 FROM $steps WHERE task = ? AND substr(name, 1, 7) != 'signal:' LIMIT 1
