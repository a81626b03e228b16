-- name: limit_state
SELECT key, concurrency, rate, per, burst, used, tokens, at, held_until, users, override, declared FROM $limits
WHERE key = ?

-- name: limit_states
SELECT key, concurrency, rate, per, burst, used, tokens, at, held_until, users, override, declared FROM $limits
WHERE key > ? ORDER BY key LIMIT 0 + ?

-- name: save_limit_state
INSERT INTO $limits (key, concurrency, rate, per, burst, used, tokens, at, held_until, users, override, declared)
VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)
ON CONFLICT (key) DO UPDATE SET
    concurrency = ?2, rate = ?3, per = ?4, burst = ?5, used = ?6, tokens = ?7, at = ?8,
    held_until = ?9, users = ?10, override = ?11, declared = ?12

-- name: wake_limit_by
-- Has maintenance look at the limit no later than ?1.
UPDATE $limits SET wake_at = ?1 WHERE key = ?2 AND (wake_at IS NULL OR wake_at > ?1)

-- name: clear_limit_wake
UPDATE $limits SET wake_at = NULL WHERE key = ?

-- name: delete_limit_state
DELETE FROM $limits WHERE key = ?

-- name: next_gated_lane
-- The next lane after (?2, ?3) with a task behind the limit ?1.
-- It takes two probes, because a row-value comparison would step through the whole backlog of the last lane.
SELECT queue, name FROM (
    SELECT queue, name FROM $tasks INDEXED BY $gated WHERE gate = ?1 AND queue = ?2 AND name > ?3
    ORDER BY name LIMIT 1
) UNION ALL SELECT queue, name FROM (
    SELECT queue, name FROM $tasks INDEXED BY $gated WHERE gate = ?1 AND queue > ?2
    ORDER BY queue, name LIMIT 1
)

-- name: best_gated
-- The first task of a lane, in claim order, that is behind this limit and in this place.
SELECT -priority, run_at, seq, id, cost FROM $tasks INDEXED BY $gated
WHERE gate = ? AND queue = ? AND name = ? AND place = ? ORDER BY priority DESC, run_at, seq LIMIT 1
