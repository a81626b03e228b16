-- Storing new tasks. Inserting may wait for an open transaction with the same id, unique string or debounce
-- line, so it comes first. What needs a lock is left to admission.sql.

-- Stores the new tasks in `_list`. In a caller's transaction (`_joined`) it admits none of them. Returns for
-- each the id of the task that answers it, or null where `Stored.records` has None.
CREATE FUNCTION @enqueue(_list jsonb, _joined bool) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _lines text[] := '{}';
    _answers text[];
    _arriving text[];
    _answer text;
    _stored bool;
    _one jsonb;
    params record;
BEGIN
    IF @any_debounced(_list) THEN
        _lines := ARRAY(
            SELECT @debounce_line(name, debounce) FROM @inserts(_list) WHERE debounce IS NOT NULL
        );
        PERFORM @wait_for_keys(ARRAY(SELECT @enqueue_key(l) FROM unnest(_lines) l));
        PERFORM @apply_replacements(_lines) WHERE NOT _joined;
    END IF;
    IF _lines = '{}' OR @may_all_join(_lines) THEN
        _answers := @insert_new(_list, _joined);
    ELSE
        _answers := @debounce_together(_list, _lines, _joined);
    END IF;
    IF _answers IS NOT NULL THEN
        RETURN _answers;
    END IF;
    FOR _one IN SELECT jsonb_build_array(run) FROM @single_runs(_list) LOOP
        SELECT * INTO params FROM @inserts(_one);
        -- An earlier task in this call may have the unique string, but lose it by failing with its parent.
        IF NOT _joined AND params.uniq IS NOT NULL THEN
            PERFORM FROM @tasks
            WHERE uniq IS NOT NULL AND @index_key(uniq) = @index_key(params.uniq) AND place <> 'final'
                AND status || '' = 'waiting' AND id || '' = ANY (_arriving);
            IF FOUND THEN
                PERFORM @admit_in_turn(_arriving);
                _arriving := NULL;
            END IF;
        END IF;
        SELECT * INTO _answer, _stored FROM @insert(params, _one, _joined);
        _answers := _answers || _answer;
        IF _stored THEN
            _arriving := _arriving || params.id;
            -- A task that is stored as cancelled must not answer for a later one.
            IF NOT _joined AND num_nonnulls(params.uniq, params.debounce) > 0
                AND EXISTS (SELECT FROM @cancels_spawned(params.spawned_by))
            THEN
                PERFORM @admit_in_turn(_arriving);
                _arriving := NULL;
            END IF;
        END IF;
    END LOOP;
    IF NOT _joined THEN
        PERFORM @admit_in_turn(_arriving), @apply_replacements(_lines);
    END IF;
    RETURN @with_cancelled(_list, _answers);
END $$;

-- Returns the `_answers` for `_list`, in which each task that was stored as cancelled now answers itself.
CREATE FUNCTION @with_cancelled(_list jsonb, _answers text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT coalesce(n.unnest, CASE WHEN n.spawned_by IS NOT NULL THEN (
            SELECT id FROM @tasks WHERE id = n.id AND origin = n.origin AND place || '' = 'final'
        ) END) FROM ROWS FROM (@inserts(_list), unnest(_answers)) n
    );
END $$;

-- Returns [now, answers] for the `_inserts`, given the `_answers` of `enqueue`. An answer is null, or
-- [Record, whether its payload is left out because the caller has just sent the same], or past one page just
-- the id. Nobody else could read the tasks of a `_joined` enqueue, so that reply has every Record. There, a
-- pending task is shown with the payload that it is to take.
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
                SELECT payload, unnest AS answer,
                    _joined AND debounce IS NOT NULL AND id <> unnest AS replaces
                FROM ROWS FROM (@inserts(_inserts), unnest(_answers))
            ) asked LEFT JOIN LATERAL (
                SELECT same, @record_size(x, NOT same, true) AS size
                FROM @tasks x,
                    LATERAL (SELECT replaces OR x.payload = asked.payload AS same OFFSET 0) compared
                WHERE x.id = answer OFFSET 0
            ) answered ON true
        ) sized
    ));
END $$;

-- Stores `_list` in one statement if all of its tasks are new; `_joined` is as for `enqueue`. Nobody sees
-- them before the commit, so most go straight to the place that admission is likely to give them. Returns the
-- same as `enqueue`, or null if it stored none.
CREATE FUNCTION @insert_new(_list jsonb, _joined bool) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _done text;
    made record;
BEGIN
    IF _list = '[]' THEN
        RETURN '{}';
    END IF;
    -- Whatever tasks share is worked out once for each run.
    WITH runs AS MATERIALIZED (
        SELECT *, CASE WHEN parents IS NULL THEN 'queued' ELSE 'waiting' END AS status, CASE
            WHEN _joined AND num_nonnulls(parents, uniq, limits->0, spawned_by) > 0 THEN 'arriving'
            WHEN parents IS NOT NULL AND order_key IS NOT NULL THEN 'arriving'
            WHEN parents IS NOT NULL THEN 'blocked' WHEN run_at > _now THEN 'timer'
            WHEN order_key IS NULL AND debounce IS NULL THEN 'ready' ELSE 'arriving'
        END AS place FROM @insert_runs(_list)
    ), inserted AS (
        INSERT INTO @tasks (
            seq, id, name, queue, status, place, wake_at, open_edges, priority, run_at, created_at,
            max_attempts, keep, digest, origin, parents, runs_after_failure, uniq, expires, limits, cost,
            spec, payload, fair, fair_hash, order_key, order_skips_dead, debounce, group_id,
            debounce_position, spawned_by, labels, on_failure
        )
        SELECT seq, id, name, queue, status, place,
            CASE place
                WHEN 'ready' THEN run_at + expires WHEN 'arriving' THEN seq WHEN 'timer' THEN run_at
            END,
            CASE WHEN place = 'blocked' THEN jsonb_array_length(parents) ELSE 0 END, priority, run_at, _now,
            max_attempts, keep, digest, origin, CASE WHEN parents IS NOT NULL THEN @texts(parents) END,
            runs_after_failure, uniq, expires, limits, cost, spec, @bytes(payload), fair, fair_hash,
            order_key, order_skips_dead, debounce, group_id, CASE WHEN debounce IS NOT NULL THEN seq END,
            spawned_by, labels, on_failure
        FROM runs, LATERAL (
            SELECT jsonb_array_elements_text(ids) AS id, jsonb_array_elements_text(payloads) AS payload,
                nextval('@seq') AS seq
        ) u
        RETURNING id, seq, place, parents, uniq, limits, debounce, spawned_by, labels
    )
    SELECT * INTO made FROM (
        SELECT count(*) AS n, min(id) AS least_id, array_agg(seq) AS seqs,
            array_agg(id) FILTER (WHERE place = 'arriving' OR num_nonnulls(parents, uniq) > 0) AS to_admit,
            array_agg(id) FILTER (WHERE limits <> '[]') AS limited,
            array_agg(limits) FILTER (WHERE limits <> '[]') AS limits,
            array_agg(id) FILTER (WHERE parents IS NOT NULL) AS children,
            array_agg(id) FILTER (WHERE debounce IS NOT NULL) AS debounced,
            array_agg(id) FILTER (WHERE labels IS NOT NULL) AS labelled,
            array_agg(id) FILTER (WHERE spawned_by IS NOT NULL) AS spawned,
            array_agg(spawned_by) FILTER (WHERE spawned_by IS NOT NULL) AS spawners
        FROM inserted
    ) tasks, (
        SELECT json_agg(@counted(queue, name, status, place, n)) AS counts,
            array_agg((queue, name, group_id)::@group_key) FILTER (WHERE place = 'ready' AND ahead IS NULL)
                AS headless,
            array_agg((queue, name, group_id)::@group_key) FILTER (WHERE NOT ahead) AS outdated,
            min(rank) AS rank, min(run_at) AS run_at, min(expires_at) AS expires_at
        FROM (
            SELECT queue, name, group_id, status, place, sum(jsonb_array_length(ids)) AS n,
                min(-priority) AS rank, min(run_at) AS run_at, min(run_at + expires) AS expires_at
            FROM runs GROUP BY 1, 2, 3, 4, 5
        ) sums LEFT JOIN @lock_head(
            sums.queue, sums.name, CASE WHEN place = 'ready' AND NOT _joined THEN sums.group_id END,
            sums.rank, sums.run_at
        ) ON true
    ) groups;
    -- Look for receipts after the insert, which may have waited for the very deletion that left one.
    -- New ids mostly sort after those of all receipts, and then need not be looked up one by one.
    IF EXISTS (SELECT FROM @receipts WHERE key >= 'stored:' || made.least_id AND key < 'stored;') THEN
        IF EXISTS (
            SELECT FROM @receipts
            WHERE key = ANY (ARRAY(SELECT @stored_receipt(id, origin) FROM @inserts(_list)))
        ) THEN
            RAISE unique_violation;
        END IF;
    END IF;
    IF made.children IS NOT NULL THEN
        PERFORM @insert_edges(made.children);
    END IF;
    IF NOT @add_links(made.spawned, made.spawners, _joined) THEN
        made.to_admit := @without(made.to_admit || made.spawned, NULL);
    END IF;
    IF made.debounced IS NOT NULL THEN
        INSERT INTO @lines (line_position, seq, line, task)
        SELECT seq, seq, @debounce_line(name, debounce), id FROM @tasks WHERE id = ANY (made.debounced);
    END IF;
    _done := @add_labels(made.labelled);
    _done := @add_to_blocks(made.seqs);
    _done := @add_counts(made.counts);
    _done := @allow_wake_at(made.expires_at);
    _done := @notify();
    _done := @add_heads(made.headless, made.rank, made.run_at);
    _done := @wait_in_place(made.limits); -- Refreshing a head may lock a limit, out of order.
    _done := @refresh_heads(made.outdated, made.rank, made.run_at);
    IF made.to_admit IS NULL THEN
        _done := @join_limits(made.limits, true);
    ELSIF NOT _joined THEN
        _done := @admit_in_turn(@without(made.to_admit || made.limited, NULL));
    END IF;
    IF made.children IS NOT NULL OR made.spawned IS NOT NULL AND made.to_admit IS NOT NULL THEN
        RETURN @with_cancelled(
            _list, ARRAY(SELECT CASE WHEN parents IS NOT NULL THEN id END FROM @inserts(_list))
        );
    END IF;
    RETURN array_fill(NULL::text, ARRAY[made.n::int]);
EXCEPTION WHEN unique_violation OR foreign_key_violation THEN
    RETURN NULL;
END $$;

-- Locks a row of the head of the group `_group_id` in the lane of `_queue` and `_name`, if one is free.
-- Returns whether that leaves nothing to do for new tasks of `_rank` and `_run_at`: see groups.sql. A
-- waiter's head never does, because if it was out of date, the limit has to be woken.
CREATE FUNCTION @lock_head(_queue text, _name text, _group_id bigint, _rank bigint, _run_at bigint)
RETURNS TABLE (ahead bool) LANGUAGE sql STABLE AS $$
    SELECT (rank, run_at) < (_rank, _run_at) AND waits_at IS NULL FROM @heads
    WHERE queue = _queue AND name = _name AND group_id = _group_id AND generation >= @lower_bound('head')
    LIMIT 1 FOR UPDATE SKIP LOCKED
$$;

-- Adds edges to the new tasks `_ids`. Raises unless each parent was stored before its children.
CREATE FUNCTION @insert_edges(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM (
            SELECT p, min(seq) AS first FROM @tasks, unnest(parents) p WHERE id = ANY (_ids) GROUP BY p
        ) named
        WHERE coalesce((SELECT seq FROM @tasks WHERE id = named.p FOR KEY SHARE) >= first, true)
    ) THEN
        RAISE foreign_key_violation;
    END IF;
    INSERT INTO @edges (child, seq, parent, gathered, state)
    SELECT id, seq, p, false, CASE WHEN place = 'arriving' THEN 'new' ELSE 'open' END
    FROM @tasks, unnest(parents) p WHERE id = ANY (_ids);
END $$;

-- Stores `params`, the row of `inserts` for `_list`, as an arriving task, unless another task or a receipt
-- answers it. `_joined` is as for `enqueue`. Returns its answer, as that does, and whether it was stored.
CREATE FUNCTION @insert(params record, _list jsonb, _joined bool, OUT _answer text, OUT _stored bool)
LANGUAGE plpgsql AS $$
DECLARE
    _receipt text := @stored_receipt(params.id, params.origin);
    _parents text[] := @texts(params.parents);
    _line text := @debounce_line(params.name, params.debounce);
    _status text := CASE WHEN _parents IS NULL THEN 'queued' ELSE 'waiting' END;
    _seq bigint;
    _digest text;
    _parent text;
BEGIN
    LOOP
        _answer := @receipt(_receipt);
        IF _answer IS NOT NULL THEN
            _answer := nullif(_answer, '');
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
        -- The receipt is read again, because this task may have been deleted since it was last read.
        IF _line IS NOT NULL AND @receipt(_receipt) IS NULL THEN
            _answer := @record_replacement(_line, params, _list, _joined);
            IF _answer IS NOT NULL THEN
                RETURN;
            END IF;
        END IF;
        _seq := nextval('@seq');
        INSERT INTO @tasks (
            seq, id, name, queue, status, place, priority, run_at, created_at, wake_at, max_attempts, keep,
            digest, origin, parents, runs_after_failure, uniq, expires, limits, cost, spec, payload,
            fair, fair_hash, order_key, order_skips_dead, debounce, group_id, spawned_by, labels, on_failure
        ) VALUES (
            _seq, params.id, params.name, params.queue, _status, 'arriving', params.priority, params.run_at,
            @now(), _seq, params.max_attempts, params.keep, params.digest, params.origin, _parents,
            params.runs_after_failure, params.uniq, params.expires, params.limits, params.cost, params.spec,
            params.payload, params.fair, params.fair_hash, params.order_key,
            params.order_skips_dead, params.debounce, params.group_id, params.spawned_by, params.labels,
            params.on_failure
        ) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    IF @receipt(_receipt) IS NOT NULL THEN
        DELETE FROM @tasks WHERE id = params.id;
        RETURN;
    END IF;
    IF _line IS NOT NULL THEN
        UPDATE @tasks SET debounce_position = @join_debounce_line(_line, seq, id) WHERE id = params.id;
    END IF;
    IF params.spawned_by IS NOT NULL THEN
        PERFORM @add_links(ARRAY[params.id], ARRAY[params.spawned_by], _joined);
    END IF;
    IF _parents IS NOT NULL THEN
        INSERT INTO @edges (child, seq, parent, gathered, state)
        SELECT params.id, _seq, p, false, 'new' FROM unnest(_parents) p ON CONFLICT DO NOTHING;
        _answer := params.id;
    END IF;
    IF params.labels IS NOT NULL THEN
        PERFORM @add_labels(ARRAY[params.id]);
    END IF;
    PERFORM @count(params.queue, params.name, _status, 1), @add_to_blocks(ARRAY[_seq]), @notify();
    _stored := true;
END $$;
