-- name: join_line
INSERT INTO $lines (line, position, seq) VALUES (?, ?, ?)

-- name: leave_line
DELETE FROM $lines WHERE line = ? AND position = ? AND seq = ?

-- name: firsts_in_lines
-- For each listed line, the position and seq of its first, or null.
SELECT json_group_array(json((
    SELECT json_array(position, seq) FROM $lines WHERE line = j.value ORDER BY position, seq LIMIT 1
))) FROM json_each(?) j

-- name: last_positions
SELECT j.value, (SELECT max(position) FROM $lines WHERE line = j.value) FROM json_each(?) j

-- name: last_in_line
SELECT position, seq FROM $lines WHERE line = ? ORDER BY position DESC, seq DESC LIMIT 1
