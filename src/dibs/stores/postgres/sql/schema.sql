-- The tables of a new namespace. migrations.sql must bring an older one to exactly the same state.
-- core/records.py says what the columns mean, and scripts.py what "@" does.

-- `version` is the oldest client. The last three columns say how far the next migration has come.
CREATE TABLE @meta (
    version int NOT NULL, cancels bigint NOT NULL DEFAULT 0, revision int NOT NULL,
    step int NOT NULL DEFAULT 0, position text, done bigint NOT NULL DEFAULT 0
);
ALTER TABLE @meta REPLICA IDENTITY FULL; -- Logical replication needs this of a table with no primary key.
INSERT INTO @meta (version, revision) VALUES (2, 2);

-- These are sequences because nobody ever waits for one. The last is used as a flag: see `send_notification`.
CREATE SEQUENCE @seq;
CREATE SEQUENCE @fence;
CREATE SEQUENCE @wants_notification MINVALUE 0;
SELECT setval('@wants_notification', 0);

-- Returns what an index holds in place of a text: the text, or if it is long, its start and a hash of it all.
-- An index entry has room for about 2,700 bytes. Indexes depend on this function, so it belongs to the schema
-- and to no function set.
CREATE FUNCTION @index_key(_text text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN length(_text) <= 200 THEN _text
        ELSE left(_text, 200) || encode(sha256(replace(_text, chr(92), chr(92) || chr(92))::bytea), 'hex')
    END COLLATE "C"
$$;

-- Returns what tells a task's group from the others in its lane: a hash of its key `_fair` and of the keys of
-- its `_limits`, or 0 if it has neither. Stored rows depend on this function too.
CREATE FUNCTION @group_id(_fair text, _limits jsonb) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _keys jsonb := jsonb_path_query_array(coalesce(nullif(_limits, 'null'), '[]'), '$[*][0]');
BEGIN
    IF _fair IS NULL AND _keys->0 IS NULL THEN
        RETURN 0;
    ELSIF _keys->1 IS NOT NULL THEN
        _keys := (SELECT jsonb_agg(k ORDER BY k COLLATE "C") FROM jsonb_array_elements_text(_keys) k);
    END IF;
    RETURN ('x' || encode(sha256(convert_to(jsonb_build_array(_fair, _keys)::text, 'UTF8')), 'hex'))
        ::bit(64)::bigint;
END $$;

-- There is one more place than the contract has: 'arriving', for a task that is stored but not yet admitted.
-- Indexed columns come first, because every update has to walk the row as far as each of them.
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
    payload bytea NOT NULL,
    order_skips_dead bool NOT NULL DEFAULT false,
    group_id bigint NOT NULL DEFAULT 0, -- from the function of that name
    fair_hash bigint NOT NULL DEFAULT 0,
    order_position bigint,
    debounce_position bigint,
    fair text COLLATE "C",
    order_key text COLLATE "C",
    debounce text COLLATE "C",
    may_have_steps bool NOT NULL DEFAULT false, -- as of its latest claim, or from an import or an operator
    cancels_spawned bool NOT NULL DEFAULT false,
    spawned_by text COLLATE "C",
    labels jsonb,
    on_failure jsonb,
    wait jsonb,
    wanted jsonb,
    permits jsonb
) WITH (
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000,
    vacuum_index_cleanup = on, vacuum_truncate = off
);
-- Each index is partial, so that a query can use only the one whose condition it states.
-- The first is on `status_hash` of reads.sql, because a number is compared more quickly than three texts.
CREATE INDEX @@by_status ON @tasks (hashtextextended(status, hashtextextended(name, hashtext(queue))), seq)
WITH (deduplicate_items = off) WHERE seq > 0;
CREATE INDEX @@ready ON @tasks (queue, name, group_id, (-priority), run_at, seq)
WITH (deduplicate_items = off) WHERE place = 'ready';
CREATE INDEX @@wakes ON @tasks (place, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX @@backlogs ON @tasks (@index_key(gate) COLLATE "C", (-priority), run_at, seq)
WHERE gate IS NOT NULL;
CREATE UNIQUE INDEX @@holders ON @tasks (@index_key(uniq) COLLATE "C")
WHERE uniq IS NOT NULL AND place <> 'final';

-- A lane's figures are the sums of its rows, in which null stands for zero. If a lane had only one row, an
-- open transaction would hold up everyone else who uses the lane. A transaction that may not update shared
-- rows adds `unmerged` ones, which `merge_counts` adds up later. The counts are of tasks in each status, of
-- timers, and then the tallies.
CREATE TABLE @lane_counts (
    unmerged bool NOT NULL, queue text COLLATE "C" NOT NULL, name text COLLATE "C" NOT NULL,
    waiting bigint, queued bigint, running bigint, retry_scheduled bigint, completed bigint,
    dead_letter bigint, cancelled bigint, upstream_failed bigint, timer bigint, total_started bigint,
    total_wait_time bigint, total_completed bigint, total_run_time bigint, total_retried bigint,
    total_dead_letter bigint, total_recovered bigint, total_stale bigint, total_run_le_0 bigint,
    total_run_le_1 bigint, total_run_le_2 bigint, total_run_le_3 bigint, total_run_le_4 bigint,
    total_run_le_5 bigint, total_run_le_6 bigint
) WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
CREATE INDEX @@lane_count_rows ON @lane_counts (unmerged, queue, name);
ALTER TABLE @lane_counts REPLICA IDENTITY FULL;

-- The latest generation, with the start of the one before: see generations.sql. The next may begin once the
-- fence has reached `due_fence`. `few_heads` says that nearly all rows of `heads` are dead, and `busy` that
-- it was claims that ended the generation before.
CREATE TABLE @generations (
    number bigint, began_at bigint, first_seq bigint, due_fence bigint,
    last_number bigint, last_began_at bigint, last_first_seq bigint,
    least_wake bigint, least_seq bigint, least_head bigint, least_limit bigint, few_heads bool, busy bool
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = off);
CREATE INDEX @@generation_numbers ON @generations (number);
ALTER TABLE @generations REPLICA IDENTITY FULL;
CREATE SEQUENCE @generation_turn;

-- The heads of groups: see groups.sql. `rank` is minus the priority, and `waits_at` the key of a limit.
CREATE TABLE @heads (
    rank bigint NOT NULL, fair_hash bigint NOT NULL, run_at bigint NOT NULL, seq bigint NOT NULL,
    group_id bigint NOT NULL, closed bool NOT NULL DEFAULT false,
    queue text COLLATE "C" NOT NULL, name text COLLATE "C" NOT NULL, waits_at text COLLATE "C",
    fair text COLLATE "C", limit_keys text[] COLLATE "C", generation bigint NOT NULL
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = off,
    vacuum_index_cleanup = on
);
CREATE INDEX @@heads_by_group ON @heads (queue, name, group_id, generation);
CREATE INDEX @@heads_by_generation ON @heads (generation) WHERE generation >= 0;
CREATE INDEX @@open_heads ON @heads (rank, fair_hash, run_at, seq) WHERE NOT closed;
CREATE INDEX @@open_heads_by_lane ON @heads (name, queue, rank, fair_hash, run_at, seq) WHERE NOT closed;
CREATE INDEX @@waiters ON @heads (@index_key(waits_at) COLLATE "C", rank, fair_hash, run_at, seq, generation)
WHERE waits_at IS NOT NULL;
ALTER TABLE @heads REPLICA IDENTITY FULL;

-- Claims that overlap do not wait for each other, so a subscription may have several rows in these two.
CREATE TABLE @subscriptions (
    asked_at bigint NOT NULL, id text COLLATE "C" NOT NULL, names jsonb, queues jsonb,
    row_id uuid PRIMARY KEY DEFAULT gen_random_uuid()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = off);
CREATE INDEX @@subscription_ids ON @subscriptions (id);
CREATE INDEX @@subscription_times ON @subscriptions (asked_at);

-- `n` is minus the time at which the row was made. The index is read backwards, because of equal entries that
-- gives the newest version first, however many dead ones there are.
CREATE TABLE @cursors (n bigint NOT NULL, subscription text COLLATE "C" NOT NULL, cursors bigint[] NOT NULL)
WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
CREATE INDEX @@cursor_rows ON @cursors (subscription, n);
ALTER TABLE @cursors REPLICA IDENTITY FULL;

CREATE TABLE @shares (weight float8 NOT NULL, key text COLLATE "C" NOT NULL);
CREATE UNIQUE INDEX @@share_keys ON @shares (@index_key(key) COLLATE "C");
ALTER TABLE @shares REPLICA IDENTITY FULL;

-- Always empty: see `wait_for_keys`.
CREATE UNLOGGED TABLE @locks (key bigint PRIMARY KEY)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);

CREATE TABLE @pauses (queue text COLLATE "C", name text COLLATE "C", PRIMARY KEY (queue, name));

CREATE TABLE @entries (
    n bigint, at bigint NOT NULL, started_at bigint, attempt int NOT NULL,
    task text COLLATE "C", kind text NOT NULL, worker text, token text, data bytea,
    PRIMARY KEY (task, n)
);

-- A step from format 1 has no `position`, and its time serves.
CREATE TABLE @steps (
    at bigint NOT NULL, task text COLLATE "C", name text COLLATE "C", aliases jsonb NOT NULL,
    value bytea NOT NULL, position bigint, info bytea NOT NULL DEFAULT '',
    PRIMARY KEY (task, name)
);
CREATE INDEX @@step_positions ON @steps (task, coalesce(position, at), name);

-- `label` is the `index_key` of one of the task's labels.
CREATE TABLE @labels (
    seq bigint, label text COLLATE "C", task text COLLATE "C" NOT NULL, PRIMARY KEY (label, seq)
);

-- The zone map: see zone_map.sql. A row that counts deleted tasks has no times.
CREATE TABLE @seq_blocks (
    block bigint NOT NULL, earliest bigint, latest bigint, tasks bigint NOT NULL,
    unmerged bool NOT NULL DEFAULT true
) WITH (
    fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500,
    vacuum_truncate = off, vacuum_index_cleanup = on
);
CREATE INDEX @@block_rows ON @seq_blocks (block);
CREATE INDEX @@unmerged_block_rows ON @seq_blocks (block) WHERE unmerged;
ALTER TABLE @seq_blocks REPLICA IDENTITY FULL;

-- `state` is 'open', 'ok' or 'failed'; or 'new' while the child is arriving, so that the parent is kept.
CREATE TABLE @edges (
    child text COLLATE "C", parent text COLLATE "C", gathered bool NOT NULL, state text COLLATE "C" NOT NULL,
    seq bigint NOT NULL DEFAULT 0, -- of the child
    PRIMARY KEY (child, parent)
);
CREATE INDEX @@edges_out ON @edges (parent, state, seq) WHERE state <> '';

-- Parents whose status has changed, and whose edges `settle_edges` has yet to update.
-- A parent may have several rows, so that no call waits to add one.
CREATE TABLE @marked (n bigint PRIMARY KEY, parent text COLLATE "C" NOT NULL);

-- The members of order lines and debounce lines: tasks, and the cancelled leases that have their positions.
CREATE TABLE @lines (
    line_position bigint, seq bigint, line text COLLATE "C", task text COLLATE "C" NOT NULL,
    PRIMARY KEY (line, line_position, seq)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000, vacuum_index_cleanup = on);

-- Payloads that pending tasks have yet to take: see debounce.sql.
CREATE TABLE @replacements (
    n bigint PRIMARY KEY, at bigint NOT NULL, due bigint NOT NULL, max_wait bigint NOT NULL,
    line text COLLATE "C" NOT NULL, task text COLLATE "C" NOT NULL, inserts jsonb NOT NULL
);
CREATE INDEX @@replacement_lines ON @replacements (line);

-- Returns a number for the group that a timer would join. timers.sql explains it and the index.
CREATE FUNCTION @timer_group(_queue text, _name text, _group_id bigint, _order_key text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _order_key IS NOT NULL THEN 0
        ELSE hashtextextended(_name, hashtextextended(_queue, _group_id)) & 4611686018427387903 | 1
    END
$$;
CREATE INDEX @@timers ON @tasks (
    @timer_group(queue, name, group_id, order_key), (CASE WHEN order_key IS NULL THEN -priority ELSE 0 END),
    wake_at, seq
) WHERE place = 'timer';
CREATE SEQUENCE @timer_cursor MINVALUE 0;

-- A limit is deleted at `wake_at` if it is idle, and reviewed at `review_at`. `has_waiters` and `has_backlog`
-- may stay true until the next review. turns.sql describes `cursors`, and limits.sql `unused`.
CREATE TABLE @limits (
    concurrency bigint NOT NULL, rate float8 NOT NULL, per bigint NOT NULL, burst float8 NOT NULL,
    used bigint NOT NULL, tokens float8 NOT NULL, at bigint NOT NULL, held_until bigint NOT NULL,
    users bigint NOT NULL, wake_at bigint, key text COLLATE "C" NOT NULL, review_at bigint,
    has_waiters bool NOT NULL DEFAULT false, has_backlog bool NOT NULL DEFAULT false,
    cursors bigint[] NOT NULL DEFAULT '{}', override jsonb, declared jsonb, generation bigint NOT NULL,
    unused bool NOT NULL DEFAULT false
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
ALTER TABLE @limits REPLICA IDENTITY FULL;
CREATE UNIQUE INDEX @@limit_keys ON @limits (@index_key(key) COLLATE "C", generation);
CREATE INDEX @@limits_by_generation ON @limits (generation) WHERE generation >= 0;
CREATE INDEX @@limit_reviews ON @limits (review_at) WHERE review_at IS NOT NULL;
CREATE INDEX @@limit_wakes ON @limits (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE @cancelled_leases (
    lease bigint NOT NULL, wake_at bigint NOT NULL, task text COLLATE "C" PRIMARY KEY, token text NOT NULL,
    uniq text COLLATE "C", limits jsonb, order_position bigint, debounce_position bigint
);
CREATE INDEX @@cancelled_lease_wakes ON @cancelled_leases (wake_at);
CREATE INDEX @@cancelled_lease_holders ON @cancelled_leases (@index_key(uniq) COLLATE "C")
WHERE uniq IS NOT NULL;

CREATE TABLE @receipts (wake_at bigint NOT NULL, key text COLLATE "C" PRIMARY KEY, value text NOT NULL)
WITH (
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000,
    vacuum_index_cleanup = on, vacuum_truncate = off
);
ALTER TABLE @receipts ALTER value SET STORAGE EXTERNAL;
CREATE INDEX @@receipt_wakes ON @receipts (wake_at);

-- An entry that never expires has the greatest `wake_at`.
CREATE TABLE @key_values (
    version bigint NOT NULL, at bigint NOT NULL, wake_at bigint NOT NULL,
    kind text COLLATE "C", name text COLLATE "C", value bytea NOT NULL, due_at bigint,
    PRIMARY KEY (kind, name)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 500, vacuum_index_cleanup = on);
CREATE INDEX @@key_values_due ON @key_values (kind, due_at, name) WHERE due_at IS NOT NULL;
CREATE INDEX @@key_value_wakes ON @key_values (wake_at);

-- A channel's `task` is ''. That of a log which has vanished is null.
CREATE TABLE @logs (
    number bigint PRIMARY KEY, dropped bigint NOT NULL, last bigint NOT NULL,
    last_expires_at bigint, -- of a channel's latest message
    wake_at bigint, -- when maintenance next has work here
    task text COLLATE "C", name text COLLATE "C" NOT NULL
) WITH (fillfactor = 70);
CREATE UNIQUE INDEX @@log_names ON @logs (task, @index_key(name) COLLATE "C");
CREATE INDEX @@log_wakes ON @logs (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE @log_items (
    log bigint, log_position bigint, at bigint NOT NULL, expires_at bigint, data bytea NOT NULL,
    PRIMARY KEY (log, log_position)
);

-- Messages that have no position yet: see waits.sql.
CREATE TABLE @new_messages (
    n bigint PRIMARY KEY, at bigint NOT NULL, expires_at bigint NOT NULL, channel text COLLATE "C" NOT NULL,
    data bytea NOT NULL
);
CREATE INDEX @@new_by_channel ON @new_messages (@index_key(channel) COLLATE "C", n);

-- `channel` is the `index_key` of its name.
CREATE TABLE @channel_waiters (
    after bigint NOT NULL, task text COLLATE "C", channel text COLLATE "C", PRIMARY KEY (task, channel)
);
CREATE INDEX @@by_channel ON @channel_waiters (channel, after);

CREATE TABLE @links (
    depth int NOT NULL, child text COLLATE "C" PRIMARY KEY, parent text COLLATE "C" NOT NULL
);
CREATE INDEX @@links_by_parent ON @links (parent, child) WHERE parent <> '';
