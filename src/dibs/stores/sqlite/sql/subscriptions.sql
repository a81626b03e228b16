-- name: subscription
SELECT asked_at, cursors FROM $subscriptions WHERE id = ?

-- name: save_subscription
INSERT INTO $subscriptions (id, asked_at, cursors) VALUES (?, ?, ?)
ON CONFLICT (id) DO UPDATE SET asked_at = excluded.asked_at, cursors = excluded.cursors

-- name: add_subscribed_lanes
INSERT INTO $subscribed_lanes (subscription, lanes) VALUES (?, ?)

-- name: recent_subscriptions
-- The lanes of the subscriptions that have asked since the given time, apart from one.
SELECT l.lanes FROM $subscriptions s CROSS JOIN $subscribed_lanes l ON l.subscription = s.id
WHERE s.asked_at > ? AND s.id != ?

-- name: sweep_subscriptions
DELETE FROM $subscriptions WHERE id IN (SELECT id FROM $subscriptions WHERE asked_at <= ? LIMIT 0 + ?)
RETURNING id

-- name: delete_subscribed_lanes
DELETE FROM $subscribed_lanes WHERE subscription = ?

-- name: paused
SELECT 1 FROM (SELECT ? AS queue, ? AS name) g WHERE $is_paused

-- name: open_heads
-- Walks ?5 open groups from a position on. Returns those that are not paused, and the position of the next.
SELECT
    (
        SELECT json_group_array(json_array(key, queue, name)) FROM (
            SELECT key, queue, name FROM $groups INDEXED BY $open
            WHERE closed = 0 AND (rank, fair_hash, run_at, seq) >= (?1, ?2, ?3, ?4)
            ORDER BY rank, fair_hash, run_at, seq LIMIT 0 + ?5
        ) g WHERE NOT $is_paused
    ),
    coalesce((
        SELECT json_array(rank, fair_hash, run_at, seq) FROM $groups INDEXED BY $open
        WHERE closed = 0 AND (rank, fair_hash, run_at, seq) >= (?1, ?2, ?3, ?4)
        ORDER BY rank, fair_hash, run_at, seq LIMIT 1 OFFSET 0 + ?5
    ), 'null')

-- name: open_heads_of_lanes
-- The first ?5 open groups from a position on, in the lanes that ?6 lists.
SELECT g.key FROM json_each(?6) j CROSS JOIN $groups g ON g.key IN (
    SELECT key FROM $groups INDEXED BY $by_lane
    WHERE closed = 0 AND name = json_extract(j.value, '$$[1]') AND queue = json_extract(j.value, '$$[0]')
        AND (rank, fair_hash, run_at, seq) >= (?1, ?2, ?3, ?4)
    ORDER BY rank, fair_hash, run_at, seq LIMIT 0 + ?5
)
ORDER BY g.rank, g.fair_hash, g.run_at, g.seq LIMIT 0 + ?5

-- name: next_open_name
-- The first name from the given one on that has an open group.
SELECT name FROM $groups INDEXED BY $by_lane WHERE closed = 0 AND name >= ? ORDER BY name LIMIT 1

-- name: next_name_in_queue
SELECT name FROM $lanes WHERE queue = ? AND name >= ? ORDER BY name LIMIT 1

-- name: next_open_queue
-- The first queue from the given one on in which this name has an open group, and whether that lane is paused.
SELECT queue, $is_paused FROM $groups g INDEXED BY $by_lane
WHERE closed = 0 AND name = ? AND queue >= ? ORDER BY queue LIMIT 1

-- name: peek
-- Counts the tasks in a lane's open groups up to a bound, and gives the earliest due time among those.
SELECT count(*), min(run_at) FROM (
    SELECT m.run_at FROM $groups g INDEXED BY $by_lane CROSS JOIN $members m ON m.group_key = g.key
    WHERE g.closed = 0 AND g.name = ? AND g.queue = ? LIMIT 0 + ?
)
