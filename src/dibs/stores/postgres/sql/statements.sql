-- The statements that a client sends, each under its name.

-- name: locate
-- Returns the schema that holds the namespace or is to hold it, and the server's version and encoding.
SELECT coalesce($1, (
    SELECT n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass($2)
), current_schema()), current_setting('server_version_num'), current_setting('server_encoding')

-- name: identify
-- Returns an identity and the database's name. The identity differs between servers and databases, and
-- changes when the namespace is dropped and created again.
-- Texts travel as bytes, here and in `join`, since the caller's connection may have any encoding.
SELECT convert_to(concat_ws(' ', current_database(), extract(epoch FROM pg_postmaster_start_time()), (
    SELECT to_regclass('@meta')::oid FROM pg_namespace
    WHERE nspname = {SCHEMA} AND has_schema_privilege(oid, 'USAGE')
)), 'UTF8'), convert_to(current_database(), 'UTF8')

-- name: drop
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '5s';
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration ' || {SCHEMA}, 0));
SELECT pg_advisory_xact_lock(hashtextextended('dibs migration @meta', 0));
DO $$
DECLARE
    _schema oid := (SELECT oid FROM pg_namespace WHERE nspname = {SCHEMA});
    _statement text;
BEGIN
    FOR _statement IN
        SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ',') || ' CASCADE' FROM pg_proc
        WHERE pronamespace = _schema AND proname BETWEEN '@@' AND '@@~' HAVING count(*) > 0
        UNION ALL
        SELECT CASE relkind WHEN 'r' THEN 'DROP TABLE ' WHEN 'c' THEN 'DROP TYPE ' ELSE 'DROP SEQUENCE ' END
            || string_agg(oid::regclass::text, ',')
        FROM pg_class
        WHERE relnamespace = _schema AND relname BETWEEN '@@' AND '@@~' AND relkind IN ('r', 'c', 'S')
        GROUP BY relkind
    LOOP
        EXECUTE _statement;
    END LOOP;
END $$

-- name: serve
CALL @serve($1, $2, $3, $4, NULL)

-- name: enqueue_one
SELECT @enqueue_one($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)

-- name: join
SELECT convert_to(
    @call('join', CAST(%s AS bigint), CAST(%s AS int), convert_from(%s, 'UTF8')::jsonb), 'UTF8'
)

-- name: repair_sequences
SELECT @repair_sequences()

-- name: join_readers
SELECT @join_readers()

-- name: begin_atomic
-- A cursor WITH HOLD is run by COMMIT, so this one makes a handler's own COMMIT fail.
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('idle_in_transaction_session_timeout', '%d', true);
DECLARE dibs_atomic CURSOR WITH HOLD FOR SELECT @forbid_commit()

-- name: check_atomic
MOVE 0 IN dibs_atomic;
SET CONSTRAINTS ALL IMMEDIATE

-- name: end_atomic
-- This is one message, so that a client cannot freeze between locking the task and committing.
-- The reply waits in a setting, since a client that is slow to read it would hold up the commit too.
CLOSE dibs_atomic;
SELECT set_config('dibs.reply', @end_atomic(%s, %s, %s), false) IS NULL;
COMMIT AND CHAIN;
SELECT current_setting('dibs.reply');
RESET dibs.reply;
COMMIT

-- name: health
SELECT current_setting('server_version'), current_setting('fsync'), current_setting('synchronous_commit'),
    current_setting('autovacuum'), pg_stat_get_live_tuples('@tasks'::regclass),
    pg_stat_get_dead_tuples('@tasks'::regclass), pg_notification_queue_usage()

-- name: has_hidden_work
SELECT @has_hidden_work()

-- name: vacuum_blocker
-- Returns by how many transactions vacuum is held back, and the kind and the name of what holds it. A
-- transaction that has written does so in every database, and makes others' snapshots as old as it is.
SELECT behind, kind, name FROM (
    SELECT greatest(age(backend_xid), CASE WHEN coalesce(datname = current_database(), true)
        THEN age(backend_xmin)
    END) AS behind, age(backend_xid) AS wrote,
        CASE WHEN datname IS NULL THEN 'standby' ELSE 'session' END AS kind,
        pid || ' (' || concat_ws(
            ', ', 'role ' || usename, 'database ' || datname, 'application ' || nullif(application_name, ''),
            'open for ' || extract(epoch FROM now() - xact_start)::bigint || ' s'
        ) || ')' AS name
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND usename IS NOT NULL
        AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL SELECT age(xmin), NULL, 'slot', slot_name FROM pg_replication_slots
    UNION ALL SELECT age(transaction), age(transaction), 'prepared', quote_literal(gid) FROM pg_prepared_xacts
    UNION ALL SELECT 0, NULL, '', ''
) holders ORDER BY behind DESC NULLS LAST, wrote DESC NULLS LAST LIMIT 1

-- name: grantees
-- Returns the other roles that may use the tables or sequences, and those that were granted the functions by
-- name. PUBLIC may call any function by default, which is harmless: they run with the caller's own rights.
SELECT string_agg(DISTINCT role, ', ') FILTER (WHERE kind = 'table'),
    string_agg(DISTINCT role, ', ') FILTER (WHERE kind = 'function' AND grantee <> 0)
FROM (
    SELECT 'table' AS kind, relnamespace AS schema, relname AS name, relowner AS owner, relacl AS acl
    FROM pg_class
    UNION ALL SELECT 'function', pronamespace, proname, proowner, proacl FROM pg_proc
) objects, aclexplode(acl), coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') role
WHERE schema = (SELECT oid FROM pg_namespace WHERE nspname = {SCHEMA}) AND name BETWEEN '@@' AND '@@~'
    AND grantee <> owner AND grantee <> (SELECT oid FROM pg_roles WHERE rolname = current_user)
