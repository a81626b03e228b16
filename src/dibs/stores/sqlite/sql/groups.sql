-- Where a statement returns JSON, that is because one value reaches Python much sooner than many rows do.

-- name: groups
-- The listed groups, each with its key's weight, whether it is paused, and its first two members.
SELECT
    g.key, g.waits_at, g.closed, (SELECT weight FROM $shares WHERE fair_hash = g.fair_hash), $is_paused,
    (
        SELECT json_group_array($as_member)
        FROM (SELECT * FROM $members WHERE group_key = g.key ORDER BY rank, run_at, seq LIMIT 2)
    )
FROM json_each(?) j CROSS JOIN $groups g ON g.key = j.value

-- name: members_from
-- A group's members from (rank, run_at, seq) on, in the shape of `Member` in groups.py.
SELECT json_group_array($as_member) FROM (
    SELECT rank, run_at, seq, size, expires_at, cost, permit_costs FROM $members
    WHERE group_key = ? AND (rank, run_at, seq) >= (?, ?, ?) ORDER BY rank, run_at, seq LIMIT 0 + ?
)

-- name: add_to_members
INSERT OR FAIL INTO $members (group_key, rank, run_at, seq, size, expires_at, cost, permit_costs)
VALUES (?, ?, ?, ?, ?, ?, ?, ?)

-- name: add_stored_members
-- Takes an object that maps each group's key to a list of seqs.
INSERT INTO $members (group_key, rank, run_at, seq, size)
SELECT j.key, -t.priority, t.run_at, t.seq, length(t.payload)
FROM json_each(?) j CROSS JOIN json_each(j.value) k CROSS JOIN $tasks t ON t.seq = k.value

-- name: remove_from_members
DELETE FROM $members WHERE group_key = ? AND rank = ? AND run_at = ? AND seq = ?

-- name: remove_members_up_to
DELETE FROM $members WHERE group_key = ? AND (rank, run_at, seq) <= (?, ?, ?)

-- name: save_group
UPDATE $groups SET rank = ?, run_at = ?, seq = ?, waits_at = ?, closed = ? WHERE key = ?

-- name: delete_group
DELETE FROM $groups WHERE key = ?

-- name: refresh_head
-- Takes rows of a group's key, fair hash, queue and name. It writes nothing if the head is the same as before.
INSERT OR FAIL INTO $groups (key, fair_hash, queue, name, rank, run_at, seq)
SELECT j.column1, j.column2, j.column3, j.column4, m.rank, m.run_at, m.seq
FROM (VALUES (?, ?, ?, ?)) j CROSS JOIN $members m
WHERE m.group_key = j.column1 AND (m.rank, m.run_at, m.seq) = (
    SELECT rank, run_at, seq FROM $members WHERE group_key = j.column1 ORDER BY rank, run_at, seq LIMIT 1
)
ON CONFLICT (key) DO UPDATE SET rank = excluded.rank, run_at = excluded.run_at, seq = excluded.seq
WHERE (rank, run_at, seq) != (excluded.rank, excluded.run_at, excluded.seq)

-- name: delete_group_if_empty
DELETE FROM $groups WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM $members WHERE group_key = ?1)

-- name: limits_with_new_heads
-- The limits at which the listed groups wait, for each group whose row no longer shows its first member.
SELECT g.waits_at FROM json_each(?) j CROSS JOIN $groups g ON g.key = j.value
WHERE g.waits_at IS NOT NULL AND (g.rank, g.run_at, g.seq) IS NOT (
    SELECT rank, run_at, seq FROM $members WHERE group_key = g.key ORDER BY rank, run_at, seq LIMIT 1
)

-- name: waiters
-- The keys of a limit's waiters, from a position on.
SELECT json_group_array(key) FROM (
    SELECT key FROM $groups INDEXED BY $waiters
    WHERE waits_at = ? AND (rank, fair_hash, run_at, seq) >= (?, ?, ?, ?)
    ORDER BY rank, fair_hash, run_at, seq LIMIT 0 + ?
)

-- name: closed_waiters
SELECT json_group_array(key) FROM (
    SELECT key FROM $groups INDEXED BY $closed_waiters
    WHERE closed = 1 AND waits_at = ? AND (rank, fair_hash, run_at, seq) >= (?, ?, ?, ?)
    ORDER BY rank, fair_hash, run_at, seq LIMIT 0 + ?
)

-- name: has_waiter_up_to
-- Whether the limit has a waiter with this rank or a better one.
SELECT 1 FROM $groups INDEXED BY $waiters WHERE waits_at = ? AND rank <= ? LIMIT 1
