-- How a call gets in. locks.sql has the rules of locking.
--
-- A call keeps its working state in settings named dibs.*, which end with the transaction. A result that is
-- assigned to `_set` or `_done` is unused: an assignment costs a fraction of a PERFORM. A comparison such as
-- `place || '' = 'ready'` keeps the planner off the indexes on that column.

-- Runs `call` with `_op`, `_clock`, `_lock_timeout` and `_args` in a transaction of its own, again and again
-- while it meets locks, and returns its `_reply`. It commits before it replies, so that a client which stops
-- reading holds no lock.
CREATE PROCEDURE @serve(_op text, _clock bigint, _lock_timeout int, _args jsonb, INOUT _reply text)
LANGUAGE plpgsql AS $$
DECLARE
    _strict bool := current_setting('transaction_isolation') <> 'read committed';
    _renews bool := _args ?| '{renewals,undelivered}';
    _wait int := CASE WHEN _renews THEN least(_lock_timeout, 100) ELSE _lock_timeout END;
    _until bigint;
    _refusal json;
    _keys text[];
    _ids text[];
BEGIN
    IF current_setting('transaction_read_only')::bool THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
    LOOP
        IF _strict THEN
            COMMIT;
            SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        END IF;
        _reply := @call(_op, _clock, _wait, _args, _keys, _ids);
        EXIT WHEN NOT starts_with(_reply, '[["');
        -- Undoing a subtransaction is not enough, because others may be waiting for the whole transaction.
        ROLLBACK;
        _refusal := _reply::json->0;
        EXIT WHEN _refusal->>0 NOT IN ('retry', 'busy');
        _until := coalesce(_until, @clock() + 1000::bigint * _wait);
        IF _refusal->>0 = 'retry' AND @clock() < _until THEN
            _keys := _keys || (_refusal->>1)::text[];
            _ids := _ids || (_refusal->>2)::text[];
            _args := _args || (_refusal->>3)::jsonb;
        ELSIF _renews THEN
            -- Renewals wait only briefly for the work that came with them, and then go without it.
            _args := _args || '{"urgent": true}';
            SELECT false, _lock_timeout, NULL, NULL, NULL INTO _renews, _wait, _until, _keys, _ids;
        ELSE
            _reply := '[["busy"], null]';
            EXIT;
        END IF;
    END LOOP;
    COMMIT;
END $$;

-- Runs the operation `_op` with its `_args`, and writes the counts that it changed. `_clock`
-- stands in for the time in tests, and `_lock_timeout` is in milliseconds. It first waits for the `_keys` and
-- the tasks `_ids`. Returns [refusal, value]; a refusal leaves the surrounding transaction as it was.
-- A queue's statistics are always out of date, so the settings leave the planner no choice but the indexes.
CREATE FUNCTION @call(
    _op text, _clock bigint, _lock_timeout int, _args jsonb, _keys text[] = NULL, _ids text[] = NULL
) RETURNS text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET max_parallel_workers_per_gather = 0
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET enable_hashjoin = off SET enable_mergejoin = off SET enable_material = off SET enable_memoize = off
SET extra_float_digits = 1 SET lock_timeout = 0 AS $$
DECLARE
    _first_run bool := _keys IS NULL AND _ids IS NULL;
    _limits text[];
    _value text;
    _detail text;
    _set text;
BEGIN
    _set := set_config('lock_timeout', _lock_timeout::text, true) || set_config('dibs.keys', '{}', true)
        || set_config('dibs.parents', '{}', true) || set_config('dibs.spawners', '{}', true)
        || set_config('dibs.counts', '', true) || set_config('dibs.notify', '', true)
        || set_config('dibs.may_wait', (_first_run AND _op IN ('enqueue', 'admit_one'))::text, true);
    _limits := @limits_to_settle(_args->'outcomes');
    IF NOT _first_run OR _limits IS NOT NULL THEN
        PERFORM @join_generation(_clock), @wait_for_locks(_keys, _limits, _ids);
    END IF;
    IF _lock_timeout > 250 AND _op NOT IN ('join', 'end_atomic') THEN
        _set := set_config('lock_timeout', '250', true);
    END IF;
    _set := set_config('dibs.now', @join_generation(_clock)::text, true);
    _value := @dispatch(_op, _args);
    _set := @flush_counts();
    IF current_setting('dibs.spawners') <> '{}' THEN
        PERFORM @lock_spawners();
    END IF;
    IF current_setting('dibs.parents') <> '{}' THEN
        PERFORM @lock_open_parents();
    END IF;
    IF current_setting('dibs.notify') <> '' THEN
        _set := @send_notification(_op = 'join');
    END IF;
    IF current_setting('dibs.notify_readers', true) <> '' THEN
        _set := @send_to_readers(_op = 'join');
    END IF;
    RETURN '[null,' || coalesce(_value, 'null') || ']';
EXCEPTION
    WHEN SQLSTATE 'DB001' OR SQLSTATE 'DB002' THEN -- from `retry` and `refuse`
        GET STACKED DIAGNOSTICS _detail = PG_EXCEPTION_DETAIL;
        RETURN '[' || _detail || ',null]';
    WHEN lock_not_available OR deadlock_detected THEN
        -- `wait_in_place` cannot catch this itself: locking a row in one subtransaction and updating it in
        -- another makes a multixact, which slows every later reader.
        GET STACKED DIAGNOSTICS _detail = PG_EXCEPTION_CONTEXT;
        RETURN CASE WHEN strpos(_detail, '__wait_in_place_') > 0
            THEN '[["retry", "{}", null, "{}"], null]' ELSE '[["busy"], null]'
        END;
END $$;

-- Runs the operation `_op`, whose `_args` are a JSON object made by store.py. Returns its value as JSON.
CREATE FUNCTION @dispatch(_op text, _args jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _id text := _args->>'task_id';
    _token text := _args->>'token';
    _name text := _args->>'name';
BEGIN
    CASE _op
        WHEN 'exchange' THEN RETURN @exchange(_args);
        WHEN 'enqueue', 'join' THEN
            IF _args ? 'messages' THEN
                PERFORM @publish(_args->'messages', true);
            END IF;
            RETURN @enqueue_reply(_args->'inserts', @enqueue(_args->'inserts', _op = 'join'), _op = 'join');
        WHEN 'admit_one' THEN RETURN @admit_one(_id);
        WHEN 'publish' THEN RETURN @publish(_args->'messages', false);
        WHEN 'load_log' THEN RETURN @load_log(_args->'page');
        WHEN 'change' THEN RETURN @change(_args->'change');
        WHEN 'edit' THEN RETURN to_json(@edit(_args->'edit'));
        WHEN 'signal' THEN RETURN to_json(@signal(_id, _name, @bytes(_args->>'value'), _args->>'request'));
        WHEN 'pause' THEN RETURN @pause(_args->>'queue', _name, (_args->'paused')::bool, _args->>'request');
        WHEN 'set_share' THEN
            RETURN @set_share(_args->>'request', _args->>'key', (_args->>'weight')::float8);
        WHEN 'set_limit' THEN
            RETURN @set_limit(_args->>'request', _args->>'key', nullif(_args->'override', 'null'));
        WHEN 'write' THEN RETURN @write(_args->'batch');
        WHEN 'check_step' THEN RETURN @check_step(_id, _token, _name);
        WHEN 'save_step', 'end_atomic' THEN RETURN @save_step(
            _args->'write', _args->'inserts', _args->'messages', _atomic => _op = 'end_atomic'
        );
        WHEN 'watch' THEN RETURN @watch(_id, _token, @texts(_args->'parents'));
        WHEN 'load' THEN RETURN @load(_args->'bundles', _args->'limit_states', (_args->'fence')::bigint);
        WHEN 'write_key_values' THEN RETURN to_json(@write_key_values(_args->'writes'));
        WHEN 'steps' THEN RETURN (
            SELECT json_build_array(@now(), items, next_start)
            FROM @steps_page(_id, _args->>'start', (_args->'limit')::bigint)
        );
        WHEN 'read_key_values' THEN RETURN @read_key_values(_args->'query');
        -- The other reads must show the tasks that callers' transactions have committed.
        ELSE PERFORM @admit_arrivals(true), @merge_counts();
    END CASE;
    CASE _op
        WHEN 'statuses' THEN RETURN @statuses(@texts(_args->'ids'));
        WHEN 'get' THEN
            RETURN @get(@texts(_args->'ids'), (_args->'payloads')::bool, (_args->'results')::bool);
        WHEN 'find' THEN RETURN @find(_args->'query');
        WHEN 'seq_ranges' THEN RETURN @seq_ranges(
            (_args->>'since')::bigint, (_args->>'until')::bigint, (_args->>'before')::bigint
        );
        WHEN 'ids_ending' THEN RETURN @ids_ending(_args->>'suffix', _args->>'start');
        WHEN 'groups' THEN RETURN @groups_after(_args->>'start');
        WHEN 'history' THEN RETURN (
            SELECT json_build_array(items, next_start) FROM @history_page(_id, (_args->'start')::bigint)
        );
        WHEN 'detail' THEN RETURN @detail(_id, (_args->'slim')::bool, (_args->'history')::bool);
        WHEN 'read_logs' THEN RETURN @read_logs(_args->'queries');
        WHEN 'logs' THEN RETURN @list_logs(nullif(_args->'after', 'null'), (_args->'limit')::bigint);
        WHEN 'spawned' THEN RETURN @spawned(@texts(_args->'parents'), _args->>'after');
        WHEN 'upstream' THEN RETURN (
            SELECT coalesce(json_object_agg(waiter, awaited), '{}') FROM @upstream(@texts(_args->'ids'))
        );
        WHEN 'queue_counts' THEN RETURN @queue_counts();
        WHEN 'limit_states' THEN RETURN @limit_states(_args->>'after', (_args->'limit')::bigint);
        WHEN 'shares' THEN RETURN @shares_after(_args->>'after', (_args->'limit')::bigint);
        WHEN 'dump' THEN RETURN @dump((_args->'after')::bigint, (_args->'limit')::bigint);
    END CASE;
END $$;

-- Returns the server's time, in microseconds.
CREATE FUNCTION @clock() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

-- Returns the time at which this call began.
CREATE FUNCTION @now() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT current_setting('dibs.now')::bigint
$$;

-- Undoes the call, and has it reply with the refusal `_why`, which `wire.decode` raises.
CREATE FUNCTION @refuse(VARIADIC _why text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB002' USING DETAIL = to_json(_why)::text;
END $$;

-- Has a notification sent at the end of the call. Returns nothing of use.
CREATE FUNCTION @notify() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('dibs.notify', 'yes', true)
$$;

-- Notifies workers. NOTIFY takes a server-wide lock at commit, so it is sent only if a worker has asked since
-- the last one, and by one call at a time. Hundreds could otherwise queue there, with their tasks locked.
-- A caller's transaction cannot know who will have asked by its commit, so it passes `_always`.
CREATE FUNCTION @send_notification(_always bool) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _done text;
BEGIN
    IF NOT _always AND pg_try_advisory_xact_lock_shared(@lock_key('notify')) THEN
        IF pg_sequence_last_value('@wants_notification') = 0 THEN
            RETURN;
        ELSIF NOT pg_try_advisory_xact_lock(@lock_key('notifying')) THEN
            -- The other call wakes the workers, who then find this one committed or about to commit.
            RETURN;
        END IF;
        _done := setval('@wants_notification', 0);
    END IF;
    -- A full queue would fail the commit, and workers poll anyway.
    IF pg_notification_queue_usage() < 0.9 THEN
        _done := pg_notify('@@notifications', '');
    END IF;
END $$;

-- Asks for the next notification. Returns whether a write that saw no need for one may be about to commit.
CREATE FUNCTION @ask_to_be_notified() RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _done bigint;
BEGIN
    IF pg_sequence_last_value('@wants_notification') = 0 THEN
        _done := setval('@wants_notification', 1);
    END IF;
    RETURN NOT @is_free(@lock_key('notify'));
END $$;
