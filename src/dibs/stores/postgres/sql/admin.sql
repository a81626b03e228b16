-- Statements that a client sends by themselves, each under its name.

-- name: locate
-- The schema that holds the namespace, or else the one to make it in.
SELECT coalesce($1, (
    SELECT n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass($2)
), current_schema()), current_setting('server_version_num'), current_setting('server_encoding')

-- name: identify
-- The first differs between any two servers, databases, and lives of a namespace.
-- Texts travel as bytes, here and in `join`, since the caller's connection may have any encoding.
SELECT convert_to(concat_ws(' ', current_database(), extract(epoch FROM pg_postmaster_start_time()), (
    SELECT to_regclass('@meta')::oid FROM pg_namespace
    WHERE nspname = {SCHEMA} AND has_schema_privilege(oid, 'USAGE')
)), 'UTF8'), convert_to(current_database(), 'UTF8'), pg_notification_queue_usage() > 0.9

-- name: exists
SELECT to_regclass('@meta') IS NOT NULL

-- name: version
SELECT version FROM @meta

-- name: create
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL check_function_bodies = off;
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration ' || {SCHEMA}, 0));
DO $create$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {SCHEMA}) THEN
        EXECUTE format('CREATE SCHEMA %I', {SCHEMA});
    END IF;
    IF NOT EXISTS (
        SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE n.nspname = {SCHEMA} AND c.relname = '@@meta'
    ) THEN
        EXECUTE $script$ {SCRIPT} $script$;
    END IF;
END $create$

-- name: drop
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '5s';
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration ' || {SCHEMA}, 0));
DO $$
DECLARE
    _schema oid := (SELECT oid FROM pg_namespace WHERE nspname = {SCHEMA});
    _statement text;
BEGIN
    FOR _statement IN
        SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ',') FROM pg_proc
        WHERE pronamespace = _schema AND proname BETWEEN '@@' AND '@@~' HAVING count(*) > 0
        UNION ALL
        SELECT CASE relkind WHEN 'r' THEN 'DROP TABLE ' ELSE 'DROP SEQUENCE ' END
            || string_agg(oid::regclass::text, ',')
        FROM pg_class
        WHERE relnamespace = _schema AND relname BETWEEN '@@' AND '@@~' AND relkind IN ('r', 'S')
        GROUP BY relkind
    LOOP
        EXECUTE _statement;
    END LOOP;
END $$

-- name: serve
CALL @serve($1, $2, $3, $4, NULL)

-- name: enqueue_lone
SELECT @enqueue_lone($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)

-- name: join
SELECT convert_to(
    @call('join', CAST(%s AS bigint), CAST(%s AS int), convert_from(%s, 'UTF8')::jsonb)::text, 'UTF8'
)

-- name: call_silently
-- Does what `call` of call.sql does, but for the notification, which fails a commit while the server's
-- NOTIFY queue is full. A DO block takes no arguments, so the request and then the reply are in a setting.
DO $$
DECLARE
    _request jsonb := current_setting('dibs.request');
    _contended bool := false;
    _before jsonb := '{}';
    _reply json;
    _name text;
    _value text;
BEGIN
    FOR _name, _value IN
        SELECT split_part(s, '=', 1), split_part(s, '=', 2) FROM pg_proc, unnest(proconfig) s
        WHERE oid = '@call'::regproc
    LOOP
        _before := _before || jsonb_build_object(_name, current_setting(_name));
        PERFORM set_config(_name, _value, true);
    END LOOP;
    PERFORM set_config('lock_timeout', _request->0->>2, true), set_config('dibs.counts', '', true),
        set_config('dibs.limit_states', '', true);
    WHILE _reply IS NULL LOOP
        BEGIN
            IF _contended THEN
                PERFORM pg_advisory_xact_lock(@lock_key('namespace')), @give_way();
            END IF;
            PERFORM set_config('dibs.now', coalesce(_request->0->>1, @clock()::text), true);
            _reply := json_build_array(NULL, @dispatch(_request->0->>0, _request->1));
            PERFORM @flush_limit_states(), @flush_counts();
        EXCEPTION
            WHEN SQLSTATE 'DB001' THEN
                _contended := true;
            WHEN SQLSTATE 'DB002' THEN
                GET STACKED DIAGNOSTICS _value = PG_EXCEPTION_DETAIL;
                _reply := json_build_array(_value::json, NULL);
            WHEN lock_not_available OR deadlock_detected THEN
                _reply := '[["busy"], null]';
        END;
    END LOOP;
    PERFORM set_config(key, value, true) FROM jsonb_each_text(_before);
    PERFORM set_config('dibs.request', _reply::text, true);
END $$

-- name: serve_silently
-- One message that commits before it replies, as `end_atomic` does.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL dibs.request = {REQUEST};
{CALL};
SELECT set_config('dibs.reply', current_setting('dibs.request'), false) IS NULL;
COMMIT AND CHAIN;
SELECT current_setting('dibs.reply');
RESET dibs.reply;
COMMIT

-- name: put_request
SELECT set_config('dibs.request', convert_from(%s, 'UTF8'), true) IS NULL

-- name: get_reply
SELECT convert_to(current_setting('dibs.request'), 'UTF8')

-- name: sequences_behind
-- Logical replication copies rows but not sequences. Each claim has used a fence, and each task a seq.
SELECT coalesce(pg_sequence_last_value('@fence'), 0) < greatest(total.claims, latest.fence)
    OR coalesce(pg_sequence_last_value('@seq'), 0) < greatest(total.tasks, latest.seq)
FROM (
    SELECT sum(n) FILTER (WHERE what = '+started') AS claims,
        sum(n) FILTER (WHERE what NOT LIKE '+%' AND what <> 'timer') AS tasks
    FROM @counts
) total, (
    SELECT max(fence) AS fence, max(seq) AS seq FROM unnest('{leased,timer,final}'::text[]) p, LATERAL (
        SELECT fence, seq FROM @tasks WHERE place = p AND wake_at IS NOT NULL ORDER BY wake_at DESC LIMIT 20
    ) sample
) latest

-- name: advance_sequences
-- The task with the highest number may have been deleted, but neither sequence grows as fast as the clock.
-- The lock shuts out claims. A seq is a page's cursor too, which has at most 15 digits.
SET LOCAL lock_timeout = '5s';
SELECT pg_advisory_xact_lock(@lock_key('fence'));
SELECT @raise_fence(@clock()), setval('@seq', greatest(@clock() / 10, nextval('@seq')))

-- name: identify_rows
ALTER TABLE @meta REPLICA IDENTITY FULL; ALTER TABLE @lanes REPLICA IDENTITY FULL;
ALTER TABLE @counts REPLICA IDENTITY FULL

-- name: probe_limit_key
INSERT INTO @tasks (
    gate, queue, name, id, status, place, seq, priority, run_at, created_at, origin, cost, runs_after_failure, spec,
    payload
) VALUES ($1, $2, $3, gen_random_uuid(), 'queued', 'backlog', 0, 0, 0, 0, 0, 0, false, '', '')

-- name: probe_unique
-- The index of ghosts has entries of the same size as that of tasks, and is not unique, so this never waits.
INSERT INTO @cancelled_leases (uniq, task, token, lease, wake_at) VALUES ($1, gen_random_uuid(), '', 0, 0)

-- name: find_long_keys
-- Of the tasks that an exchange may yet put into an index.
SELECT coalesce(json_agg(json_build_array(ids, queue, name, coalesce(limits, '[]'), uniq)), '[]') FROM (
    SELECT array_agg(id) AS ids, queue, name, limits, uniq FROM @tasks
    WHERE octet_length(concat(queue, name, limits, uniq)) > $1::int
        AND place <> 'leased' AND (place <> 'final' OR stopped_by IS NOT NULL)
    GROUP BY queue, name, limits, uniq
) long

-- name: dead_letter
-- Takes the time, the error and the ids.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '5s';
SET LOCAL dibs.request = %s;
DO $$
DECLARE
    _request jsonb := current_setting('dibs.request');
    _id text;
    _limits jsonb;
    t @tasks;
BEGIN
    PERFORM pg_advisory_xact_lock(@lock_key('namespace')), set_config('dibs.counts', '', true),
        set_config('dibs.limit_states', '', true), set_config('extra_float_digits', '1', true),
        set_config('dibs.now', coalesce(_request->>0, @clock()::text), true);
    FOREACH _id IN ARRAY @texts(_request->2) LOOP
        t := @task(_id);
        CONTINUE WHEN t.id IS NULL OR t.place = 'leased' OR (t.place = 'final' AND t.stopped_by IS NULL);
        _limits := t.limits;
        -- These are not counted among the users of their limits, so they must not leave them.
        IF t.place IN ('arriving', 'final') THEN
            t.limits := NULL;
        END IF;
        t.error := @bytes(_request->>1);
        t.stopped_by := NULL;
        PERFORM @note(t, 'failed', t.error), @finish(t, 'dead_letter');
        UPDATE @tasks SET limits = _limits WHERE id = _id;
    END LOOP;
    PERFORM @flush_limit_states(), @flush_counts();
END $$

-- name: begin_atomic
-- A cursor WITH HOLD is run by COMMIT, so this one makes a handler's own COMMIT fail.
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('idle_in_transaction_session_timeout', '%d', true);
DECLARE dibs_atomic CURSOR WITH HOLD FOR SELECT @forbid_commit()

-- name: check_atomic
MOVE 0 IN dibs_atomic;
SET CONSTRAINTS ALL IMMEDIATE

-- name: end_atomic
-- One message, so that a client which freezes cannot do so between locking the task and committing.
-- The reply waits in a setting, since a client that is slow to read it would hold up the commit too.
CLOSE dibs_atomic;
SELECT set_config('dibs.reply', @end_atomic(%s, %s, %s)::text, false) IS NULL;
COMMIT AND CHAIN;
SELECT current_setting('dibs.reply');
RESET dibs.reply;
COMMIT

-- name: health
SELECT current_setting('server_version'), current_setting('fsync'), current_setting('synchronous_commit'),
    current_setting('autovacuum'), pg_stat_get_live_tuples('@tasks'::regclass),
    pg_stat_get_dead_tuples('@tasks'::regclass), (
        SELECT coalesce(extract(epoch FROM now() - min(xact_start))::bigint, 0) FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend'
    ), pg_notification_queue_usage()

-- name: unpublishable
SELECT EXISTS (
    SELECT FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
    JOIN pg_class c ON c.relname = t.tablename AND c.oid IN ('@meta'::regclass, '@counts'::regclass)
    WHERE t.schemaname = {SCHEMA} AND (p.pubupdate OR p.pubdelete) AND c.relreplident = 'd'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
)

-- name: grantees
-- Other roles that may use the tables or sequences, and those that were granted the functions by name.
-- PUBLIC may call any function by default, which is harmless: they run with the caller's own rights.
SELECT string_agg(DISTINCT role, ', ') FILTER (WHERE kind = 'table'),
    string_agg(DISTINCT role, ', ') FILTER (WHERE kind = 'function' AND grantee <> 0)
FROM (
    SELECT 'table' AS kind, relnamespace AS schema, relname AS name, relowner AS owner, relacl AS acl
    FROM pg_class
    UNION ALL SELECT 'function', pronamespace, proname, proowner, proacl FROM pg_proc
) objects, aclexplode(acl), coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') role
WHERE schema = (SELECT oid FROM pg_namespace WHERE nspname = {SCHEMA}) AND name BETWEEN '@@' AND '@@~'
    AND grantee <> owner AND grantee <> (SELECT oid FROM pg_roles WHERE rolname = current_user)
