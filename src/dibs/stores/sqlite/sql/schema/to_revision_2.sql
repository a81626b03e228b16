-- The first step from revision 1 to 2. It touches only tables that stay small, and the text of the schema.

ALTER TABLE $meta RENAME COLUMN hints TO notifications;
ALTER TABLE $meta ADD COLUMN revision INTEGER NOT NULL DEFAULT 1;
ALTER TABLE $meta ADD COLUMN migration_step INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $meta ADD COLUMN migration_position INTEGER NOT NULL DEFAULT 0;

ALTER TABLE $tasks RENAME COLUMN tolerant TO runs_after_failure;
ALTER TABLE $tasks RENAME COLUMN uniq TO unique_key;
-- Most tasks are plain, so with this default the next step has few rows to rewrite.
ALTER TABLE $tasks ADD COLUMN plain INTEGER NOT NULL DEFAULT 1;
ALTER TABLE $tasks ADD COLUMN fair TEXT;
ALTER TABLE $tasks ADD COLUMN fair_hash INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $tasks ADD COLUMN order_key TEXT;
ALTER TABLE $tasks ADD COLUMN order_skips_dead INTEGER NOT NULL DEFAULT 0;
ALTER TABLE $tasks ADD COLUMN debounce_key TEXT;
ALTER TABLE $tasks ADD COLUMN order_position INTEGER;
ALTER TABLE $tasks ADD COLUMN debounce_position INTEGER;

ALTER TABLE $limits ADD COLUMN override BLOB;
ALTER TABLE $limits ADD COLUMN declared BLOB;
CREATE TABLE $shares (key TEXT PRIMARY KEY, fair_hash INTEGER NOT NULL, weight REAL NOT NULL) WITHOUT ROWID;

ALTER TABLE $counts RENAME COLUMN what TO counter;
ALTER TABLE $counts RENAME COLUMN n TO amount;
ALTER TABLE $entries RENAME COLUMN n TO position;
ALTER TABLE $marked RENAME TO $marked_parents;
ALTER TABLE $marked_parents RENAME COLUMN n TO position;

-- SQLite cannot rename an index.
DROP INDEX $ghost_wakes;
DROP INDEX $ghost_holders;
ALTER TABLE $ghosts RENAME TO $cancelled_leases;
ALTER TABLE $cancelled_leases RENAME COLUMN uniq TO unique_key;
CREATE INDEX $cancelled_lease_wakes ON $cancelled_leases (wake_at);
CREATE INDEX $cancelled_lease_holders ON $cancelled_leases (unique_key) WHERE unique_key IS NOT NULL;

DROP INDEX $cell_wakes;
ALTER TABLE $cells RENAME TO $key_values;
CREATE INDEX $key_value_wakes ON $key_values (wake_at);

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
INSERT INTO $counts (queue, name, counter, amount) SELECT queue, name, 'queued', 1 FROM $tail WHERE true
ON CONFLICT (queue, name, counter) DO UPDATE SET amount = amount + 1;
UPDATE $meta SET
    seq = seq + (SELECT count(*) FROM $tail), notifications = notifications + (SELECT count(*) FROM $tail);
-- Every read and write of revision 1 begins with this table, so from here on its idle clients get an error.
DROP TABLE $tail;
CREATE TABLE $insert_buffer (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL, name TEXT NOT NULL, queue TEXT NOT NULL,
    priority INTEGER NOT NULL, created_at INTEGER NOT NULL, max_attempts INTEGER, keep INTEGER, digest TEXT,
    origin INTEGER NOT NULL, spec BLOB NOT NULL, payload BLOB NOT NULL
) WITHOUT ROWID;
