-- The first step from revision 1 to 2. It reads no table that grows with the number of tasks.

ALTER TABLE $meta RENAME COLUMN hints TO notifications;
ALTER TABLE $meta ADD COLUMN revision INTEGER NOT NULL DEFAULT 1;
ALTER TABLE $meta ADD COLUMN migration_step INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $meta ADD COLUMN migration_position INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $meta ADD COLUMN timer_cursor TEXT;
ALTER TABLE $meta ADD COLUMN reader_notifications INTEGER NOT NULL DEFAULT 0;

ALTER TABLE $tasks RENAME COLUMN tolerant TO runs_after_failure;
ALTER TABLE $tasks RENAME COLUMN uniq TO unique_key;
ALTER TABLE $tasks ADD COLUMN fair TEXT;
ALTER TABLE $tasks ADD COLUMN fair_hash INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $tasks ADD COLUMN order_key TEXT;
ALTER TABLE $tasks ADD COLUMN order_skips_dead INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $tasks ADD COLUMN debounce_key TEXT;
ALTER TABLE $tasks ADD COLUMN order_position INTEGER;
ALTER TABLE $tasks ADD COLUMN debounce_position INTEGER;
ALTER TABLE $tasks ADD COLUMN spawned_by TEXT;
ALTER TABLE $tasks ADD COLUMN labels TEXT;
ALTER TABLE $tasks ADD COLUMN on_failure TEXT;
ALTER TABLE $tasks ADD COLUMN cancels_spawned INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $tasks ADD COLUMN wait TEXT;
ALTER TABLE $tasks ADD COLUMN wanted TEXT;
ALTER TABLE $tasks ADD COLUMN permits TEXT;

ALTER TABLE $limits ADD COLUMN override TEXT NOT NULL DEFAULT '';
ALTER TABLE $limits ADD COLUMN declared TEXT NOT NULL DEFAULT '';
ALTER TABLE $limits ADD COLUMN cursors TEXT NOT NULL DEFAULT '';
ALTER TABLE $limits ADD COLUMN review_at INTEGER;
CREATE INDEX $limit_reviews ON $limits (review_at) WHERE review_at IS NOT NULL;

ALTER TABLE $entries RENAME COLUMN n TO position;
ALTER TABLE $marked RENAME TO $marked_parents;
ALTER TABLE $marked_parents RENAME COLUMN n TO position;

-- SQLite cannot rename an index.
DROP INDEX $ghost_wakes;
DROP INDEX $ghost_holders;
ALTER TABLE $ghosts RENAME TO $cancelled_leases;
ALTER TABLE $cancelled_leases RENAME COLUMN uniq TO unique_key;
ALTER TABLE $cancelled_leases ADD COLUMN spots BLOB;
CREATE INDEX $cancelled_lease_wakes ON $cancelled_leases (wake_at);
CREATE INDEX $cancelled_lease_holders ON $cancelled_leases (unique_key) WHERE unique_key IS NOT NULL;

DROP INDEX $cell_wakes;
ALTER TABLE $cells RENAME TO $key_values;
ALTER TABLE $key_values ADD COLUMN due_at INTEGER;
CREATE INDEX $key_value_wakes ON $key_values (wake_at);
CREATE INDEX $key_value_dues ON $key_values (kind, due_at, name) WHERE due_at IS NOT NULL;

-- The old insert buffer is flushed and not renamed, because its tasks may have a cost and the new one's cannot.
INSERT INTO $tasks (
    id, seq, name, queue, status, place, priority, run_at, created_at, max_attempts, keep, digest, origin,
    cost, spec, payload
)
SELECT
    id, seq, name, queue, 'queued', 'ready', priority, at, at, max_attempts, keep, digest, origin,
    cost, spec, payload
FROM $tail ORDER BY seq;
INSERT OR IGNORE INTO $lanes (queue, name) SELECT queue, name FROM $tail;
INSERT INTO $counts (queue, name, what, n) SELECT queue, name, 'queued', 1 FROM $tail WHERE true
ON CONFLICT (queue, name, what) DO UPDATE SET n = n + 1;
UPDATE $meta SET
    seq = seq + (SELECT count(*) FROM $tail), notifications = notifications + (SELECT count(*) FROM $tail);
-- Every read and write of revision 1 begins with this table, so from here on its idle clients get an error.
DROP TABLE $tail;
CREATE TABLE $insert_buffer (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL, name TEXT NOT NULL, queue TEXT NOT NULL,
    priority INTEGER NOT NULL, created_at INTEGER NOT NULL, max_attempts INTEGER, keep INTEGER, digest TEXT,
    origin INTEGER NOT NULL, spec BLOB NOT NULL, payload BLOB NOT NULL
) WITHOUT ROWID;

-- Later steps fill the tables below, and empty and drop the old ones.
DROP INDEX $ready;
DROP INDEX $gated;
ALTER TABLE $lanes RENAME TO $old_lanes;
ALTER TABLE $edges RENAME TO $old_edges;
ALTER TABLE $steps RENAME TO $old_steps;

CREATE TABLE $lanes (
    queue TEXT NOT NULL, name TEXT NOT NULL,
    waiting INTEGER NOT NULL DEFAULT 0, queued INTEGER NOT NULL DEFAULT 0, running INTEGER NOT NULL DEFAULT 0,
    retry_scheduled INTEGER NOT NULL DEFAULT 0, completed INTEGER NOT NULL DEFAULT 0,
    dead_letter INTEGER NOT NULL DEFAULT 0, cancelled INTEGER NOT NULL DEFAULT 0,
    upstream_failed INTEGER NOT NULL DEFAULT 0, timers INTEGER NOT NULL DEFAULT 0,
    total_started INTEGER NOT NULL DEFAULT 0, total_wait_time INTEGER NOT NULL DEFAULT 0,
    total_completed INTEGER NOT NULL DEFAULT 0, total_run_time INTEGER NOT NULL DEFAULT 0,
    total_retried INTEGER NOT NULL DEFAULT 0, total_dead_letter INTEGER NOT NULL DEFAULT 0,
    total_recovered INTEGER NOT NULL DEFAULT 0, total_stale INTEGER NOT NULL DEFAULT 0,
    total_run_le_0 INTEGER NOT NULL DEFAULT 0, total_run_le_1 INTEGER NOT NULL DEFAULT 0,
    total_run_le_2 INTEGER NOT NULL DEFAULT 0, total_run_le_3 INTEGER NOT NULL DEFAULT 0,
    total_run_le_4 INTEGER NOT NULL DEFAULT 0, total_run_le_5 INTEGER NOT NULL DEFAULT 0,
    total_run_le_6 INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, name)
) WITHOUT ROWID;

CREATE TABLE $edges (
    child INTEGER NOT NULL, parent TEXT NOT NULL, gathered INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (child, parent)
) WITHOUT ROWID;
CREATE INDEX $edges_by_parent ON $edges (parent, state);

CREATE TABLE $members (
    group_key TEXT NOT NULL, rank INTEGER NOT NULL, run_at INTEGER NOT NULL, seq INTEGER NOT NULL,
    size INTEGER NOT NULL, expires_at INTEGER, cost TEXT NOT NULL DEFAULT '1', permit_costs TEXT,
    PRIMARY KEY (group_key, rank, run_at, seq)
) WITHOUT ROWID;

CREATE TABLE $timers (
    rank INTEGER NOT NULL, group_key TEXT NOT NULL, run_at INTEGER NOT NULL, seq INTEGER NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (rank, group_key, run_at, seq)
) WITHOUT ROWID;

CREATE TABLE $backlog (
    limit_key TEXT NOT NULL, rank INTEGER NOT NULL, run_at INTEGER NOT NULL, seq INTEGER NOT NULL,
    size INTEGER NOT NULL, cost REAL NOT NULL,
    PRIMARY KEY (limit_key, rank, run_at, seq)
) WITHOUT ROWID;
CREATE INDEX $backlog_costs ON $backlog (limit_key, cost);

CREATE TABLE $groups (
    key TEXT PRIMARY KEY, queue TEXT NOT NULL, name TEXT NOT NULL,
    rank INTEGER NOT NULL, fair_hash INTEGER NOT NULL, run_at INTEGER NOT NULL, seq INTEGER NOT NULL,
    waits_at TEXT, closed INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX $open ON $groups (rank, fair_hash, run_at, seq, queue, name, closed) WHERE closed = 0;
CREATE INDEX $by_lane ON $groups (closed, name, queue, rank, fair_hash, run_at, seq);
CREATE INDEX $waiters ON $groups (waits_at, rank, fair_hash, run_at, seq) WHERE waits_at IS NOT NULL;
CREATE INDEX $closed_waiters ON $groups (waits_at, rank, fair_hash, run_at, seq) WHERE closed = 1;

CREATE TABLE $lines (
    line TEXT NOT NULL, position INTEGER NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (line, position, seq)
) WITHOUT ROWID;

CREATE TABLE $shares (key TEXT PRIMARY KEY, fair_hash INTEGER NOT NULL, weight REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX $shares_by_hash ON $shares (fair_hash);

CREATE TABLE $subscriptions (id TEXT PRIMARY KEY, asked_at INTEGER NOT NULL, cursors TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX $subscription_times ON $subscriptions (asked_at);
CREATE TABLE $subscribed_lanes (subscription TEXT PRIMARY KEY, lanes TEXT NOT NULL);

CREATE TABLE $steps (
    task INTEGER NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL,
    info BLOB NOT NULL, aliases BLOB NOT NULL, value BLOB NOT NULL
);
CREATE UNIQUE INDEX $steps_by_name ON $steps (task, name);
CREATE INDEX $steps_in_order ON $steps (task, position, name);

CREATE TABLE $logs (
    number INTEGER PRIMARY KEY, task TEXT, name TEXT NOT NULL, dropped INTEGER NOT NULL, last INTEGER NOT NULL,
    last_expires_at INTEGER NOT NULL DEFAULT 0, wake_at INTEGER
);
CREATE UNIQUE INDEX $logs_by_name ON $logs (task, name);
CREATE INDEX $log_wakes ON $logs (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE $log_items (
    log INTEGER NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL, expires_at INTEGER, data BLOB NOT NULL,
    PRIMARY KEY (log, position)
);

CREATE TABLE $channel_waiters (
    channel TEXT NOT NULL, position INTEGER NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (channel, position, seq)
) WITHOUT ROWID;

CREATE TABLE $links (child TEXT PRIMARY KEY, parent TEXT NOT NULL, depth INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX $links_by_parent ON $links (parent, child);

CREATE TABLE $labels (label TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (label, seq)) WITHOUT ROWID;

CREATE TABLE $zone_map (lowest_seq INTEGER PRIMARY KEY, earliest INTEGER NOT NULL, latest INTEGER NOT NULL);

CREATE TABLE $deleted_tasks (
    wake_at INTEGER NOT NULL, seq INTEGER NOT NULL, id TEXT NOT NULL, origin INTEGER, token TEXT,
    PRIMARY KEY (wake_at, seq)
) WITHOUT ROWID;
CREATE INDEX $deleted_by_id ON $deleted_tasks (id);
