-- What migrations.py sends: first the statements that serve every migration, then the steps of each.

-- name: exists
SELECT to_regclass('@meta') IS NOT NULL

-- name: read_state
-- As JSON, because older revisions have fewer columns.
SELECT to_jsonb(m) FROM @meta m

-- name: count_tasks
SELECT coalesce(sum(n), 0) FROM @lane_counts, unnest(ARRAY[
    waiting, queued, running, retry_scheduled, completed, dead_letter, cancelled, upstream_failed
]) n

-- name: create
-- Creates the tables, unless someone else has done so by the time that this has the lock.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration ' || {SCHEMA}, 0));
DO $create$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {SCHEMA}) THEN
        EXECUTE format('CREATE SCHEMA %I', {SCHEMA});
    END IF;
    IF NOT EXISTS (
        SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE n.nspname = {SCHEMA} AND c.relname = '@@meta'
    ) THEN
        EXECUTE $tables$ {TABLES} $tables$;
    END IF;
END $create$

-- name: take_step
-- Runs a step and records the new position, unless someone else has finished that step meanwhile.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = {lock_timeout};
SET LOCAL statement_timeout = 0;
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration @meta', 0));
DO $step$
DECLARE
    _state jsonb := (SELECT to_jsonb(m) FROM @meta m);
    _position text := _state->>'position';
    _done bigint := coalesce(_state->>'done', '0');
    _now bigint := coalesce({now}, extract(epoch FROM clock_timestamp()) * 1000000);
    _new_functions oid[];
    _old_functions oid[];
BEGIN
    IF coalesce(_state->>'revision', '1')::int <> {revision} OR coalesce(_state->>'step', '0')::int <> {step}
    THEN
        RETURN;
    END IF;
    {body}
    UPDATE @meta SET version = {oldest_client}, position = _position, done = _done;
    UPDATE @meta SET revision = {next_revision}, step = {next_step}, done = 0 WHERE _position IS NULL;
END $step$

-- name: use_functions
-- Notes that this function set is in use for another week, and returns whether it is installed.
-- Every client sends this at least once an hour while it makes calls.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
DO $$
DECLARE
    _now bigint := extract(epoch FROM clock_timestamp()) * 1000000;
BEGIN
    INSERT INTO @key_values (kind, name, value, version, at, wake_at)
    VALUES ('functions', '{FUNCTION_SET}', '', 1, _now, _now + 7 * 86400e6)
    ON CONFLICT (kind, name) DO UPDATE SET at = excluded.at, wake_at = excluded.wake_at;
EXCEPTION WHEN insufficient_privilege THEN
    NULL; -- A role that only reads or enqueues need not be allowed to write this table.
END $$;
SELECT to_regproc('@serve_{FUNCTION_SET}') IS NOT NULL

-- name: install_functions
-- Installs this function set beside the others, and drops those that nobody has used for a week.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL check_function_bodies = off;
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration @meta', 0));
DO $install$
DECLARE
    _schema oid := (SELECT oid FROM pg_namespace WHERE nspname = {SCHEMA});
    _owner regrole := (SELECT relowner FROM pg_class WHERE oid = '@meta'::regclass);
    _in_use text[];
    _old_functions oid[];
    _new_functions oid[];
BEGIN
    IF EXISTS (SELECT FROM pg_proc WHERE pronamespace = _schema AND proname = '@@serve_{FUNCTION_SET}') THEN
        RETURN;
    END IF;
    EXECUTE $functions$ {FUNCTIONS} $functions$;
    SELECT array_agg(oid) FILTER (WHERE right(proname, 8) = '{FUNCTION_SET}'),
        array_agg(oid) FILTER (WHERE right(proname, 8) <> '{FUNCTION_SET}')
    INTO _new_functions, _old_functions
    FROM pg_proc WHERE pronamespace = _schema AND proname BETWEEN '@@' AND '@@~';
    {COPY_GRANTS}
    EXECUTE coalesce((
        SELECT string_agg(format('ALTER TYPE %s OWNER TO %s', oid::regclass, _owner), ';') FROM pg_class
        WHERE relnamespace = _schema AND relname BETWEEN '@@' AND '@@~' AND relkind = 'c'
            AND right(relname, 8) = '{FUNCTION_SET}' AND relowner <> _owner AND pg_has_role(_owner, 'USAGE')
    ), '');
    _in_use := ARRAY(
        SELECT name FROM @key_values
        WHERE kind = 'functions' AND wake_at > extract(epoch FROM clock_timestamp()) * 1000000
    ) || '{FUNCTION_SET}'::text;
    EXECUTE coalesce((
        SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ',') FROM pg_proc
        WHERE oid = ANY (_old_functions) AND proname ~ '_[0-9a-f]{8}$' AND pg_has_role(proowner, 'USAGE')
            AND right(proname, 8) <> ALL (_in_use)
    ), '');
    EXECUTE coalesce((
        SELECT 'DROP TYPE ' || string_agg(oid::regclass::text, ',') FROM pg_class
        WHERE relnamespace = _schema AND relname BETWEEN '@@' AND '@@~' AND relkind = 'c'
            AND pg_has_role(relowner, 'USAGE') AND right(relname, 8) <> ALL (_in_use)
    ), '');
END $install$

-- name: copy_grants
-- Lets the roles that may call `_old_functions` call `_new_functions`. It also gives those to the owner of
-- the tables, who could otherwise not drop what an administrator has installed.
DECLARE
    _names text := (SELECT string_agg(f::regprocedure::text, ',') FROM unnest(_new_functions) f);
    _owner regrole := (SELECT relowner FROM pg_class WHERE oid = '@meta'::regclass);
    _function regprocedure;
    _grantees text;
BEGIN
    IF EXISTS (SELECT FROM pg_proc WHERE oid = ANY (_old_functions || _new_functions) AND proacl IS NOT NULL)
    THEN
        SELECT string_agg(DISTINCT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), ',') INTO _grantees
        FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
        WHERE oid = ANY (_old_functions);
        IF _grantees IS NOT NULL THEN
            EXECUTE format('REVOKE ALL ON ROUTINE %s FROM PUBLIC', _names);
            EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO %s', _names, _grantees);
        END IF;
    END IF;
    FOR _function IN
        SELECT oid FROM pg_proc
        WHERE oid = ANY (_new_functions) AND proowner <> _owner AND pg_has_role(_owner, 'USAGE')
    LOOP
        EXECUTE format('ALTER ROUTINE %s OWNER TO %s', _function, _owner);
    END LOOP;
END;

-- Revision 2.

-- name: leave_format_1
-- Looks for workers twice: first so as not to hold up their calls, and again once none can announce itself.
-- The locks wait for calls in flight, and for open transactions that have enqueued. A call that gets its
-- lock after this step fails, because it goes on to use a function or a column that is gone.
DECLARE
    _announcements text;
BEGIN
    FOR _look IN 1 .. 2 LOOP
        SELECT string_agg(encode(value, 'hex'), ',') INTO _announcements FROM @cells
        WHERE kind = 'worker' AND wake_at > _now;
        IF _announcements IS NOT NULL THEN
            RAISE SQLSTATE 'DB005' USING MESSAGE = 'older workers are running', DETAIL = _announcements;
        END IF;
        LOCK TABLE @tasks, @cells, @counts, @lanes, @receipts, @limits, @ghosts, @edges, @marked, @entries,
            @steps, @pauses, @meta;
    END LOOP;
END;
-- Every function of format 1 is dropped below, once the grants on them have been copied to these two.
_old_functions := ARRAY(
    SELECT p.oid FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE nspname = {SCHEMA} AND proname BETWEEN '@@' AND '@@~'
);
CREATE FUNCTION @index_key(_text text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN length(_text) <= 200 THEN _text
        ELSE left(_text, 200) || encode(sha256(replace(_text, chr(92), chr(92) || chr(92))::bytea), 'hex')
    END COLLATE "C"
$$;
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
_new_functions := ARRAY['@index_key(text)', '@group_id(text, jsonb)']::regprocedure[];

ALTER TABLE @meta ADD revision int NOT NULL DEFAULT 1, ADD step int NOT NULL DEFAULT 0, ADD position text,
    ADD done bigint NOT NULL DEFAULT 0;
ALTER TABLE @meta ALTER revision DROP DEFAULT;
-- These defaults rewrite no row, and are right for every task that has no limits.
ALTER TABLE @tasks ADD order_skips_dead bool NOT NULL DEFAULT false, ADD group_id bigint NOT NULL DEFAULT 0,
    ADD fair_hash bigint NOT NULL DEFAULT 0, ADD order_position bigint, ADD debounce_position bigint,
    ADD fair text COLLATE "C", ADD order_key text COLLATE "C", ADD debounce text COLLATE "C";
ALTER TABLE @tasks ADD may_have_steps bool NOT NULL DEFAULT false,
    ADD cancels_spawned bool NOT NULL DEFAULT false, ADD spawned_by text COLLATE "C", ADD labels jsonb,
    ADD on_failure jsonb, ADD wait jsonb, ADD wanted jsonb, ADD permits jsonb;
ALTER TABLE @tasks RENAME tolerant TO runs_after_failure;
ALTER SEQUENCE @armed RENAME TO @@wants_notification;
ALTER TABLE @ghosts RENAME TO @@cancelled_leases;
ALTER INDEX @ghosts_pkey RENAME TO @@cancelled_leases_pkey;
ALTER INDEX @ghost_wakes RENAME TO @@cancelled_lease_wakes;
ALTER TABLE @cells RENAME TO @@key_values;
ALTER INDEX @cells_pkey RENAME TO @@key_values_pkey;
ALTER INDEX @cell_wakes RENAME TO @@key_value_wakes;
CREATE UNLOGGED TABLE @locks (key bigint PRIMARY KEY)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
ALTER TABLE @meta REPLICA IDENTITY FULL;
ALTER TABLE @limits REPLICA IDENTITY FULL;
ALTER TABLE @receipts SET (
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000,
    vacuum_index_cleanup = on, vacuum_truncate = off
);

-- name: drop_old_functions
EXECUTE coalesce(
    (SELECT 'DROP ROUTINE ' || string_agg(f::regprocedure::text, ',') FROM unnest(_old_functions) f), ''
);

-- name: index_unique_strings
DROP INDEX @holders, @ghost_holders;
CREATE UNIQUE INDEX @@holders ON @tasks (@index_key(uniq) COLLATE "C")
WHERE uniq IS NOT NULL AND place <> 'final';
CREATE INDEX @@cancelled_lease_holders ON @cancelled_leases (@index_key(uniq) COLLATE "C")
WHERE uniq IS NOT NULL;

-- name: index_limit_keys
ALTER TABLE @limits DROP CONSTRAINT @@limits_pkey, ADD review_at bigint,
    ADD has_waiters bool NOT NULL DEFAULT false, ADD has_backlog bool NOT NULL DEFAULT false,
    ADD cursors bigint[] NOT NULL DEFAULT '{}', ADD override jsonb, ADD declared jsonb,
    ADD generation bigint NOT NULL DEFAULT 0, ADD unused bool NOT NULL DEFAULT false,
    SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
ALTER TABLE @limits ALTER generation DROP DEFAULT;
CREATE UNIQUE INDEX @@limit_keys ON @limits (@index_key(key) COLLATE "C", generation);
CREATE INDEX @@limits_by_generation ON @limits (generation) WHERE generation >= 0;

-- name: group_tasks
-- Format 1 keeps the tasks with limits in backlogs, and these become ready. Each group's head is the best of
-- its tasks so far.
DECLARE
    _ids text[] := ARRAY(SELECT id FROM @tasks WHERE id > coalesce(_position, '') ORDER BY id LIMIT 1000);
    t record;
BEGIN
    UPDATE @tasks SET group_id = @group_id(NULL, limits), gate = NULL,
        place = CASE place WHEN 'backlog' THEN 'ready' ELSE place END
    WHERE id = ANY (_ids) AND limits->0 IS NOT NULL;
    FOR t IN
        SELECT DISTINCT ON (queue, name, group_id) queue, name, group_id, priority, run_at, seq, limits
        FROM @tasks WHERE id = ANY (_ids) AND place = 'ready'
        ORDER BY queue, name, group_id, -priority, run_at, seq
    LOOP
        DELETE FROM @heads WHERE (queue, name, group_id) = (t.queue, t.name, t.group_id)
            AND (rank, run_at, seq) > (-t.priority, t.run_at, t.seq);
        INSERT INTO @heads (rank, fair_hash, run_at, seq, group_id, queue, name, generation, limit_keys)
        SELECT -t.priority, 0, t.run_at, t.seq, t.group_id, t.queue, t.name, 0,
            (SELECT array_agg(r->>0) FROM jsonb_array_elements(t.limits) r)
        WHERE NOT EXISTS (SELECT FROM @heads WHERE (queue, name, group_id) = (t.queue, t.name, t.group_id));
    END LOOP;
    _position := _ids[1000];
    _done := _done + cardinality(_ids);
END;

-- name: add_groups
CREATE TABLE @generations (
    number bigint, began_at bigint, first_seq bigint, due_fence bigint,
    last_number bigint, last_began_at bigint, last_first_seq bigint,
    least_wake bigint, least_seq bigint, least_head bigint, least_limit bigint, few_heads bool, busy bool
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = off);
CREATE INDEX @@generation_numbers ON @generations (number);
ALTER TABLE @generations REPLICA IDENTITY FULL;
CREATE SEQUENCE @generation_turn;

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

CREATE TABLE @subscriptions (
    asked_at bigint NOT NULL, id text COLLATE "C" NOT NULL, names jsonb, queues jsonb,
    row_id uuid PRIMARY KEY DEFAULT gen_random_uuid()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = off);
CREATE INDEX @@subscription_ids ON @subscriptions (id);
CREATE INDEX @@subscription_times ON @subscriptions (asked_at);

CREATE TABLE @cursors (n bigint NOT NULL, subscription text COLLATE "C" NOT NULL, cursors bigint[] NOT NULL)
WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
CREATE INDEX @@cursor_rows ON @cursors (subscription, n);
ALTER TABLE @cursors REPLICA IDENTITY FULL;

CREATE TABLE @shares (weight float8 NOT NULL, key text COLLATE "C" NOT NULL);
CREATE UNIQUE INDEX @@share_keys ON @shares (@index_key(key) COLLATE "C");
ALTER TABLE @shares REPLICA IDENTITY FULL;

CREATE INDEX @@limit_reviews ON @limits (review_at) WHERE review_at IS NOT NULL;
DROP INDEX @ready, @gated;

-- name: gather_counts
-- Format 1 has a row for each count of a lane, and marks the name of a tally with "+".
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
INSERT INTO @lane_counts SELECT lane.* FROM (
    SELECT queue, name, jsonb_object_agg(replace(what, '+', 'total_'), n) AS counts FROM (
        SELECT queue, name, what, sum(n) AS n FROM @counts GROUP BY 1, 2, 3
        UNION ALL SELECT queue, name, '', 0 FROM @lanes
    ) summed GROUP BY 1, 2
) old, jsonb_populate_record(
    NULL::@lane_counts, counts || jsonb_build_object('unmerged', false, 'queue', old.queue, 'name', old.name)
) lane;
DROP TABLE @counts, @lanes;

-- name: index_ready_tasks
CREATE INDEX @@ready ON @tasks (queue, name, group_id, (-priority), run_at, seq)
WITH (deduplicate_items = off) WHERE place = 'ready';

-- name: index_backlogs
CREATE INDEX @@backlogs ON @tasks (@index_key(gate) COLLATE "C", (-priority), run_at, seq)
WHERE gate IS NOT NULL;

-- name: add_lines
-- No task of format 1 has an order key, so its edges need no seq.
ALTER TABLE @edges ADD seq bigint NOT NULL DEFAULT 0;
DROP INDEX @edges_out;
CREATE INDEX @@edges_out ON @edges (parent, state, seq) WHERE state <> '';
ALTER TABLE @marked DROP CONSTRAINT @@marked_parent_key;
ALTER TABLE @cancelled_leases ADD order_position bigint, ADD debounce_position bigint;
CREATE TABLE @lines (
    line_position bigint, seq bigint, line text COLLATE "C", task text COLLATE "C" NOT NULL,
    PRIMARY KEY (line, line_position, seq)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000, vacuum_index_cleanup = on);
CREATE TABLE @replacements (
    n bigint PRIMARY KEY, at bigint NOT NULL, due bigint NOT NULL, max_wait bigint NOT NULL,
    line text COLLATE "C" NOT NULL, task text COLLATE "C" NOT NULL, inserts jsonb NOT NULL
);
CREATE INDEX @@replacement_lines ON @replacements (line);

-- name: add_logs
CREATE TABLE @logs (
    number bigint PRIMARY KEY, dropped bigint NOT NULL, last bigint NOT NULL,
    last_expires_at bigint,
    wake_at bigint,
    task text COLLATE "C", name text COLLATE "C" NOT NULL
) WITH (fillfactor = 70);
CREATE UNIQUE INDEX @@log_names ON @logs (task, @index_key(name) COLLATE "C");
CREATE INDEX @@log_wakes ON @logs (wake_at) WHERE wake_at IS NOT NULL;
CREATE TABLE @log_items (
    log bigint, log_position bigint, at bigint NOT NULL, expires_at bigint, data bytea NOT NULL,
    PRIMARY KEY (log, log_position)
);
CREATE TABLE @new_messages (
    n bigint PRIMARY KEY, at bigint NOT NULL, expires_at bigint NOT NULL, channel text COLLATE "C" NOT NULL,
    data bytea NOT NULL
);
CREATE INDEX @@new_by_channel ON @new_messages (@index_key(channel) COLLATE "C", n);
CREATE TABLE @channel_waiters (
    after bigint NOT NULL, task text COLLATE "C", channel text COLLATE "C", PRIMARY KEY (task, channel)
);
CREATE INDEX @@by_channel ON @channel_waiters (channel, after);
CREATE TABLE @links (
    depth int NOT NULL, child text COLLATE "C" PRIMARY KEY, parent text COLLATE "C" NOT NULL
);
CREATE INDEX @@links_by_parent ON @links (parent, child) WHERE parent <> '';

-- name: index_timers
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
_old_functions := ARRAY['@index_key(text)'::regprocedure];
_new_functions := ARRAY['@timer_group(text, text, bigint, text)'::regprocedure];

-- name: order_steps
ALTER TABLE @steps ADD position bigint, ADD info bytea NOT NULL DEFAULT '';
CREATE INDEX @@step_positions ON @steps (task, coalesce(position, at), name);

-- name: add_labels
CREATE TABLE @labels (
    seq bigint, label text COLLATE "C", task text COLLATE "C" NOT NULL, PRIMARY KEY (label, seq)
);

-- name: add_zone_map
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

-- name: fill_zone_map
-- 256 is SEQ_BLOCK as of this revision.
DECLARE
    _ids text[] := ARRAY(SELECT id FROM @tasks WHERE id > coalesce(_position, '') ORDER BY id LIMIT 1000);
BEGIN
    WITH sums AS (
        SELECT seq / 256 AS block, min(created_at) AS earliest, max(created_at) AS latest, count(*) AS tasks
        FROM @tasks WHERE id = ANY (_ids) GROUP BY 1
    ), widened AS (
        UPDATE @seq_blocks b SET
            earliest = least(b.earliest, s.earliest), latest = greatest(b.latest, s.latest),
            tasks = b.tasks + s.tasks
        FROM sums s WHERE b.block = s.block RETURNING b.block
    )
    INSERT INTO @seq_blocks (block, earliest, latest, tasks, unmerged)
    SELECT *, false FROM sums WHERE block NOT IN (SELECT block FROM widened);
    _position := _ids[1000];
    _done := _done + cardinality(_ids);
END;

-- name: index_key_values
ALTER TABLE @key_values ADD due_at bigint,
    SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 500, vacuum_index_cleanup = on);
CREATE INDEX @@key_values_due ON @key_values (kind, due_at, name) WHERE due_at IS NOT NULL;

-- name: grant_new_tables
-- Gives the tables that the steps before it have made the owner and the grants of the tasks table. The
-- new sequences get those of another that is also set.
DECLARE
    tasks pg_class := (SELECT c FROM pg_class c WHERE oid = '@tasks'::regclass);
    _table regclass;
    _grant record;
BEGIN
    FOR _table IN
        SELECT oid FROM pg_class
        WHERE relnamespace = tasks.relnamespace AND relname BETWEEN '@@' AND '@@~' AND relkind = 'r'
            AND substr(relname, length('@@') + 1) <> ALL (string_to_array(
                'meta tasks pauses entries steps edges marked limits cancelled_leases receipts '
                    || 'key_values', ' '
            ))
    LOOP
        FOR _grant IN SELECT * FROM aclexplode(tasks.relacl) WHERE grantee <> tasks.relowner LOOP
            -- A role that may add tasks also has to change and delete the rows that go with them.
            EXECUTE format(
                'GRANT %s ON %s TO %s', replace(_grant.privilege_type, 'INSERT', 'INSERT, UPDATE, DELETE'),
                _table, coalesce(nullif(_grant.grantee, 0)::regrole::text, 'PUBLIC')
            );
        END LOOP;
        EXECUTE format('ALTER TABLE %s OWNER TO %s', _table, tasks.relowner::regrole);
    END LOOP;
    FOR _grant IN SELECT a.* FROM pg_class, aclexplode(relacl) a WHERE oid = '@wants_notification'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON SEQUENCE @timer_cursor, @generation_turn TO %s',
            _grant.privilege_type, coalesce(nullif(_grant.grantee, 0)::regrole::text, 'PUBLIC')
        );
    END LOOP;
    EXECUTE format('ALTER SEQUENCE @timer_cursor OWNER TO %s', tasks.relowner::regrole);
    EXECUTE format('ALTER SEQUENCE @generation_turn OWNER TO %s', tasks.relowner::regrole);
END;
