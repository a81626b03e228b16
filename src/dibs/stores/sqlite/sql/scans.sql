-- name: ids_ending
-- Looks at up to ?3 ids after ?2. Returns how many, the last, and those that end with ?1.
SELECT count(*), max(id), json_group_array(id) FILTER (WHERE substr(id, -length(?1), length(?1)) = ?1)
FROM (SELECT id FROM $tasks WHERE id > ?2 ORDER BY id LIMIT 0 + ?3)

-- name: groups_after
-- Up to ?3 groups after the key ?1, each with a count of its members up to ?2, and the size of its head.
SELECT
    key, queue, name, waits_at, rank, run_at, seq,
    (SELECT count(*) FROM (SELECT 1 FROM $members WHERE group_key = g.key LIMIT 0 + ?2)),
    (SELECT size FROM $members WHERE group_key = g.key ORDER BY rank, run_at, seq LIMIT 1)
FROM $groups g WHERE key > ?1 ORDER BY key LIMIT 0 + ?3

-- name: fair_key
SELECT fair FROM $tasks WHERE seq = ?
