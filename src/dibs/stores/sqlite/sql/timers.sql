-- name: add_to_timers
INSERT INTO $timers (group_key, rank, run_at, seq, size) VALUES (?, ?, ?, ?, ?)

-- name: remove_from_timers
DELETE FROM $timers WHERE group_key = ? AND rank = ? AND run_at = ? AND seq = ?

-- name: next_timer_group
-- The first timer of the next group. The third value keeps SQLite from stepping through the given group.
SELECT rank, group_key, run_at FROM $timers WHERE (rank, group_key, run_at) > (?, ?, 9223372036854775807)
ORDER BY rank, group_key, run_at LIMIT 1

-- name: due_timers_of_group
-- A group's timers from (run_at, seq) on that are due at the given time, in the shape of `due_tasks`.
SELECT seq, size, run_at FROM $timers
WHERE rank = ? AND group_key = ? AND (run_at, seq) >= (?, ?) AND run_at <= ? ORDER BY run_at, seq LIMIT 0 + ?

-- name: timer_cursor
SELECT timer_cursor FROM $meta

-- name: save_timer_cursor
UPDATE $meta SET timer_cursor = ?
