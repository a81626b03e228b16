-- name: lanes
SELECT queue, name FROM $lanes

-- name: counts
SELECT queue, name, what, n FROM $counts WHERE n != 0

-- name: pauses
SELECT queue, name FROM $pauses

-- name: overdue_timers
SELECT queue, name, count(*), min(wake_at) FROM $tasks INDEXED BY $wakes
WHERE place = 'timer' AND wake_at <= ? GROUP BY queue, name

-- name: head_below
SELECT priority, run_at FROM $tasks INDEXED BY $ready
WHERE queue = ? AND name = ? AND place = 'ready' AND priority < ? ORDER BY priority DESC, run_at LIMIT 1

-- name: ahead
SELECT count(*) FROM (
    SELECT 1 FROM $tasks INDEXED BY $ready WHERE queue = ?1 AND name = ?2 AND place = 'ready' AND priority > ?3
    UNION ALL
    SELECT 1 FROM $tasks INDEXED BY $ready
    WHERE queue = ?1 AND name = ?2 AND place = 'ready' AND priority = ?3 AND run_at < ?4
    UNION ALL
    SELECT 1 FROM $tasks INDEXED BY $ready
    WHERE queue = ?1 AND name = ?2 AND place = 'ready' AND priority = ?3 AND run_at = ?4 AND seq < ?5
    LIMIT 0 + ?6
)

-- name: newest
SELECT seq FROM $tasks WHERE seq < ? ORDER BY seq DESC LIMIT 0 + ?

-- name: newest_in
SELECT seq FROM $tasks INDEXED BY $by_status
WHERE queue = ? AND name = ? AND status = ? AND seq < ? AND place != 'leased'
ORDER BY seq DESC LIMIT 0 + ?

-- name: newest_running
SELECT seq FROM $tasks INDEXED BY $wakes
WHERE place = 'leased' AND wake_at IS NOT NULL AND queue = coalesce(?, queue) AND name = coalesce(?, name)
    AND seq < ?
ORDER BY seq DESC LIMIT 0 + ?

-- name: oldest
SELECT seq FROM $tasks WHERE seq > ? ORDER BY seq LIMIT 0 + ?

-- name: tasks_by_seq
SELECT t.* FROM json_each(?) j CROSS JOIN $tasks t ON t.seq = j.value ORDER BY j.key

-- name: dependents
SELECT t.id, t.name, t.status FROM $edges e CROSS JOIN $tasks t ON t.id = e.child WHERE e.parent = ? LIMIT 0 + ?

-- name: kin
SELECT t.id, t.name, t.status FROM json_each(?1) j CROSS JOIN $tasks t ON t.id = j.value
UNION ALL
SELECT t.id, t.name, 'queued' FROM json_each(?1) j CROSS JOIN $tail t ON t.id = j.value
