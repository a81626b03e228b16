-- The edges that a running task adds to itself, and the search for a cycle among them.

-- Returns whether one of the tasks `_waiters` is the task `_id` or waits for it, through edges and lines.
CREATE FUNCTION @waits_for(_waiters text[], _id text) RETURNS bool LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        WITH RECURSIVE upstream(id) AS (
            SELECT w COLLATE "C" FROM unnest(_waiters) w
            UNION SELECT p.parent FROM upstream u, LATERAL (
                SELECT parent FROM @edges WHERE child = u.id
                UNION ALL SELECT f.task FROM (
                    SELECT name, order_key, debounce FROM @tasks
                    WHERE id = u.id AND place <> 'final' AND num_nonnulls(order_key, debounce) > 0 OFFSET 0
                ) x, unnest(ARRAY[@order_line(order_key), @debounce_line(name, debounce)]) l, @first_in(l) f
                OFFSET 0
            ) p
        ) SELECT FROM upstream WHERE id = _id
    );
END $$;

-- Returns the first of the `_parents` for which the task `t` cannot wait without a cycle, or null.
CREATE FUNCTION @first_in_cycle(t @tasks, _parents text[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    _half int;
BEGIN
    -- Usually nothing waits for this task, and so there is nothing to search.
    IF t.order_key IS NULL AND t.debounce IS NULL AND NOT EXISTS (SELECT FROM @children(t.id)) THEN
        RETURN CASE WHEN t.id = ANY (_parents) THEN t.id END;
    ELSIF NOT @waits_for(_parents, t.id) THEN
        RETURN NULL;
    END IF;
    WHILE cardinality(_parents) > 1 LOOP
        _half := cardinality(_parents) / 2;
        _parents := CASE
            WHEN @waits_for(_parents[:_half], t.id) THEN _parents[:_half] ELSE _parents[_half + 1:]
        END;
    END LOOP;
    RETURN _parents[1];
END $$;

-- Under `_token`, adds edges from `_parents` to the task `_id`. Returns [Verdict, the parent at fault or
-- null].
CREATE FUNCTION @watch(_id text, _token text, _parents text[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _verdict text;
    _fault text;
    _states text[];
    _added int;
BEGIN
    -- Two calls could each add half of a cycle, so they take turns.
    PERFORM @lock_keys('{cycles}');
    SELECT * INTO t FROM @tasks WHERE id = _id;
    _verdict := @check_token(t, _token);
    IF _verdict <> 'ok' THEN
        RETURN json_build_array(_verdict, NULL);
    END IF;
    _parents := ARRAY(SELECT p FROM unnest(_parents) WITH ORDINALITY u(p, n) GROUP BY p ORDER BY min(n));
    _states := ARRAY(SELECT @parent_state(p) FROM unnest(_parents) p);
    _fault := _parents[array_position(_states, NULL)];
    IF _fault IS NOT NULL THEN
        RETURN json_build_array('parent_gone', _fault);
    END IF;
    _fault := @first_in_cycle(t, _parents);
    IF _fault IS NOT NULL THEN
        RETURN json_build_array('cycle', _fault);
    END IF;
    -- Nobody else sees the new edges yet, so the task is locked only after they are in.
    WITH added AS (
        INSERT INTO @edges (child, seq, parent, gathered, state)
        SELECT _id, t.seq, u.parent, true, u.state FROM unnest(_parents, _states) u(parent, state)
        WHERE (SELECT true FROM @edges WHERE child = _id AND parent = u.parent) IS NULL RETURNING state
    ) SELECT count(*) INTO _added FROM added WHERE state = 'open';
    IF NOT @wait_for_claim(_id, _token) THEN
        PERFORM @retry();
    END IF;
    UPDATE @tasks SET open_edges = open_edges + _added WHERE id = _id;
    PERFORM @update_edges(array_agg(e.address), array_agg(e.state), array_agg(u.state))
    FROM unnest(_parents, _states) u(parent, state), LATERAL (
        SELECT ctid AS address, state FROM @edges WHERE child = _id AND parent = u.parent OFFSET 0
    ) e WHERE e.state <> u.state;
    PERFORM @note_open_parents(array_agg(p)) FROM unnest(_parents, _states) u(p, state) WHERE state = 'open';
    RETURN '["ok", null]';
END $$;
