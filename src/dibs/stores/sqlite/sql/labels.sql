-- name: add_to_labels
INSERT OR IGNORE INTO $labels (label, seq) VALUES (?, ?)

-- name: remove_from_labels
DELETE FROM $labels WHERE label = ? AND seq = ?

-- name: newest_labelled
SELECT seq FROM $labels WHERE label = ? AND seq < ? ORDER BY seq DESC LIMIT 0 + ?
