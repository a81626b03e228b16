-- The edges that a running task adds to itself, and the search for a cycle among them.

-- Returns the parents of the task `_id`, and the first in each line whose key it has.
CREATE FUNCTION @awaited_by(_id text) RETURNS TABLE (task text) LANGUAGE sql STABLE AS $$
    SELECT parent FROM @edges WHERE child = _id
    UNION ALL SELECT f.task FROM (
        SELECT name, order_key, debounce FROM @tasks
        WHERE id = _id AND place <> 'final' AND num_nonnulls(order_key, debounce) > 0 OFFSET 0
    ) x, unnest(ARRAY[@order_line(order_key), @debounce_line(name, debounce)]) l, @first_in(l) f
    OFFSET 0
$$;

-- Returns the tasks `_ids` and then those upstream of them, each with what it waits for, up to SEARCH_ROWS.
CREATE FUNCTION @upstream(_ids text[]) RETURNS TABLE (waiter text, awaited text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _rows int := 0;
BEGIN
    -- The server takes the recursion only as far as the loop reads.
    FOR waiter, awaited IN
        WITH RECURSIVE reached(id) AS (
            SELECT w COLLATE "C" FROM unnest(_ids) w
            UNION SELECT a.task COLLATE "C" FROM reached r, @awaited_by(r.id) a
        ) SELECT r.id, ARRAY(SELECT task FROM @awaited_by(r.id)) FROM reached r
    LOOP
        RETURN NEXT;
        _rows := _rows + 1 + cardinality(awaited);
        EXIT WHEN _rows >= {SEARCH_ROWS};
    END LOOP;
END $$;

-- Returns whether one of the tasks `_waiters` is the task `_id` or waits for it, or null if the search
-- stopped before it knew.
CREATE FUNCTION @waits_for(_waiters text[], _id text) RETURNS bool LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT CASE
            WHEN bool_or(waiter = _id OR _id = ANY (awaited)) THEN true
            WHEN coalesce(sum(1 + cardinality(awaited)), 0) < {SEARCH_ROWS} THEN false
        END FROM @upstream(_waiters)
    );
END $$;

-- Returns whether the task `t` may wait for the `_parents`, as the reply of `watch`.
CREATE FUNCTION @search_for_cycle(t @tasks, _parents text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    _found bool;
    _half int;
BEGIN
    -- Usually nothing waits for this task, and so there is nothing to search.
    IF t.order_key IS NULL AND t.debounce IS NULL AND NOT EXISTS (SELECT FROM @children(t.id)) THEN
        RETURN CASE WHEN t.id = ANY (_parents) THEN ARRAY['cycle', t.id] ELSE '{ok,NULL}' END;
    END IF;
    _found := @waits_for(_parents, t.id);
    IF NOT _found THEN
        RETURN '{ok,NULL}';
    END IF;
    WHILE _found IS NOT NULL AND cardinality(_parents) > 1 LOOP
        _half := cardinality(_parents) / 2;
        _found := @waits_for(_parents[:_half], t.id);
        _parents := CASE WHEN NOT _found THEN _parents[_half + 1:] ELSE _parents[:_half] END;
    END LOOP;
    RETURN ARRAY[CASE WHEN _found IS NULL THEN 'ok' ELSE 'cycle' END, _parents[1]];
END $$;

-- Under `_token`, adds edges from `_parents` to the task `_id`. Returns [Verdict, the parent that is at fault
-- or at which the search stopped, or null].
CREATE FUNCTION @watch(_id text, _token text, _parents text[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _verdict text;
    _fault text;
    _reply text[];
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
    _reply := @search_for_cycle(t, _parents);
    IF _reply[1] = 'cycle' THEN
        RETURN to_json(_reply);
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
    RETURN to_json(_reply);
END $$;
