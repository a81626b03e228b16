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

-- name: outdated_edges
-- Takes an object that maps parents to what their edges should say. Returns the edges that say something else,
-- parent by parent and each in the order of the children's seqs, which is the order of the loops.
-- CROSS JOIN fixes the order of the tables in SQLite, here and in the other files.
SELECT json_group_array(json_array(parent, child, gathered, state)) FROM (
    SELECT e.parent, e.child, e.gathered, e.state
    FROM json_each(?) j CROSS JOIN json_each('["open", "ok", "failed"]') k
    CROSS JOIN $edges e INDEXED BY $edges_by_parent ON e.parent = j.key AND e.state = k.value
    WHERE k.value != j.value LIMIT 0 + ?
)

-- name: has_children
SELECT 1 FROM $edges WHERE parent = ? LIMIT 1

-- name: unfinished_child
SELECT 1 FROM $edges e CROSS JOIN $tasks t ON t.seq = e.child WHERE e.parent = ? AND t.place != 'final' LIMIT 1

-- name: waits_of
-- For the search for a cycle: the keys of the task if it is unfinished, and its parents.
SELECT
    t.name, iif(t.place = 'final', NULL, t.order_key), iif(t.place = 'final', NULL, t.debounce_key),
    (SELECT json_group_array(parent) FROM $edges WHERE child = t.seq)
FROM $tasks t WHERE t.id = ?

-- name: any_edges
SELECT 1 FROM $edges WHERE child >= 0 LIMIT 1

-- name: delete_edges
-- Deletes the edges that lead to the tasks with the listed seqs.
DELETE FROM $edges WHERE child IN (SELECT value FROM json_each(?))

-- name: mark
-- Queues each listed parent to have its edges updated, if it has any.
INSERT OR IGNORE INTO $marked_parents (parent)
SELECT j.value FROM json_each(?) j WHERE EXISTS (SELECT 1 FROM $edges WHERE parent = j.value)

-- name: marked
SELECT parent FROM $marked_parents WHERE position >= 0 ORDER BY position LIMIT 0 + ?

-- name: unmark
DELETE FROM $marked_parents WHERE parent IN (SELECT value FROM json_each(?))

-- name: has_any_edge_closed
-- Whether any of the listed parents has no open edge to the task.
SELECT 1 FROM json_each(?2) j
WHERE NOT EXISTS (SELECT 1 FROM $edges WHERE child = ?1 AND parent = j.value AND +state = 'open') LIMIT 1

-- name: delete_gathered_edges
DELETE FROM $edges WHERE child = ? AND gathered AND parent IN (SELECT value FROM json_each(?)) RETURNING state
