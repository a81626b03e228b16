-- What migrations.py sends: first the statements that serve every migration, then the steps of each.

-- name: exists
SELECT to_regclass('@meta') IS NOT NULL

-- name: read_state
-- As JSON, because older revisions have fewer columns.
SELECT to_jsonb(m) FROM @meta m

-- name: count_tasks
SELECT coalesce(sum(n), 0) FROM @counts WHERE what NOT LIKE '+%' AND what <> 'timer'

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
        SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ',') FROM pg_proc
        WHERE oid = ANY (_old_functions) AND proname ~ '_[0-9a-f]{8}$' AND pg_has_role(proowner, 'USAGE')
            AND right(proname, 8) NOT IN (
                SELECT name FROM @key_values
                WHERE kind = 'functions' AND wake_at > extract(epoch FROM clock_timestamp()) * 1000000
            )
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
    _keys jsonb := jsonb_path_query_array(_limits, '$[*][0]');
BEGIN
    IF _fair IS NULL AND _keys->0 IS NULL THEN
        RETURN 0;
    ELSIF _keys->1 IS NOT NULL THEN
        _keys := (SELECT jsonb_agg(k ORDER BY k COLLATE "C") FROM jsonb_array_elements_text(_keys) k);
    END IF;
    RETURN ('x' || encode(sha256(convert_to(
        jsonb_build_array(_fair, coalesce(_keys, '[]'))::text, 'UTF8'
    )), 'hex'))::bit(64)::bigint;
END $$;
_new_functions := ARRAY['@index_key(text)', '@group_id(text, jsonb)']::regprocedure[];

ALTER TABLE @meta ADD revision int NOT NULL DEFAULT 1, ADD step int NOT NULL DEFAULT 0, ADD position text,
    ADD done bigint NOT NULL DEFAULT 0;
ALTER TABLE @meta ALTER revision DROP DEFAULT;
-- Most tasks are plain, so the existing rows start as that, which rewrites none of them.
ALTER TABLE @tasks ADD plain bool NOT NULL DEFAULT true;
ALTER TABLE @tasks ALTER plain SET DEFAULT false;
ALTER TABLE @tasks ADD order_skips_dead bool NOT NULL DEFAULT false, ADD group_id bigint NOT NULL DEFAULT 0,
    ADD fair_hash bigint NOT NULL DEFAULT 0, ADD order_position bigint, ADD debounce_position bigint,
    ADD fair text COLLATE "C", ADD order_key text COLLATE "C", ADD debounce text COLLATE "C";
ALTER TABLE @tasks RENAME tolerant TO runs_after_failure;
ALTER TABLE @counts RENAME loose TO unmerged;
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
ALTER TABLE @lanes REPLICA IDENTITY FULL;
ALTER TABLE @counts REPLICA IDENTITY FULL;
ALTER TABLE @limits REPLICA IDENTITY FULL;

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
DROP INDEX @gated;
CREATE INDEX @@gated ON @tasks (@index_key(gate) COLLATE "C", queue, name, place, (-priority), run_at, seq)
WHERE gate IS NOT NULL;
ALTER TABLE @limits DROP CONSTRAINT @@limits_pkey;
CREATE UNIQUE INDEX @@limit_keys ON @limits (@index_key(key) COLLATE "C");

-- name: mark_plain_tasks
-- Of the options that format 1 has, only parents and limits keep a task from being plain.
DECLARE
    _ids text[] := ARRAY(SELECT id FROM @tasks WHERE id > coalesce(_position, '') ORDER BY id LIMIT 1000);
BEGIN
    UPDATE @tasks SET plain = false, group_id = @group_id(NULL, limits)
    WHERE id = ANY (_ids) AND (parents IS NOT NULL OR limits IS NOT NULL);
    _position := _ids[1000];
    _done := _done + cardinality(_ids);
END;

-- name: grant_new_tables
-- Gives the tables that the steps before it have made the owner and the grants of the tasks table.
DECLARE
    tasks pg_class := (SELECT c FROM pg_class c WHERE oid = '@tasks'::regclass);
    _table regclass;
    _grant record;
BEGIN
    FOR _table IN
        SELECT oid FROM pg_class
        WHERE relnamespace = tasks.relnamespace AND relname BETWEEN '@@' AND '@@~' AND relkind = 'r'
            AND substr(relname, length('@@') + 1) <> ALL (string_to_array(
                'meta tasks lanes counts pauses entries steps edges marked limits cancelled_leases receipts '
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
END;
