-- Edges between tasks. A child's row guards the edges into it.
--
-- A call that changes a parent's status holds its row, and then marks it if it has edges. That misses an edge
-- which has not been committed. So a call that adds edges ends with `lock_open_parents`, which either keeps
-- the parent as it is until the commit, or marks it.

-- Returns the state of an edge whose parent has `_status`.
CREATE FUNCTION @edge_state(_status text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN _status = 'completed' THEN 'ok'
        WHEN _status IN ('dead_letter', 'cancelled', 'upstream_failed') THEN 'failed'
        ELSE 'open'
    END
$$;

-- Returns the state that a new edge from the task `_id` should have, or null if there is no such task. The
-- task cannot be deleted before the commit, nor replayed. If it is open it may still finish.
CREATE FUNCTION @parent_state(_id text) RETURNS text LANGUAGE plpgsql STRICT AS $$
DECLARE
    _state text;
BEGIN
    SELECT @edge_state(status) INTO _state FROM @tasks WHERE id = _id FOR KEY SHARE;
    IF _state <> 'open' THEN
        SELECT @edge_state(status) INTO _state FROM @tasks WHERE id = _id FOR SHARE SKIP LOCKED;
        IF NOT FOUND THEN
            PERFORM @retry(_ids => ARRAY[_id]);
        END IF;
    END IF;
    RETURN _state;
END $$;

-- Notes that this call has added open edges from `_parents`.
CREATE FUNCTION @note_open_parents(_parents text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF _parents <> '{}' THEN
        PERFORM set_config('dibs.parents', (current_setting('dibs.parents')::text[] || _parents)::text, true);
    END IF;
END $$;

-- Keeps the parents that `note_open_parents` has noted open until the commit, and marks those that have
-- finished or may be finishing. This comes at the end of the call, because its locks hold up renewals. They
-- are not shared, because calls that overlap could pass a shared lock on, and keep a renewal out for good.
CREATE FUNCTION @lock_open_parents() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _parents text[] := current_setting('dibs.parents');
BEGIN
    _parents := @without(_parents, ARRAY(
        SELECT id FROM @tasks WHERE id = ANY (_parents) AND place <> 'final' FOR NO KEY UPDATE SKIP LOCKED
    ));
    -- A claim may pass over the parents while they are locked, so workers are told to look again.
    PERFORM @mark(_parents), @notify();
END $$;

-- Returns the tasks that have an edge from `_parent`. The order leaves the planner only the index by parent.
CREATE FUNCTION @children(_parent text) RETURNS TABLE (child text) LANGUAGE sql STABLE AS $$
    SELECT e.child FROM @edges e WHERE e.parent = _parent AND e.state <> '' ORDER BY e.state
$$;

-- Returns the parents that the task `_id` has gained by `watch`.
CREATE FUNCTION @gathered(_id text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT parent FROM @edges WHERE child = _id AND gathered ORDER BY parent);
END $$;

-- Returns whether a task that `_awaits` this is suspended on a signal.
CREATE FUNCTION @is_signal(_awaits text) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(starts_with(_awaits, {SIGNAL}), false)
$$;

-- Notes that the tasks `_ids` may have changed status, so that `settle_edges` updates the edges from them.
CREATE FUNCTION @mark(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _set text;
BEGIN
    INSERT INTO @marked (n, parent)
    SELECT nextval('@seq'), id FROM unnest(_ids) id WHERE (SELECT true FROM @children(id) LIMIT 1);
    _set := CASE WHEN FOUND THEN set_config('dibs.marked', 'yes', true) END; -- for `exchange`
END $$;

-- Returns by how much an edge that `_was` in one state and is now in `_state` changes the number in
-- `_counted`.
CREATE FUNCTION @count_change(_counted text, _was text, _state text) RETURNS int LANGUAGE sql IMMUTABLE AS $$
    SELECT (_state = _counted)::int - (_was = _counted)::int
$$;

-- Makes the edges into the task `t` afresh, from its parents and `_gathered`, and writes its counts of them.
-- Returns the parents that are open.
CREATE FUNCTION @rebuild_edges(t @tasks, _gathered text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    -- This is counted once, because each use of a long array unpacks it again.
    _after int := coalesce(cardinality(t.parents), 0);
    _open text[];
    _failed int;
BEGIN
    DELETE FROM @edges WHERE child = t.id;
    WITH made AS (
        INSERT INTO @edges (child, seq, parent, gathered, state)
        SELECT t.id, t.seq, p, n > _after, coalesce(@parent_state(p), 'open')
        FROM unnest(t.parents || _gathered) WITH ORDINALITY u(p, n)
        ON CONFLICT DO NOTHING RETURNING parent, gathered, state
    )
    SELECT coalesce(array_agg(parent) FILTER (WHERE state = 'open'), '{}'),
        count(*) FILTER (WHERE state = 'failed' AND NOT gathered)
    INTO _open, _failed FROM made;
    UPDATE @tasks SET open_edges = cardinality(_open), failed_edges = _failed
    WHERE id = t.id AND (open_edges, failed_edges) <> (cardinality(_open), _failed);
    RETURN _open;
END $$;

-- Ends the tasks `_ids` as upstream_failed, each because of its item of `_parents`.
CREATE FUNCTION @fail_with(_ids text[], _parents text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _errors bytea[] := ARRAY(SELECT {UPSTREAM} || convert_to(p, 'UTF8') FROM unnest(_parents) p);
BEGIN
    PERFORM @append_entry(id, @now(), 'upstream_failed', error) FROM unnest(_ids, _errors) u(id, error);
    PERFORM @finish(_ids, 'upstream_failed', _errors, _parents);
END $$;

-- Acts on the counts of edges of the waiting tasks `_ids`: fails each, queues it, or leaves it waiting.
CREATE FUNCTION @follow_edges(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    SELECT array_agg(id) FILTER (WHERE failed IS NOT NULL) AS failing,
        array_agg(failed) FILTER (WHERE failed IS NOT NULL) AS parents,
        array_agg(id) FILTER (WHERE failed IS NULL AND open_edges = 0) AS free
    INTO c FROM (
        SELECT id, open_edges, CASE WHEN failed_edges > 0 AND NOT runs_after_failure THEN (
            SELECT p FROM unnest(x.parents) p
            WHERE (SELECT state FROM @edges WHERE child = x.id AND parent = p) = 'failed' LIMIT 1
        ) END AS failed FROM @tasks x WHERE id = ANY (_ids) OFFSET 0
    ) judged;
    PERFORM @fail_with(c.failing, c.parents), @schedule(c.free);
END $$;

-- Gives the locked children of the edges at `_rows` the news that those have gone from `_old_states` to
-- `_states`.
CREATE FUNCTION @update_edges(_rows tid[], _old_states text[], _states text[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    c record;
BEGIN
    WITH updated AS (
        UPDATE @edges e SET state = u.state FROM unnest(_rows, _old_states, _states) u(address, was, state)
        WHERE e.ctid = u.address RETURNING e.child, e.parent, e.gathered, u.was, u.state
    ), changes AS (
        SELECT child, sum(@count_change('open', was, state)) AS open,
            sum(CASE WHEN gathered THEN 0 ELSE @count_change('failed', was, state) END) AS failed,
            min(parent) FILTER (WHERE state = 'failed' AND NOT gathered) AS failed_parent,
            array_agg(parent) FILTER (WHERE state <> 'failed') AS recovered,
            array_agg(parent) FILTER (WHERE state <> 'open') AS ended
        FROM updated GROUP BY child
    ), judged AS MATERIALIZED (
        SELECT d.child, d.failed_parent, d.failed <> 0 AS failed_changed, x.* FROM changes d, LATERAL (
            SELECT ctid AS address, seq, open_edges + d.open AS open, failed_edges + d.failed AS failed, CASE
                WHEN wait IS NOT NULL THEN CASE WHEN wait->2 ?| d.ended THEN 'wake' END
                WHEN place = 'blocked' AND NOT @is_signal(awaits) THEN CASE
                    WHEN d.failed_parent IS NOT NULL AND NOT runs_after_failure THEN 'fail'
                    WHEN open_edges + d.open <= 0 THEN 'queue'
                END
                -- A revival that another failed parent refused is tried again when that one is replayed.
                WHEN status = 'upstream_failed' AND d.recovered IS NOT NULL AND failed_edges + d.failed = 0
                    OR status = 'dead_letter' AND stopped_by = ANY (d.recovered) THEN 'revive'
            END AS action FROM @tasks WHERE id = d.child OFFSET 0
        ) x
    ), counted AS (
        -- `schedule` clears the count of open edges, so a task that is queued is usually written only once.
        UPDATE @tasks x SET open_edges = j.open, failed_edges = j.failed FROM judged j
        WHERE x.ctid = j.address AND (j.action IS DISTINCT FROM 'queue' OR j.failed_changed)
    )
    SELECT array_agg(child) FILTER (WHERE action = 'queue') AS free,
        array_agg(child) FILTER (WHERE action = 'wake') AS woken,
        array_agg(child) FILTER (WHERE action = 'fail') AS failing,
        array_agg(failed_parent) FILTER (WHERE action = 'fail') AS parents,
        array_agg(child ORDER BY seq) FILTER (WHERE action = 'revive') AS reviving
    INTO c FROM judged;
    PERFORM @fail_with(c.failing, c.parents), @schedule(c.free, _edges_closed => true), @schedule(c.woken),
        @revive(c.reviving);
END $$;

-- Updates up to `_budget` edges of marked parents, oldest mark first. It passes over a parent that someone
-- else holds, and stops short of such a child, so that a parent's children are released in seq order.
CREATE FUNCTION @settle_edges(_budget bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _first bigint := @lower_bound('seq');
    _after bigint := _first - 1;
    marks record;
    edges record;
BEGIN
    WHILE EXISTS (SELECT FROM @marked WHERE n > _after) AND _budget > 0 LOOP
        WITH taken AS MATERIALIZED (
            SELECT ctid, n, parent FROM @marked WHERE n > _after
            ORDER BY n LIMIT _budget FOR UPDATE SKIP LOCKED
        ), parents AS MATERIALIZED (
            SELECT parent, coalesce(
                (SELECT @edge_state(status) FROM @tasks WHERE id = parent FOR NO KEY UPDATE SKIP LOCKED),
                (SELECT 'busy' FROM @tasks WHERE id = parent), 'open'
            ) AS state FROM taken GROUP BY parent ORDER BY min(n)
        )
        SELECT max(n) AS last, array_agg(ctid) AS addresses, array_agg(parent) AS marked,
            ARRAY(SELECT parent FROM parents WHERE state <> 'busy') AS parents,
            ARRAY(SELECT state FROM parents WHERE state <> 'busy') AS states
        INTO marks FROM taken;
        EXIT WHEN marks.last IS NULL;
        SELECT count(*) AS found, max(n) AS reached, array_agg(parent) FILTER (WHERE NOT free) AS stopped,
            array_agg(address) FILTER (WHERE free) AS addresses, array_agg(was) FILTER (WHERE free) AS was,
            array_agg(state) FILTER (WHERE free) AS states
        INTO edges FROM (
            SELECT *, bool_and(locked) OVER (PARTITION BY n ORDER BY i) AS free FROM (
                SELECT m.*, e.address, e.was, row_number() OVER () AS i, coalesce(
                    (SELECT true FROM @tasks WHERE id = e.child FOR NO KEY UPDATE SKIP LOCKED), false
                ) AS locked
                FROM unnest(marks.parents, marks.states) WITH ORDINALITY m(parent, state, n), LATERAL (
                    SELECT x.* FROM unnest(array_remove('{open,ok,failed}', m.state)) s, LATERAL (
                        SELECT ctid AS address, child, state AS was FROM @edges
                        WHERE parent = m.parent AND state >= s AND state <= s AND state <> ''
                        ORDER BY state, seq LIMIT _budget
                    ) x OFFSET 0
                ) e LIMIT _budget
            ) outdated
        ) checked;
        -- The parent at which the budget ran out may have more edges, and those after it were not looked at.
        IF edges.found = _budget THEN
            marks.parents := marks.parents[:edges.reached - 1];
        END IF;
        DELETE FROM @marked WHERE ctid = ANY (ARRAY(
            SELECT address FROM unnest(marks.addresses, marks.marked) u(address, parent)
            WHERE parent IN (SELECT unnest(marks.parents) EXCEPT SELECT unnest(edges.stopped)) IS TRUE
        ));
        PERFORM @update_edges(edges.addresses, edges.was, edges.states);
        _budget := _budget - greatest(edges.found, cardinality(marks.addresses));
        _after := marks.last;
    END LOOP;
    IF _after >= _first THEN
        PERFORM @notify() WHERE EXISTS (SELECT FROM @marked WHERE n >= _first);
    END IF;
END $$;
