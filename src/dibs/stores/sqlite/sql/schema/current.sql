-- The tables of a new namespace. "$" stands for its prefix, and core/records.py explains most columns.
-- Every change here needs a step in migrations.py.

-- One row. `version` is the oldest client that may use the namespace. The last two columns say how far an
-- unfinished migration has come.
CREATE TABLE $meta (
    version INTEGER NOT NULL,
    seq INTEGER NOT NULL DEFAULT 0,
    fence INTEGER NOT NULL DEFAULT 0,
    notifications INTEGER NOT NULL DEFAULT 0,
    cancels INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 1,
    migration_step INTEGER NOT NULL DEFAULT 0,
    migration_position INTEGER NOT NULL DEFAULT 0
);
INSERT INTO $meta (version, revision) VALUES (2, 2);

-- The large columns come late, so that reading the earlier ones never follows an overflow page. A migration
-- can only add a column at the end, so read `plain` only if the payload is small or is needed anyway.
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
    plain INTEGER NOT NULL DEFAULT 1,  -- see core/fast_paths.py
    fair TEXT,
    fair_hash INTEGER NOT NULL DEFAULT 0,
    order_key TEXT,
    order_skips_dead INTEGER NOT NULL DEFAULT 0,
    debounce_key TEXT,
    order_position INTEGER,
    debounce_position INTEGER
);
CREATE UNIQUE INDEX $by_id ON $tasks (id);
-- Running tasks are few and soon move on, so they are listed from their leases instead.
CREATE INDEX $by_status ON $tasks (queue, name, status) WHERE place != 'leased';
CREATE INDEX $ready ON $tasks (queue, name, priority DESC, run_at) WHERE place = 'ready';
CREATE INDEX $wakes ON $tasks (place, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX $gated ON $tasks (gate, queue, name, place, priority DESC, run_at) WHERE gate IS NOT NULL;
CREATE UNIQUE INDEX $holders ON $tasks (unique_key) WHERE unique_key IS NOT NULL AND place != 'final';

-- See insert_buffer.py. Its seqs continue from the one in $meta.
CREATE TABLE $insert_buffer (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL, name TEXT NOT NULL, queue TEXT NOT NULL,
    priority INTEGER NOT NULL, created_at INTEGER NOT NULL, max_attempts INTEGER, keep INTEGER, digest TEXT,
    origin INTEGER NOT NULL, spec BLOB NOT NULL, payload BLOB NOT NULL
) WITHOUT ROWID;

CREATE TABLE $lanes (name TEXT NOT NULL, queue TEXT NOT NULL, PRIMARY KEY (name, queue)) WITHOUT ROWID;

-- `counter` is a status, 'timer', or '+' and the name of a running total.
CREATE TABLE $counts (
    queue TEXT NOT NULL, name TEXT NOT NULL, counter TEXT NOT NULL, amount INTEGER NOT NULL,
    PRIMARY KEY (queue, name, counter)
) WITHOUT ROWID;

CREATE TABLE $pauses (queue TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (queue, name)) WITHOUT ROWID;

-- Each task's history.
CREATE TABLE $entries (
    task TEXT NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL, kind TEXT NOT NULL,
    attempt INTEGER NOT NULL, worker TEXT, started_at INTEGER, token TEXT, data BLOB,
    PRIMARY KEY (task, position)
);

CREATE TABLE $steps (
    task TEXT NOT NULL, name TEXT NOT NULL, at INTEGER NOT NULL, aliases BLOB NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (task, name)
);

-- `gathered` tells an edge that a running task added from one that `after` declared.
CREATE TABLE $edges (
    child TEXT NOT NULL, parent TEXT NOT NULL, gathered INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (child, parent)
) WITHOUT ROWID;
CREATE INDEX $edges_out ON $edges (parent, state);

-- Parents whose status has changed, and whose edges may not show it yet.
CREATE TABLE $marked_parents (position INTEGER PRIMARY KEY, parent TEXT NOT NULL UNIQUE);

CREATE TABLE $limits (
    key TEXT PRIMARY KEY, concurrency INTEGER NOT NULL, rate REAL NOT NULL, per INTEGER NOT NULL,
    burst REAL NOT NULL, used INTEGER NOT NULL, tokens REAL NOT NULL, at INTEGER NOT NULL,
    held_until INTEGER NOT NULL, users INTEGER NOT NULL, wake_at INTEGER, override BLOB, declared BLOB
) WITHOUT ROWID;
CREATE INDEX $limit_wakes ON $limits (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE $shares (key TEXT PRIMARY KEY, fair_hash INTEGER NOT NULL, weight REAL NOT NULL) WITHOUT ROWID;

-- Claims on tasks that were cancelled while they ran. `slots` lists the limits that each still occupies.
CREATE TABLE $cancelled_leases (
    task TEXT PRIMARY KEY, token TEXT NOT NULL, lease INTEGER NOT NULL, wake_at INTEGER NOT NULL,
    unique_key TEXT, slots BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX $cancelled_lease_wakes ON $cancelled_leases (wake_at);
CREATE INDEX $cancelled_lease_holders ON $cancelled_leases (unique_key) WHERE unique_key IS NOT NULL;

CREATE TABLE $receipts (key TEXT PRIMARY KEY, wake_at INTEGER NOT NULL, value BLOB NOT NULL);
CREATE INDEX $receipt_wakes ON $receipts (wake_at);

CREATE TABLE $key_values (
    kind TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, at INTEGER NOT NULL,
    wake_at INTEGER NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE INDEX $key_value_wakes ON $key_values (wake_at);
