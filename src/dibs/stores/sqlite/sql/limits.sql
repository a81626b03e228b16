-- name: limits
-- The listed limits, each with the keys of its first two waiters, if any, and whether it has a backlog.
SELECT
    l.key, used, tokens, at, users, cursors, concurrency, rate, per, burst, held_until, override, declared,
    review_at, wake_at,
    CASE WHEN EXISTS (SELECT 1 FROM $groups WHERE waits_at = l.key) THEN (
        SELECT json_group_array(key)
        FROM (SELECT key FROM $groups INDEXED BY $waiters WHERE waits_at = l.key LIMIT 2)
    ) END,
    EXISTS (SELECT 1 FROM $backlog WHERE limit_key = l.key)
FROM json_each(?) j CROSS JOIN $limits l ON l.key = j.value

-- name: limit_states
SELECT key, used, tokens, at, users, cursors, concurrency, rate, per, burst, held_until, override, declared
FROM $limits WHERE key > ? ORDER BY key LIMIT 0 + ?

-- name: save_limit
INSERT OR FAIL INTO $limits (
    key, used, tokens, at, users, cursors, concurrency, rate, per, burst, held_until, override, declared,
    review_at, wake_at
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (key) DO UPDATE SET
    used = excluded.used, tokens = excluded.tokens, at = excluded.at, users = excluded.users,
    cursors = excluded.cursors, concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per,
    burst = excluded.burst, held_until = excluded.held_until, override = excluded.override,
    declared = excluded.declared, review_at = excluded.review_at, wake_at = excluded.wake_at

-- name: save_usage
UPDATE $limits SET used = ?2, tokens = ?3, at = ?4, users = ?5, cursors = ?6 WHERE key = ?1

-- name: delete_limit
DELETE FROM $limits WHERE key = ?

-- name: limits_to_review
SELECT key FROM $limits WHERE review_at <= ? ORDER BY review_at LIMIT 0 + ?

-- name: next_review
SELECT min(review_at) FROM $limits WHERE review_at IS NOT NULL

-- name: wake_limits_early
UPDATE $limits SET review_at = ?1 WHERE review_at > ?1 AND review_at <= ?2

-- name: limits_to_delete
SELECT key FROM $limits WHERE wake_at <= ? ORDER BY wake_at LIMIT 0 + ?

-- name: add_to_backlog
INSERT INTO $backlog (limit_key, rank, run_at, seq, size, cost) VALUES (?, ?, ?, ?, ?, ?)

-- name: remove_from_backlog
DELETE FROM $backlog WHERE limit_key = ? AND rank = ? AND run_at = ? AND seq = ?

-- name: best_in_backlog
SELECT seq, size FROM $backlog WHERE limit_key = ? ORDER BY rank, run_at, seq LIMIT 1

-- name: backlog_costing_up_to
SELECT seq, size FROM $backlog INDEXED BY $backlog_costs WHERE limit_key = ? AND cost <= ? LIMIT 0 + ?
