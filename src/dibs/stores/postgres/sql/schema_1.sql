-- "@name" stands for that object of the namespace, and "@@name" for the same without its schema.
-- records.py says what the columns mean.

CREATE TABLE @meta (version int NOT NULL, cancels bigint NOT NULL DEFAULT 0);
INSERT INTO @meta VALUES (1);

-- Sequences, because nobody ever waits for one.
CREATE SEQUENCE @seq;
CREATE SEQUENCE @fence;
CREATE SEQUENCE @armed MINVALUE 0;
SELECT setval('@armed', 0);

-- One more place than the contract's: 'arriving', for a task that is stored but not yet admitted.
-- Indexed columns come first, since every update walks the row to each of them.
CREATE TABLE @tasks (
    seq bigint NOT NULL,
    priority bigint NOT NULL,
    run_at bigint NOT NULL,
    wake_at bigint,
    id text COLLATE "C" PRIMARY KEY WITH (deduplicate_items = off),
    name text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    status text COLLATE "C" NOT NULL,
    place text COLLATE "C" NOT NULL,
    gate text COLLATE "C",
    uniq text COLLATE "C",
    created_at bigint NOT NULL,
    fence bigint NOT NULL DEFAULT 0,
    lease bigint NOT NULL DEFAULT 0,
    origin bigint NOT NULL,
    cost float8 NOT NULL,
    attempts int NOT NULL DEFAULT 0,
    claims int NOT NULL DEFAULT 0,
    open_edges int NOT NULL DEFAULT 0,
    failed_edges int NOT NULL DEFAULT 0,
    started_at bigint,
    finished_at bigint,
    max_attempts bigint,
    keep bigint,
    expires bigint,
    runs_after_failure bool NOT NULL,
    suspect bool NOT NULL DEFAULT false,
    replayed bool NOT NULL DEFAULT false,
    worker text,
    token text,
    digest text,
    awaits text,
    stopped_by text,
    parents text[],
    limits jsonb,
    progress bytea,
    error bytea,
    spec bytea NOT NULL,
    result bytea,
    payload bytea NOT NULL
) WITH (
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000,
    vacuum_index_cleanup = on, vacuum_truncate = off
);
-- Each is partial, so that a query can use only the one whose condition it states.
-- The first is on `shelf` of reads.sql, since a number is compared much more quickly than three texts.
CREATE INDEX @@by_status ON @tasks (hashtextextended(status, hashtextextended(name, hashtext(queue))), seq)
WITH (deduplicate_items = off) WHERE seq > 0;
CREATE INDEX @@ready ON @tasks (queue, name, (-priority), run_at, seq) WITH (deduplicate_items = off)
WHERE place = 'ready';
CREATE INDEX @@wakes ON @tasks (place, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX @@gated ON @tasks (gate, queue, name, place, (-priority), run_at, seq) WHERE gate IS NOT NULL;
CREATE UNIQUE INDEX @@holders ON @tasks (uniq) WHERE uniq IS NOT NULL AND place <> 'final';

-- Not unique, or a new lane in an open transaction would hold up everyone else who names it.
CREATE TABLE @lanes (queue text COLLATE "C" NOT NULL, name text COLLATE "C" NOT NULL);

-- A figure is the sum of its rows. `what` is a status, 'timer', or a tally behind a '+'.
CREATE TABLE @counts (
    n bigint NOT NULL, loose bool NOT NULL,
    queue text COLLATE "C" NOT NULL, name text COLLATE "C" NOT NULL, what text COLLATE "C" NOT NULL
) WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
CREATE INDEX @@counters ON @counts (loose, queue, name, what);

CREATE TABLE @pauses (queue text COLLATE "C", name text COLLATE "C", PRIMARY KEY (queue, name));

CREATE TABLE @entries (
    n bigint, at bigint NOT NULL, started_at bigint, attempt int NOT NULL,
    task text COLLATE "C", kind text NOT NULL, worker text, token text, data bytea,
    PRIMARY KEY (task, n)
);

CREATE TABLE @steps (
    at bigint NOT NULL, task text COLLATE "C", name text COLLATE "C", aliases jsonb NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (task, name)
);

-- `state` is 'open', 'ok' or 'failed'; or 'new' while the child is arriving, just to keep the parent.
CREATE TABLE @edges (
    child text COLLATE "C", parent text COLLATE "C", gathered bool NOT NULL, state text COLLATE "C" NOT NULL,
    PRIMARY KEY (child, parent)
);
CREATE INDEX @@edges_out ON @edges (parent, state) WHERE state <> '';

CREATE TABLE @marked (n bigint PRIMARY KEY, parent text COLLATE "C" NOT NULL UNIQUE);

CREATE TABLE @limits (
    concurrency bigint NOT NULL, rate float8 NOT NULL, per bigint NOT NULL, burst float8 NOT NULL,
    used bigint NOT NULL, tokens float8 NOT NULL, at bigint NOT NULL, held_until bigint NOT NULL,
    users bigint NOT NULL, wake_at bigint, key text COLLATE "C" PRIMARY KEY
) WITH (fillfactor = 70);
CREATE INDEX @@limit_wakes ON @limits (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE @cancelled_leases (
    lease bigint NOT NULL, wake_at bigint NOT NULL, task text COLLATE "C" PRIMARY KEY, token text NOT NULL,
    uniq text COLLATE "C", limits jsonb
);
CREATE INDEX @@cancelled_lease_wakes ON @cancelled_leases (wake_at);
CREATE INDEX @@cancelled_lease_holders ON @cancelled_leases (uniq) WHERE uniq IS NOT NULL;

CREATE TABLE @receipts (wake_at bigint NOT NULL, key text COLLATE "C" PRIMARY KEY, value text NOT NULL);
ALTER TABLE @receipts ALTER value SET STORAGE EXTERNAL;
CREATE INDEX @@receipt_wakes ON @receipts (wake_at);

CREATE TABLE @key_values (
    version bigint NOT NULL, at bigint NOT NULL, wake_at bigint NOT NULL,
    kind text COLLATE "C", name text COLLATE "C", value bytea NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE INDEX @@key_value_wakes ON @key_values (wake_at);
