-- The rules of locking.
--
-- A call locks only the tasks and keys that it touches. A task's row guards its columns, history, steps and
-- cancelled lease, and the edges into it. A key is any text, such as the name of a limit or a line, and
-- guards rows that may not exist yet.
--
-- 1. A call does not wait while it works. It tries each lock, in any order. If one is taken, the call passes
--    over that work, or else `retry` undoes the call.
-- 2. A call that was undone waits for all the locks that it has failed to get: keys, then the rows of limits,
--    then tasks, each in sorted order. It runs again while it holds them. So waits never form a cycle, and
--    each run gets further than the last.
-- 3. Some statements can only wait, such as an insert of an id that another transaction is inserting. Such a
--    wait is cut short after 250 ms, before the server would look for a deadlock, and the client sends the
--    call again.
-- 4. A caller's open transaction holds nothing that a worker waits for. It only inserts, and its tasks are
--    admitted after the commit.
-- 5. A call of unbounded size locks running tasks last, so that their renewals do not wait behind it.
-- 6. Two batches of many tenants nearly always share a limit, and undoing one wastes its work. So an exchange
--    waits for the limits of its outcomes before it begins, as in rule 2. An enqueue has to insert first, so
--    its first run waits for its limits in place. If rule 3 cuts that short, it runs again by rule 1.

-- Undoes the call. `serve` then waits for the `_keys` and the tasks `_ids`, and runs it again with the JSON
-- object `_changes` merged into its arguments.
CREATE FUNCTION @retry(_keys text[] = NULL, _ids text[] = NULL, _changes jsonb = '{}') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB001'
    USING DETAIL = json_build_array('retry', _keys::text, _ids::text, _changes::text)::text;
END $$;

-- Locks the `_keys`, waiting for each in turn. Advisory locks would not do: the server has room for only a
-- few thousand of those. Until its transaction ends, a new row keeps others from inserting the same key, even
-- once it has been deleted. So the table is always empty.
CREATE FUNCTION @wait_for_keys(_keys text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[];
    _set text;
BEGIN
    WITH held AS (
        INSERT INTO @locks (key)
        SELECT DISTINCT hashtextextended(k, 0) FROM unnest(_keys) k WHERE k IS NOT NULL ORDER BY 1
        RETURNING ctid
    ) SELECT array_agg(ctid) INTO _rows FROM held;
    DELETE FROM @locks WHERE ctid = ANY (_rows);
    -- Remember the first few, because a call asks for a shared limit's key again and again.
    IF cardinality(_keys) <= 8 AND octet_length(current_setting('dibs.keys')) < 2000 THEN
        _set := set_config('dibs.keys', (current_setting('dibs.keys')::text[] || _keys)::text, true);
    END IF;
END $$;

-- Locks all of the `_keys`, or none if one is taken. Returns whether it did.
CREATE FUNCTION @try_lock_keys(_keys text[]) RETURNS bool LANGUAGE plpgsql SET lock_timeout = 1 AS $$
BEGIN
    PERFORM @wait_for_keys(_keys);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Locks the `_keys`, which may include nulls and repeats, or undoes the call. Read what they guard in a later
-- statement.
CREATE FUNCTION @lock_keys(_keys text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    _keys := array_remove(_keys, NULL);
    IF NOT (arraycontained(_keys, current_setting('dibs.keys')::text[]) OR @try_lock_keys(_keys)) THEN
        PERFORM @retry(_keys);
    END IF;
END $$;

-- Locks those of the tasks `_ids` that nobody else holds. Returns their ids. Like every lock on a task, it
-- does not conflict with a child that is being enqueued.
CREATE FUNCTION @try_lock_tasks(_ids text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM @tasks WHERE id = ANY (_ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;

-- Locks those of the tasks `_ids` that exist, or undoes the call.
CREATE FUNCTION @lock_tasks(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _locked text[] := @try_lock_tasks(_ids);
BEGIN
    IF cardinality(_locked) < cardinality(_ids) THEN
        _ids := ARRAY(SELECT id FROM @tasks WHERE id = ANY (@without(_ids, _locked)));
        PERFORM @retry(_ids => _ids) WHERE _ids <> '{}';
    END IF;
END $$;

-- Locks the task `_id`, or undoes the call. Returns its row, or a row of nulls.
CREATE FUNCTION @lock_task(_id text) RETURNS @tasks LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
BEGIN
    SELECT * INTO t FROM @tasks WHERE id = _id FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        PERFORM @retry(_ids => ARRAY[_id]) FROM @tasks WHERE id = _id;
    END IF;
    RETURN t;
END $$;

-- Locks the task `_id` if it is running under `_token`, and returns whether it is. This waits in place,
-- for a call that would lose much by being undone. Whoever holds a running task is about to commit.
CREATE FUNCTION @wait_for_claim(_id text, _token text) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @tasks WHERE id = _id AND token = _token AND place || '' = 'leased' FOR NO KEY UPDATE;
    RETURN FOUND;
END $$;

-- Locks the rows of the limits with the `_keys`, waiting for each in sorted order.
CREATE FUNCTION @wait_for_limits(_keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @limits WHERE @index_key(key) = ANY (ARRAY(SELECT @index_key(k) FROM unnest(_keys) k))
        AND generation >= @lower_bound('limit') ORDER BY @index_key(key) FOR UPDATE;
END $$;

-- Waits for the limits of new tasks, if this is the first run of an enqueue. `_limits` has each task's rules.
CREATE FUNCTION @wait_in_place(_limits jsonb[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF current_setting('dibs.may_wait')::bool THEN
        PERFORM @wait_for_limits(ARRAY(SELECT r->>0 FROM unnest(_limits) l, jsonb_array_elements(l) r));
    END IF;
END $$;

-- Returns the keys of the limits at which the `_outcomes` of an exchange free a slot, or null if there are
-- none. A namespace that has no limits does not read the tasks.
CREATE FUNCTION @limits_to_settle(_outcomes jsonb) RETURNS text[] LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    IF (SELECT max(generation) FROM @limits WHERE generation >= 0) IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT array_agg(r->>0) FROM (
            SELECT jsonb_array_elements_text(_outcomes->'ids')
            UNION ALL SELECT value->>'id' FROM jsonb_each(_outcomes->'others')
        ) ended(id), jsonb_array_elements((
            SELECT limits FROM @tasks WHERE id = ended.id AND place || '' = 'leased' AND limits->0 IS NOT NULL
        )) r
    );
END $$;

-- Waits for the `_keys` and the tasks `_ids` that earlier runs of this call could not lock, and for the
-- limits with the keys `_limits`.
CREATE FUNCTION @wait_for_locks(_keys text[], _limits text[], _ids text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _keys IS NOT NULL THEN
        -- Those who wait for a key race for it when it is freed. This has them queue instead.
        PERFORM pg_advisory_xact_lock(@lock_key('queue ' || min(k))) FROM unnest(_keys) k;
        PERFORM @wait_for_keys(_keys);
    END IF;
    PERFORM @wait_for_limits(_limits || ARRAY(
        SELECT substr(k, length('limit ') + 1) FROM unnest(_keys) k WHERE starts_with(k, 'limit ')
    ));
    PERFORM FROM @tasks WHERE id = ANY (_ids) ORDER BY id FOR NO KEY UPDATE;
END $$;

-- Returns the key of the advisory lock on `_what`. Every version of dibs must get the same key.
CREATE FUNCTION @lock_key(_what text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('@meta ' || _what, 0)
$$;

-- Returns whether no other session holds the advisory lock `_key`. Only a session's lock can be released
-- before the commit. It is not left behind, since the server handles no interrupt within this expression.
CREATE FUNCTION @is_free(_key bigint) RETURNS bool LANGUAGE sql AS $$
    SELECT CASE WHEN pg_try_advisory_lock(_key) THEN pg_advisory_unlock(_key) ELSE false END
$$;

-- Returns the distinct `_texts` that are not among the `_others`, in no order.
CREATE FUNCTION @without(_texts text[], _others text[]) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(_texts) EXCEPT SELECT unnest(_others));
END $$;
