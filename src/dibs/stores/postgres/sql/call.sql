-- The way in, and the rules of locking.
--
-- Plain tasks are enqueued, claimed, renewed and completed under row locks alone, skipping rows that are
-- locked. Everything else takes the namespace's lock, whose holder alone may wait for a row while it holds
-- another. Nobody waits for that lock with work in hand: the call is undone, waits, and starts again.
-- A caller's open transaction never takes it. It only inserts, and its tasks are admitted after the commit.

-- Commits before it replies, so that a client which stops reading holds no lock.
CREATE PROCEDURE @serve(_op text, _clock bigint, _patience int, _args jsonb, INOUT _reply json)
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_read_only')::bool THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    _reply := @call(_op, _clock, _patience, _args);
    COMMIT;
END $$;

-- Replies [refusal, value]. A refusal leaves the surrounding transaction as it was.
-- A queue's statistics are always out of date, so the planner is left no choice but the indexes.
CREATE FUNCTION @call(_op text, _clock bigint, _patience int, _args jsonb) RETURNS json LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET max_parallel_workers_per_gather = 0
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET enable_hashjoin = off SET enable_mergejoin = off SET enable_material = off SET enable_memoize = off
SET extra_float_digits = 1 SET lock_timeout = 0 AS $$
DECLARE
    _contended bool := false;
    _value json;
    _detail text;
    _set text; -- an assignment costs a fraction of a PERFORM
BEGIN
    _set := set_config('lock_timeout', _patience::text, true) || set_config('dibs.counts', '', true)
        || set_config('dibs.limit_states', '', true) || set_config('dibs.notify', '', true);
    LOOP
        BEGIN
            IF _contended THEN
                PERFORM pg_advisory_xact_lock(@lock_key('namespace')), @give_way();
            END IF;
            _set := set_config('dibs.now', coalesce(_clock, @clock())::text, true);
            _value := @dispatch(_op, _args);
            IF current_setting('dibs.limit_states') <> '' THEN
                PERFORM @flush_limit_states();
            END IF;
            _set := @flush_counts();
            IF current_setting('dibs.notify') <> '' THEN
                _set := @send_notification(_op = 'join');
            END IF;
            RETURN json_build_array(NULL, _value);
        EXCEPTION
            WHEN SQLSTATE 'DB001' THEN
                _contended := true;
            WHEN SQLSTATE 'DB002' THEN
                GET STACKED DIAGNOSTICS _detail = PG_EXCEPTION_DETAIL;
                RETURN json_build_array(_detail::json, NULL);
            WHEN lock_not_available OR deadlock_detected THEN
                RETURN '[["busy"], null]';
        END;
    END LOOP;
END $$;

CREATE FUNCTION @dispatch(_op text, a jsonb) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    CASE _op
        WHEN 'exchange' THEN RETURN @exchange(a);
        WHEN 'enqueue', 'join' THEN RETURN @stored(@enqueue(a->0, _op = 'join'));
        WHEN 'change' THEN RETURN @change(a->0);
        WHEN 'signal' THEN RETURN to_json(@signal(a->>0, a->>1, @bytes(a->>2)));
        WHEN 'pause' THEN RETURN @pause(a->>0, a->>1, (a->2)::bool);
        WHEN 'log' THEN RETURN to_json(@log(a->>0, a->>1, a->>2, @bytes(a->>3)));
        WHEN 'progress' THEN RETURN to_json(@progress(a->>0, a->>1, @bytes(a->>2)));
        WHEN 'check_step' THEN RETURN @check_step(a->>0, a->>1, a->>2);
        WHEN 'save_step' THEN RETURN @save_step(a->>0, a->>1, a->>2, @bytes(a->>3), a->4, false);
        WHEN 'end_atomic' THEN RETURN @save_step(a->>0, a->>1, a->>2, @bytes(a->>3), a->4, true);
        WHEN 'watch' THEN RETURN @watch(a->>0, a->>1, @texts(a->2));
        WHEN 'load' THEN RETURN @load(a->0, a->1, (a->2)::bigint);
        WHEN 'put_key_value' THEN
            RETURN to_json(@put_key_value(a->>0, a->>1, @bytes(a->>2), (a->3)::bigint, (a->>4)::bigint, a->5));
        WHEN 'steps' THEN RETURN json_build_array(@now(), @steps_of(a->>0));
        WHEN 'key_values' THEN RETURN json_build_array(@now(), @key_values_of(a->>0));
        ELSE PERFORM @admit_arrivals(), @flush_limit_states(), @fold_counts();
    END CASE;
    CASE _op
        WHEN 'get' THEN RETURN @records(@texts(a->0), (a->1)::bool);
        WHEN 'find' THEN RETURN @find(a->0);
        WHEN 'detail' THEN RETURN @detail(a->>0);
        WHEN 'queue_counts' THEN RETURN @queue_counts();
        WHEN 'limit_states' THEN RETURN @limit_states(a->>0, (a->1)::bigint);
        WHEN 'dump' THEN RETURN @dump((a->0)::bigint, (a->1)::bigint);
    END CASE;
END $$;

CREATE FUNCTION @clock() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

CREATE FUNCTION @now() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT current_setting('dibs.now')::bigint
$$;

CREATE FUNCTION @lock_key(_what text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('@lock ' || _what, 0)
$$;

CREATE FUNCTION @start_again() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB001';
END $$;

CREATE FUNCTION @lock() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(@lock_key('namespace')) THEN
        PERFORM @start_again();
    END IF;
END $$;

-- For whoever inserts with the namespace's lock: others may be waiting for that, so do not wait long for an
-- open transaction with the same key.
CREATE FUNCTION @give_way() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('lock_timeout')::interval > '250 ms' THEN
        PERFORM set_config('lock_timeout', '250', true);
    END IF;
END $$;

CREATE FUNCTION @refuse(VARIADIC _why text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB002' USING DETAIL = to_json(_why)::text;
END $$;

CREATE FUNCTION @notify() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('dibs.notify', 'yes', true)
$$;

-- NOTIFY takes a server-wide lock at commit, so it is sent only if a worker has asked since the last one.
-- An open transaction cannot know who will have asked by the time it commits.
CREATE FUNCTION @send_notification(_always bool) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _done text;
BEGIN
    IF NOT _always AND pg_try_advisory_xact_lock_shared(@lock_key('notify')) THEN
        IF pg_sequence_last_value('@armed') = 0 THEN
            RETURN;
        END IF;
        _done := setval('@armed', 0);
    END IF;
    _done := pg_notify('@@notifications', '');
END $$;

-- Asks for the next hint. True if a write that saw no need for one may be about to commit.
CREATE FUNCTION @arm() RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _done bigint;
BEGIN
    IF pg_sequence_last_value('@armed') = 0 THEN
        _done := setval('@armed', 1);
    END IF;
    BEGIN
        IF pg_try_advisory_xact_lock(@lock_key('notify')) THEN
            RAISE SQLSTATE 'DB003'; -- the only way to let go of it
        END IF;
        RETURN true;
    EXCEPTION WHEN SQLSTATE 'DB003' THEN
        RETURN false;
    END;
END $$;
