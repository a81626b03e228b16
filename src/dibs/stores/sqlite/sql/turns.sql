-- name: shares
SELECT key, weight FROM $shares WHERE key > ? ORDER BY key LIMIT 0 + ?

-- name: set_share
INSERT INTO $shares (key, fair_hash, weight) VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET weight = excluded.weight

-- name: delete_share
DELETE FROM $shares WHERE key = ?
