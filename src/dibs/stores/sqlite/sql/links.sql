-- name: link
SELECT parent, depth FROM $links WHERE child = ?

-- name: put_link
INSERT INTO $links (child, parent, depth) VALUES (?1, ?2, 1 + coalesce((SELECT depth FROM $links WHERE child = ?2), 0))
ON CONFLICT (child) DO UPDATE SET parent = excluded.parent, depth = excluded.depth

-- name: move_link
UPDATE $links SET parent = ? WHERE child = ?

-- name: delete_link
DELETE FROM $links WHERE child = ?

-- name: spawned
SELECT child FROM $links INDEXED BY $links_by_parent WHERE parent = ? AND child > ? ORDER BY child LIMIT 0 + ?
