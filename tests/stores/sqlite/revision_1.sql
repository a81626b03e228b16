-- The tables of revision 1, for the tests of its migration.

CREATE TABLE $meta (
    version INTEGER NOT NULL,
    seq INTEGER NOT NULL DEFAULT 0,
    fence INTEGER NOT NULL DEFAULT 0,
    hints INTEGER NOT NULL DEFAULT 0,
    cancels INTEGER NOT NULL DEFAULT 0
);
INSERT INTO $meta (version) VALUES (0);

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
    tolerant INTEGER NOT NULL DEFAULT 0,
    open_edges INTEGER NOT NULL DEFAULT 0,
    failed_edges INTEGER NOT NULL DEFAULT 0,
    awaits TEXT,
    stopped_by TEXT,
    uniq TEXT,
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
    payload BLOB NOT NULL
);
CREATE UNIQUE INDEX $by_id ON $tasks (id);
CREATE INDEX $by_status ON $tasks (queue, name, status) WHERE place != 'leased';
CREATE INDEX $ready ON $tasks (queue, name, priority DESC, run_at) WHERE place = 'ready';
CREATE INDEX $wakes ON $tasks (place, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX $gated ON $tasks (gate, queue, name, place, priority DESC, run_at) WHERE gate IS NOT NULL;
CREATE UNIQUE INDEX $holders ON $tasks (uniq) WHERE uniq IS NOT NULL AND place != 'final';

CREATE TABLE $tail (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL, name TEXT NOT NULL, queue TEXT NOT NULL,
    priority INTEGER NOT NULL, at INTEGER NOT NULL, max_attempts INTEGER, keep INTEGER, digest TEXT,
    origin INTEGER NOT NULL, cost REAL NOT NULL, spec BLOB NOT NULL, payload BLOB NOT NULL
) WITHOUT ROWID;

CREATE TABLE $lanes (name TEXT NOT NULL, queue TEXT NOT NULL, PRIMARY KEY (name, queue)) WITHOUT ROWID;

CREATE TABLE $counts (
    queue TEXT NOT NULL, name TEXT NOT NULL, what TEXT NOT NULL, n INTEGER NOT NULL,
    PRIMARY KEY (queue, name, what)
) WITHOUT ROWID;

CREATE TABLE $pauses (queue TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (queue, name)) WITHOUT ROWID;

CREATE TABLE $entries (
    task TEXT NOT NULL, n INTEGER NOT NULL, at INTEGER NOT NULL, kind TEXT NOT NULL,
    attempt INTEGER NOT NULL, worker TEXT, started_at INTEGER, token TEXT, data BLOB,
    PRIMARY KEY (task, n)
);

CREATE TABLE $steps (
    task TEXT NOT NULL, name TEXT NOT NULL, at INTEGER NOT NULL, aliases BLOB NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (task, name)
);

CREATE TABLE $edges (
    child TEXT NOT NULL, parent TEXT NOT NULL, gathered INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (child, parent)
) WITHOUT ROWID;
CREATE INDEX $edges_out ON $edges (parent, state);

CREATE TABLE $marked (n INTEGER PRIMARY KEY, parent TEXT NOT NULL UNIQUE);

CREATE TABLE $limits (
    key TEXT PRIMARY KEY, concurrency INTEGER NOT NULL, rate REAL NOT NULL, per INTEGER NOT NULL,
    burst REAL NOT NULL, used INTEGER NOT NULL, tokens REAL NOT NULL, at INTEGER NOT NULL,
    held_until INTEGER NOT NULL, users INTEGER NOT NULL, wake_at INTEGER
) WITHOUT ROWID;
CREATE INDEX $limit_wakes ON $limits (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE $ghosts (
    task TEXT PRIMARY KEY, token TEXT NOT NULL, lease INTEGER NOT NULL, wake_at INTEGER NOT NULL,
    uniq TEXT, slots BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX $ghost_wakes ON $ghosts (wake_at);
CREATE INDEX $ghost_holders ON $ghosts (uniq) WHERE uniq IS NOT NULL;

CREATE TABLE $receipts (key TEXT PRIMARY KEY, wake_at INTEGER NOT NULL, value BLOB NOT NULL);
CREATE INDEX $receipt_wakes ON $receipts (wake_at);

CREATE TABLE $cells (
    kind TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, at INTEGER NOT NULL,
    wake_at INTEGER NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE INDEX $cell_wakes ON $cells (wake_at);
