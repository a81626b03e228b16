-- Storing new tasks. Inserting may wait for an open transaction with the same key, so it comes first and
-- does not take the namespace's lock. What touches other tasks or limits is left to admission.sql.

-- Stores the new tasks in `_list`. In a caller's transaction (`_joined`) it admits none of them. Returns for
-- each the id of the task that answers it, or null where `Stored.records` has None.
CREATE FUNCTION @enqueue(_list jsonb, _joined bool) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _answers text[] := @insert_new(_list, _joined);
    _arriving text[] := '{}';
    _answer text;
    _needs_admission bool;
    params record;
BEGIN
    IF _answers IS NOT NULL THEN
        RETURN _answers;
    END IF;
    FOR params IN SELECT * FROM @inserts(_list) LOOP
        -- An earlier task in this call may have the unique string, but lose it by failing with its parent.
        IF NOT _joined AND params.uniq IS NOT NULL THEN
            PERFORM FROM @tasks
            WHERE uniq IS NOT NULL AND @index_key(uniq) = @index_key(params.uniq) AND place <> 'final'
                AND status || '' = 'waiting' AND id || '' = ANY (_arriving);
            IF FOUND THEN
                PERFORM @admit_all(_arriving);
                _arriving := '{}';
            END IF;
        END IF;
        SELECT * INTO _answer, _needs_admission FROM @insert(params);
        _answers := _answers || _answer;
        IF _needs_admission THEN
            _arriving := _arriving || params.id;
        END IF;
    END LOOP;
    IF NOT _joined THEN
        PERFORM @admit_all(_arriving);
    END IF;
    RETURN _answers;
END $$;

-- Returns [now, answers] for the `_inserts`, given the `_answers` of `enqueue`. An answer is null, or
-- [Record, whether its payload is left out because the caller has just sent the same], or past one page just
-- the id. Nobody else could read the tasks of a `_joined` enqueue, so that reply has every Record.
CREATE FUNCTION @enqueue_reply(_inserts jsonb, _answers text[], _joined bool) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    IF array_remove(_answers, NULL) = '{}' THEN
        RETURN json_build_array(@now(), _answers);
    END IF;
    RETURN json_build_array(@now(), ARRAY(
        SELECT CASE WHEN _joined OR bytes_before < {PAGE_BYTES}
            THEN (SELECT json_build_array(@record(x, NOT same, true), same) FROM @tasks x WHERE id = answer)
            ELSE to_json(answer)
        END FROM (
            SELECT answer, same, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
            FROM (
                SELECT payload, unnest AS answer FROM ROWS FROM (@inserts(_inserts), unnest(_answers))
            ) asked LEFT JOIN LATERAL (
                SELECT same, @record_size(x, NOT same, true) AS size
                FROM @tasks x, LATERAL (SELECT x.payload = asked.payload AS same OFFSET 0) compared
                WHERE x.id = answer OFFSET 0
            ) answered ON true
        ) sized
    ));
END $$;

-- The fast insert: stores one task that `allows_fast_insert`, in the fewest statements. `_now` stands in for
-- the time in tests. `_id`, `_name`, `_queue`, `_payload`, `_spec`, `_priority`, `_max_attempts`, `_keep`,
-- `_digest` and `_origin` are its InsertParams. Returns the time, or null if it leaves the task to `enqueue`.
CREATE FUNCTION @enqueue_one(
    _now bigint, _id text, _name text, _queue text, _payload bytea, _spec bytea, _priority bigint,
    _max_attempts bigint, _keep bigint, _digest text, _origin bigint
) RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = 100 AS $$
DECLARE
    _done text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN NULL;
    END IF;
    _now := coalesce(_now, @clock());
    INSERT INTO @tasks (
        seq, id, name, queue, status, place, priority, run_at, created_at, max_attempts, keep, digest, origin,
        runs_after_failure, cost, spec, payload, plain
    ) VALUES (
        nextval('@seq'), _id, _name, _queue, 'queued', 'ready', _priority, _now, _now, _max_attempts, _keep,
        _digest, _origin, false, 1, _spec, _payload, true
    ) ON CONFLICT (id) DO NOTHING;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    -- One statement serves the usual case. It updates nothing if the task has a tombstone, if every row of
    -- the count is locked, or if the row that it locks has only just been written.
    UPDATE @counts SET n = n + 1 WHERE ctid = (
        SELECT ctid FROM @counts WHERE NOT unmerged AND queue = _queue AND name = _name AND what = 'queued'
        LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
    ) AND NOT EXISTS (SELECT FROM @receipts WHERE key = 'stored:' || _id || ':' || _origin);
    IF NOT FOUND THEN
        IF @receipt('stored:' || _id || ':' || _origin) IS NOT NULL THEN
            DELETE FROM @tasks WHERE id = _id;
            RETURN NULL;
        END IF;
        PERFORM set_config('dibs.counts', '', true), @count(_queue, _name, 'queued', 1), @flush_counts();
    END IF;
    _done := @send_notification(false);
    RETURN _now;
END $$;

-- Stores `_list` in one statement if all of its tasks are new; `_joined` is as for `enqueue`. Nobody sees
-- them before the commit, so each goes straight to the place that admission is likely to give it. Returns the
-- same as `enqueue`, or null if it stored none.
CREATE FUNCTION @insert_new(_list jsonb, _joined bool) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _ids text[] := '{}'; -- of those that need admitting
    _have_parents bool := false;
    _made int := 0;
    _least_id text COLLATE "C";
    c record;
BEGIN
    IF _list = '[]' THEN
        RETURN '{}';
    END IF;
    FOR c IN
        WITH made AS (
            INSERT INTO @tasks (
                seq, id, name, queue, status, place, wake_at, gate, open_edges, priority, run_at, created_at,
                max_attempts, keep, digest, origin, parents, runs_after_failure, uniq, expires, limits, cost,
                spec, payload, plain, fair, fair_hash, order_key, order_skips_dead, debounce, group_id
            )
            SELECT seq, id, name, queue, p.status, CASE WHEN arrives THEN 'arriving' ELSE p.place END,
                CASE WHEN arrives THEN seq ELSE p.wake_at END, CASE WHEN NOT arrives THEN p.gate END,
                CASE WHEN arrives THEN 0 ELSE open END, priority, run_at, _now, max_attempts, keep, digest,
                origin, CASE WHEN open > 0 THEN @texts(parents) END, runs_after_failure, uniq, expires,
                limits, cost, spec, payload, plain, fair, fair_hash, order_key, order_skips_dead, debounce,
                group_id
            FROM (
                SELECT *, nextval('@seq') AS seq, coalesce(jsonb_array_length(parents), 0) AS open,
                    _joined AND num_nonnulls(parents, uniq, limits->0) > 0 AS arrives
                FROM @inserts(_list)
            ) new_tasks, @first_place(open, run_at, expires, limits, _now) p
            RETURNING queue, name, status, place, id, num_nonnulls(parents, uniq, limits->0) AS dependencies
        )
        SELECT queue, name, status, place, count(*) AS n, min(id) AS least_id,
            array_agg(id) FILTER (WHERE dependencies > 0) AS to_admit
        FROM made GROUP BY 1, 2, 3, 4
    LOOP
        PERFORM @count_in(c.queue, c.name, c.status, c.place, c.n), @notify();
        _made := _made + c.n;
        _least_id := least(_least_id, c.least_id);
        _ids := _ids || c.to_admit;
        _have_parents := _have_parents OR c.status = 'waiting';
    END LOOP;
    -- Look for tombstones after the insert, which may have waited for the very deletion that left one.
    -- New ids mostly sort after those of all tombstones, and then need not be looked up one by one.
    IF (SELECT min(key) FROM @receipts WHERE key >= 'stored:' || _least_id) < 'stored;' THEN
        IF EXISTS (
            SELECT FROM @receipts
            WHERE key = ANY (ARRAY(SELECT 'stored:' || id || ':' || origin FROM @inserts(_list)))
        ) THEN
            RAISE unique_violation;
        END IF;
    END IF;
    IF _have_parents THEN
        PERFORM @insert_edges(_ids, CASE WHEN _joined THEN 'new' ELSE 'open' END);
    END IF;
    IF _ids <> '{}' AND NOT _joined THEN
        IF NOT @admit_together(_ids, false) THEN
            RAISE foreign_key_violation;
        END IF;
    END IF;
    IF _have_parents THEN
        RETURN ARRAY(SELECT CASE WHEN parents IS NOT NULL THEN id END FROM @inserts(_list));
    END IF;
    RETURN array_fill(NULL::text, ARRAY[_made]);
EXCEPTION WHEN unique_violation OR foreign_key_violation THEN
    RETURN NULL;
END $$;

-- Adds edges in `_state` to the new tasks `_ids`. Raises unless each parent was stored before its children.
CREATE FUNCTION @insert_edges(_ids text[], _state text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM (
            SELECT p, min(seq) AS first FROM @tasks, unnest(parents) p WHERE id = ANY (_ids) GROUP BY p
        ) named
        WHERE coalesce((SELECT seq FROM @tasks WHERE id = named.p FOR KEY SHARE) >= first, true)
    ) THEN
        RAISE foreign_key_violation;
    END IF;
    INSERT INTO @edges (child, parent, gathered, state)
    SELECT id, p, false, _state FROM @tasks, unnest(parents) p WHERE id = ANY (_ids);
END $$;

-- Stores one row of `inserts`, `params`, unless a task or a tombstone answers it. Returns its answer, as
-- `enqueue` does, and whether it has yet to be admitted.
CREATE FUNCTION @insert(params record, OUT _answer text, OUT _arriving bool) LANGUAGE plpgsql AS $$
DECLARE
    _tombstone text := 'stored:' || params.id || ':' || params.origin;
    _parents text[] := @texts(params.parents);
    _status text := CASE WHEN _parents IS NULL THEN 'queued' ELSE 'waiting' END;
    _place text := CASE
        WHEN _parents IS NOT NULL OR params.uniq IS NOT NULL OR params.limits->0 IS NOT NULL THEN 'arriving'
        WHEN params.run_at > @now() THEN 'timer' ELSE 'ready'
    END;
    _seq bigint;
    _digest text;
    _parent text;
BEGIN
    LOOP
        IF @receipt(_tombstone) IS NOT NULL THEN
            RETURN;
        END IF;
        SELECT id, digest INTO _answer, _digest FROM @tasks WHERE id = params.id;
        IF FOUND AND _digest IS DISTINCT FROM params.digest THEN
            PERFORM @refuse('key_conflict', params.id);
        END IF;
        _answer := coalesce(_answer, @holder(params.uniq));
        IF _answer IS NOT NULL THEN
            RETURN;
        END IF;
        FOREACH _parent IN ARRAY coalesce(_parents, '{}') LOOP
            -- This is the weakest lock: it stops a deletion, but no claim or completion.
            PERFORM FROM @tasks WHERE id = _parent FOR KEY SHARE;
            IF NOT FOUND THEN
                PERFORM @refuse('unknown_parent', params.name, _parent);
            END IF;
        END LOOP;
        _seq := nextval('@seq');
        INSERT INTO @tasks (
            seq, id, name, queue, status, place, priority, run_at, created_at, wake_at, max_attempts, keep,
            digest, origin, parents, runs_after_failure, uniq, expires, limits, cost, spec, payload, plain,
            fair, fair_hash, order_key, order_skips_dead, debounce, group_id
        ) VALUES (
            _seq, params.id, params.name, params.queue, _status, _place, params.priority, params.run_at,
            @now(), CASE _place
                WHEN 'arriving' THEN _seq WHEN 'timer' THEN params.run_at ELSE params.run_at + params.expires
            END,
            params.max_attempts, params.keep, params.digest, params.origin, _parents,
            params.runs_after_failure, params.uniq, params.expires, params.limits, params.cost, params.spec,
            params.payload, params.plain, params.fair, params.fair_hash, params.order_key,
            params.order_skips_dead, params.debounce, params.group_id
        ) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    IF @receipt(_tombstone) IS NOT NULL THEN
        DELETE FROM @tasks WHERE id = params.id;
        RETURN;
    END IF;
    IF _parents IS NOT NULL THEN
        INSERT INTO @edges (child, parent, gathered, state)
        SELECT params.id, p, false, 'new' FROM unnest(_parents) p ON CONFLICT DO NOTHING;
        _answer := params.id;
    END IF;
    PERFORM @count_in(params.queue, params.name, _status, _place, 1), @notify();
    _arriving := _place = 'arriving';
END $$;
