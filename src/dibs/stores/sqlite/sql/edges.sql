-- name: status_of
SELECT status FROM $tasks WHERE id = ?

-- name: edge
SELECT gathered, state FROM $edges WHERE child = ? AND parent = ?

-- name: put_edge
INSERT INTO $edges (child, parent, gathered, state) VALUES (?, ?, ?, ?)
ON CONFLICT (child, parent) DO UPDATE SET gathered = excluded.gathered, state = excluded.state

-- name: set_edge
UPDATE $edges SET state = ? WHERE child = ? AND parent = ?

-- name: gathered
-- The parents that the task began to wait for while it ran.
SELECT parent FROM $edges WHERE child = ? AND gathered ORDER BY parent

-- name: edges_in_state
SELECT child, gathered FROM $edges WHERE parent = ? AND state = ? LIMIT 0 + ?

-- name: children
SELECT child FROM $edges WHERE parent = ? LIMIT 0 + ?

-- name: unfinished_child
-- CROSS JOIN fixes the order of the tables in SQLite, here and in the other files.
SELECT 1 FROM $edges e CROSS JOIN $tasks t ON t.id = e.child WHERE e.parent = ? AND t.place != 'final' LIMIT 1

-- name: delete_edges
DELETE FROM $edges WHERE child = ?

-- name: mark
-- Queues a parent to have its edges updated, if it has any.
INSERT OR IGNORE INTO $marked_parents (parent) SELECT ?1 WHERE EXISTS (SELECT 1 FROM $edges WHERE parent = ?1)

-- name: first_marked
SELECT parent FROM $marked_parents WHERE position = (SELECT min(position) FROM $marked_parents)

-- name: unmark
DELETE FROM $marked_parents WHERE parent = ?
