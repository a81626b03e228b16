-- The tables of a new namespace. "$" stands for its prefix, and core/records.py explains most columns.
-- Every change here needs a step in migrations.py.

-- One row. `version` is the oldest client that may use the namespace. Two columns say how far an unfinished
-- migration has come, and `timer_cursor` is for timers.py.
CREATE TABLE $meta (
    version INTEGER NOT NULL,
    seq INTEGER NOT NULL DEFAULT 0,
    fence INTEGER NOT NULL DEFAULT 0,
    notifications INTEGER NOT NULL DEFAULT 0,
    cancels INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 1,
    migration_step INTEGER NOT NULL DEFAULT 0,
    migration_position INTEGER NOT NULL DEFAULT 0,
    timer_cursor TEXT,
    reader_notifications INTEGER NOT NULL DEFAULT 0
);
INSERT INTO $meta (version, revision) VALUES (2, 2);

-- The large columns come late, so that reading the earlier ones never follows an overflow page. A migration
-- can only add a column at the end, so read those after the payload only if the row is to be rewritten anyway.
CREATE TABLE $tasks (
    id TEXT NOT NULL,
    seq INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    queue TEXT NOT NULL,
    status TEXT NOT NULL,
    place TEXT NOT NULL,
    priority INTEGER NOT NULL,
    run_at INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    wake_at INTEGER,
    started_at INTEGER,
    finished_at INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    max_attempts INTEGER,
    claims INTEGER NOT NULL DEFAULT 0,
    worker TEXT,
    token TEXT,
    fence INTEGER NOT NULL DEFAULT 0,
    lease INTEGER NOT NULL DEFAULT 0,
    keep INTEGER,
    digest TEXT,
    origin INTEGER NOT NULL DEFAULT 0,
    parents BLOB,
    runs_after_failure INTEGER NOT NULL DEFAULT 0,
    open_edges INTEGER NOT NULL DEFAULT 0,
    failed_edges INTEGER NOT NULL DEFAULT 0,
    awaits TEXT,
    stopped_by TEXT,
    unique_key TEXT,
    expires INTEGER,
    limits BLOB,
    cost REAL NOT NULL DEFAULT 1,
    gate TEXT,
    suspect INTEGER NOT NULL DEFAULT 0,
    replayed INTEGER NOT NULL DEFAULT 0,
    progress BLOB,
    error BLOB,
    spec BLOB NOT NULL,
    result BLOB,
    payload BLOB NOT NULL,
    fair TEXT,
    fair_hash INTEGER NOT NULL DEFAULT 0,
    order_key TEXT,
    order_skips_dead INTEGER NOT NULL DEFAULT 0,
    debounce_key TEXT,
    order_position INTEGER,
    debounce_position INTEGER,
    spawned_by TEXT,
    labels TEXT,
    on_failure TEXT,
    cancels_spawned INTEGER NOT NULL DEFAULT 0,
    wait TEXT,
    wanted TEXT,
    permits TEXT
);
CREATE UNIQUE INDEX $by_id ON $tasks (id);
-- Running tasks are few and soon move on, so they are listed from their leases instead.
CREATE INDEX $by_status ON $tasks (queue, name, status) WHERE place != 'leased';
CREATE INDEX $wakes ON $tasks (place, wake_at) WHERE wake_at IS NOT NULL;
CREATE UNIQUE INDEX $holders ON $tasks (unique_key) WHERE unique_key IS NOT NULL AND place != 'final';

-- See insert_buffer.py. Its seqs continue from the one in $meta.
CREATE TABLE $insert_buffer (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL, name TEXT NOT NULL, queue TEXT NOT NULL,
    priority INTEGER NOT NULL, created_at INTEGER NOT NULL, max_attempts INTEGER, keep INTEGER, digest TEXT,
    origin INTEGER NOT NULL, spec BLOB NOT NULL, payload BLOB NOT NULL
) WITHOUT ROWID;

-- The next three tables index tasks by their places, and indexes.py keeps them in step with $tasks. They are not
-- real indexes because SQLite builds one of those in a single step, however large the table.
-- `rank` is the priority, negated, so that every column sorts upwards. `size` is that of the payload.

-- The ready tasks. `cost` is text because a claim reads these rows as JSON, in which SQLite rounds numbers.
-- `permit_costs` maps the keys of the limits of a wanted permit to its cost.
CREATE TABLE $members (
    group_key TEXT NOT NULL, rank INTEGER NOT NULL, run_at INTEGER NOT NULL, seq INTEGER NOT NULL,
    size INTEGER NOT NULL, expires_at INTEGER, cost TEXT NOT NULL DEFAULT '1', permit_costs TEXT,
    PRIMARY KEY (group_key, rank, run_at, seq)
) WITHOUT ROWID;

-- The timers that have no order key, by the groups that they will join.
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

-- Each group that has a member, with the position of its head. `waits_at` is the key of a limit.
CREATE TABLE $groups (
    key TEXT PRIMARY KEY, queue TEXT NOT NULL, name TEXT NOT NULL,
    rank INTEGER NOT NULL, fair_hash INTEGER NOT NULL, run_at INTEGER NOT NULL, seq INTEGER NOT NULL,
    waits_at TEXT, closed INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX $open ON $groups (rank, fair_hash, run_at, seq, queue, name, closed) WHERE closed = 0;
CREATE INDEX $by_lane ON $groups (closed, name, queue, rank, fair_hash, run_at, seq);
CREATE INDEX $waiters ON $groups (waits_at, rank, fair_hash, run_at, seq) WHERE waits_at IS NOT NULL;
CREATE INDEX $closed_waiters ON $groups (waits_at, rank, fair_hash, run_at, seq) WHERE closed = 1;

-- A position belongs to the task with that seq, or to its cancelled lease.
CREATE TABLE $lines (
    line TEXT NOT NULL, position INTEGER NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (line, position, seq)
) WITHOUT ROWID;

CREATE TABLE $shares (key TEXT PRIMARY KEY, fair_hash INTEGER NOT NULL, weight REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX $shares_by_hash ON $shares (fair_hash);

CREATE TABLE $subscriptions (id TEXT PRIMARY KEY, asked_at INTEGER NOT NULL, cursors TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX $subscription_times ON $subscriptions (asked_at);
-- The names and queues are kept apart, since they can be long and never change.
CREATE TABLE $subscribed_lanes (subscription TEXT PRIMARY KEY, lanes TEXT NOT NULL);

-- Every lane that has ever held a task. It counts its tasks by status, and its timers, and keeps running totals.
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

CREATE TABLE $pauses (queue TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (queue, name)) WITHOUT ROWID;

-- Each task's history.
CREATE TABLE $entries (
    task TEXT NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL, kind TEXT NOT NULL,
    attempt INTEGER NOT NULL, worker TEXT, started_at INTEGER, token TEXT, data BLOB,
    PRIMARY KEY (task, position)
);

-- `task` is a seq, so that the steps of the tasks that run together are stored together.
CREATE TABLE $steps (
    task INTEGER NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL,
    info BLOB NOT NULL, aliases BLOB NOT NULL, value BLOB NOT NULL
);
CREATE UNIQUE INDEX $steps_by_name ON $steps (task, name);
CREATE INDEX $steps_in_order ON $steps (task, position, name);

-- `task` is a task's id, or '' for a channel. See `Log` in logs.py.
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

-- The blocked tasks that wait for an entry after a position.
CREATE TABLE $channel_waiters (
    channel TEXT NOT NULL, position INTEGER NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (channel, position, seq)
) WITHOUT ROWID;

CREATE TABLE $links (child TEXT PRIMARY KEY, parent TEXT NOT NULL, depth INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX $links_by_parent ON $links (parent, child);

CREATE TABLE $labels (label TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (label, seq)) WITHOUT ROWID;

-- See zone_map.py.
CREATE TABLE $zone_map (lowest_seq INTEGER PRIMARY KEY, earliest INTEGER NOT NULL, latest INTEGER NOT NULL);

-- `child` is a seq, so that a parent's edges sort in enqueue order. `parent` is an id, because an import may bring
-- it later. `gathered` tells an edge that a running task added from one that `after` declared.
CREATE TABLE $edges (
    child INTEGER NOT NULL, parent TEXT NOT NULL, gathered INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (child, parent)
) WITHOUT ROWID;
CREATE INDEX $edges_by_parent ON $edges (parent, state);

-- Parents whose status has changed, and whose edges may not show it yet.
CREATE TABLE $marked_parents (position INTEGER PRIMARY KEY, parent TEXT NOT NULL UNIQUE);

-- At `wake_at` maintenance deletes the limit if it is unused. At `review_at` a claim reviews its waiters.
CREATE TABLE $limits (
    key TEXT PRIMARY KEY, concurrency INTEGER NOT NULL, rate REAL NOT NULL, per INTEGER NOT NULL,
    burst REAL NOT NULL, used INTEGER NOT NULL, tokens REAL NOT NULL, at INTEGER NOT NULL,
    held_until INTEGER NOT NULL, users INTEGER NOT NULL, wake_at INTEGER,
    override TEXT NOT NULL DEFAULT '', declared TEXT NOT NULL DEFAULT '', cursors TEXT NOT NULL DEFAULT '',
    review_at INTEGER
) WITHOUT ROWID;
CREATE INDEX $limit_wakes ON $limits (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX $limit_reviews ON $limits (review_at) WHERE review_at IS NOT NULL;

-- Claims on tasks that were cancelled while they ran. `slots` lists the limits that each still occupies, and
-- `spots` its rows in $lines.
CREATE TABLE $cancelled_leases (
    task TEXT PRIMARY KEY, token TEXT NOT NULL, lease INTEGER NOT NULL, wake_at INTEGER NOT NULL,
    unique_key TEXT, slots BLOB NOT NULL, spots BLOB
) WITHOUT ROWID;
CREATE INDEX $cancelled_lease_wakes ON $cancelled_leases (wake_at);
CREATE INDEX $cancelled_lease_holders ON $cancelled_leases (unique_key) WHERE unique_key IS NOT NULL;

CREATE TABLE $receipts (key TEXT PRIMARY KEY, wake_at INTEGER NOT NULL, value BLOB NOT NULL);
CREATE INDEX $receipt_wakes ON $receipts (wake_at);

-- What recognizes a resent enqueue or completion of a task that has been deleted. Under short retention these
-- outnumber the tasks, and as receipts they would take over twice the space.
CREATE TABLE $deleted_tasks (
    wake_at INTEGER NOT NULL, seq INTEGER NOT NULL, id TEXT NOT NULL, origin INTEGER, token TEXT,
    PRIMARY KEY (wake_at, seq)
) WITHOUT ROWID;
CREATE INDEX $deleted_by_id ON $deleted_tasks (id);

CREATE TABLE $key_values (
    kind TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, at INTEGER NOT NULL,
    wake_at INTEGER NOT NULL, value BLOB NOT NULL, due_at INTEGER,
    PRIMARY KEY (kind, name)
);
CREATE INDEX $key_value_wakes ON $key_values (wake_at);
CREATE INDEX $key_value_dues ON $key_values (kind, due_at, name) WHERE due_at IS NOT NULL;
