-- Edges between tasks, all under the namespace's lock.

-- Returns the state of an edge whose parent has `_status`.
CREATE FUNCTION @edge_state(_status text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN _status = 'completed' THEN 'ok'
        WHEN _status IN ('dead_letter', 'cancelled', 'upstream_failed') THEN 'failed'
        ELSE 'open'
    END
$$;

-- Returns the state that an edge from the task `_id` should have, or null if there is no such task. The lock
-- keeps it true: a fast completion skips a locked task, and looks for edges only once it holds the row.
CREATE FUNCTION @parent_state(_id text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT @edge_state(status) FROM @tasks WHERE id = _id FOR SHARE);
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

-- Returns whether the task `t` is suspended on a signal.
CREATE FUNCTION @awaits_signal(t @tasks) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(starts_with(t.awaits, {SIGNAL}), false)
$$;

-- Notes that the status of the task `_id` has changed, so that `settle_edges` updates the edges from it.
CREATE FUNCTION @mark(_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM @children(_id)) THEN
        INSERT INTO @marked (n, parent) VALUES (nextval('@seq'), _id) ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Returns by how much an edge that `_was` in one state and is now in `_state` changes the number in
-- `_counted`.
CREATE FUNCTION @count_change(_counted text, _was text, _state text) RETURNS int LANGUAGE sql IMMUTABLE AS $$
    SELECT (_state = _counted)::int - (_was = _counted)::int
$$;

-- Makes the edges into the task `t` afresh, from its parents and `_gathered`. Returns it with its new counts.
CREATE FUNCTION @rebuild_edges(INOUT t @tasks, _gathered text[] = NULL) LANGUAGE plpgsql AS $$
DECLARE
    -- This is counted once, because each use of a long array unpacks it again.
    _after int := coalesce(cardinality(t.parents), 0);
BEGIN
    DELETE FROM @edges WHERE child = t.id;
    WITH made AS (
        INSERT INTO @edges (child, parent, gathered, state)
        SELECT t.id, p, n > _after, coalesce(@parent_state(p), 'open')
        FROM unnest(t.parents || _gathered) WITH ORDINALITY u(p, n)
        ON CONFLICT DO NOTHING RETURNING gathered, state
    )
    SELECT count(*) FILTER (WHERE state = 'open'), count(*) FILTER (WHERE state = 'failed' AND NOT gathered)
    INTO t.open_edges, t.failed_edges FROM made;
END $$;

-- Returns the first parent in the `after` of the task `t` that has failed, or null.
CREATE FUNCTION @failed_parent(t @tasks) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF t.failed_edges = 0 THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT p FROM unnest(t.parents) p WHERE @parent_state(p) = 'failed' LIMIT 1);
END $$;

-- Fails the task `t` because of `_failed_parent`, keeps it waiting for its open edges, or else queues it.
CREATE FUNCTION @follow_edges(t @tasks, _failed_parent text = NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _failed_parent IS NOT NULL AND NOT t.runs_after_failure THEN
        t.error := {UPSTREAM} || convert_to(_failed_parent, 'UTF8');
        t.stopped_by := _failed_parent;
        PERFORM @add_entry(t, 'upstream_failed', t.error), @finish(t, 'upstream_failed');
    ELSIF t.open_edges > 0 THEN
        PERFORM @block(t);
    ELSE
        PERFORM @unblock(t);
    END IF;
END $$;

-- Takes back the unique string of the final task `_id`. Returns false if an uncommitted task has it.
CREATE FUNCTION @retake_unique(_id text) RETURNS bool LANGUAGE plpgsql SET lock_timeout = 50 AS $$
BEGIN
    UPDATE @tasks SET place = 'blocked' WHERE id = _id;
    RETURN true;
EXCEPTION WHEN unique_violation OR lock_not_available THEN
    RETURN false;
END $$;

-- Begins a new run of the final task `t`, with an entry of `_kind`, and if `_fresh` without its steps.
-- Returns the Verdict.
CREATE FUNCTION @restart(t @tasks, _kind text, _fresh bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _states text[] := ARRAY(SELECT coalesce(@parent_state(p), 'gone') FROM unnest(t.parents) p);
BEGIN
    IF @holder(t.uniq) IS NOT NULL THEN
        RETURN 'unique_taken';
    ELSIF 'gone' = ANY (_states) THEN
        RETURN 'parent_gone';
    ELSIF 'failed' = ANY (_states) AND NOT t.runs_after_failure THEN
        RETURN 'parent_failed';
    ELSIF t.uniq IS NOT NULL THEN
        IF NOT @retake_unique(t.id) THEN
            RETURN 'unique_taken';
        END IF;
    END IF;
    IF _fresh THEN
        DELETE FROM @steps WHERE task = t.id;
    END IF;
    -- A completion is recorded only on the task, so copy it to the history before the task is reset.
    IF t.status = 'completed' THEN
        PERFORM @append_entry(
            t.id, coalesce(t.finished_at, @now()), 'completed', NULL,
            t.attempts, t.worker, t.started_at, t.token
        );
    END IF;
    PERFORM @add_entry(t, _kind);
    SELECT 0, 0, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
    INTO t.attempts, t.claims, t.replayed, t.started_at, t.finished_at, t.worker, t.token, t.stopped_by,
        t.result, t.error, t.progress;
    -- A dependent that never ran keeps the delay it was given; an operator's replay means now.
    IF _kind = 'replayed' THEN
        t.run_at := @now();
    END IF;
    PERFORM @add_users(t.limits, false);
    PERFORM @follow_edges(@rebuild_edges(t, CASE WHEN NOT _fresh THEN @gathered(t.id) END)), @mark(t.id);
    RETURN 'ok';
END $$;

-- Restarts the task `t`, which had failed because of a parent that has now been replayed.
CREATE FUNCTION @revive(t @tasks) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF @restart(t, 'revived', false) = 'unique_taken' THEN
        PERFORM @add_entry(t, 'not_revived');
    END IF;
END $$;

-- Acts on the child of the edge `e`, which is now in `_state`. `_open` and `_failed` are the child's new
-- counts.
CREATE FUNCTION @edge_changed(e @edges, _state text, _open int, _failed int)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    t @tasks := @lock_task(e.child);
BEGIN
    t.open_edges := _open;
    t.failed_edges := _failed;
    IF t.place = 'blocked' THEN
        PERFORM @follow_edges(t, CASE WHEN _state = 'failed' AND NOT e.gathered THEN e.parent END);
    ELSE
        PERFORM @save(t), @revive(t);
    END IF;
END $$;

-- Updates up to `_budget` edges of marked parents, oldest mark first. Returns whether some are left.
CREATE FUNCTION @settle_edges(_budget bigint) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    m @marked;
    e @edges;
    _outdated @edges[];
    _wanted text;
    _more bool;
    c record;
    -- The children whose counts alone have changed. They are written at the end, so a wide fan-in only once.
    _children text[] := '{}';
    _open int[] := '{}';
    _failed int[] := '{}';
    i int;
BEGIN
    IF NOT EXISTS (SELECT FROM @marked WHERE n > 0) THEN
        RETURN false;
    END IF;
    PERFORM @lock_namespace();
    LOOP
        SELECT * INTO m FROM @marked WHERE n >= coalesce(m.n, 0) ORDER BY n LIMIT 1;
        _more := FOUND;
        EXIT WHEN NOT _more OR _budget <= 0;
        _wanted := coalesce(@parent_state(m.parent), 'open');
        _outdated := ARRAY(
            SELECT found_.edge FROM unnest(array_remove('{open,ok,failed}', _wanted)) s, LATERAL (
                SELECT x AS edge FROM @edges x
                WHERE x.parent = m.parent AND x.state >= s AND x.state <= s AND x.state <> ''
                ORDER BY x.state LIMIT _budget
            ) found_ LIMIT _budget
        );
        IF cardinality(_outdated) < _budget THEN
            DELETE FROM @marked WHERE n = m.n;
        END IF;
        FOREACH e IN ARRAY _outdated LOOP
            UPDATE @edges SET state = _wanted WHERE child = e.child AND parent = e.parent;
            SELECT open_edges, failed_edges, status, runs_after_failure, stopped_by,
                place = 'blocked' AND NOT coalesce(starts_with(awaits, {SIGNAL}), false) AS waits
            INTO c FROM @tasks WHERE id = e.child FOR NO KEY UPDATE;
            i := coalesce(array_position(_children, e.child), cardinality(_children) + 1);
            _children[i] := e.child;
            _open[i] := coalesce(_open[i], c.open_edges) + @count_change('open', e.state, _wanted);
            _failed[i] := coalesce(_failed[i], c.failed_edges)
                + CASE WHEN e.gathered THEN 0 ELSE @count_change('failed', e.state, _wanted) END;
            -- A revival that another failed parent refused is tried again when that one is replayed in turn.
            IF c.waits AND (
                    _open[i] <= 0 OR _wanted = 'failed' AND NOT e.gathered AND NOT c.runs_after_failure
                )
                OR _wanted <> 'failed' AND (
                    c.status = 'upstream_failed' AND _failed[i] = 0
                    OR c.status = 'dead_letter' AND c.stopped_by = e.parent
                )
            THEN
                PERFORM @edge_changed(e, _wanted, _open[i], _failed[i]);
                _open[i] := NULL;
                _failed[i] := NULL;
            END IF;
        END LOOP;
        _budget := _budget - greatest(cardinality(_outdated), 1);
    END LOOP;
    UPDATE @tasks SET open_edges = u.open, failed_edges = u.failed
    FROM unnest(_children, _open, _failed) u(child, open, failed) WHERE id = u.child AND u.open IS NOT NULL;
    IF _more THEN
        PERFORM @notify();
    END IF;
    RETURN _more;
END $$;

-- Under `_token`, adds edges from `_parents` to the task `_id`. Returns [Verdict, the parent at fault or
-- null].
CREATE FUNCTION @watch(_id text, _token text, _parents text[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    e @edges;
    _verdict text;
    _parent text;
    _state text;
    _may_depend bool;
BEGIN
    PERFORM @lock_namespace();
    t := @lock_task(_id);
    _verdict := @check_token(t, _token);
    IF _verdict <> 'ok' THEN
        RETURN json_build_array(_verdict, NULL);
    END IF;
    SELECT p INTO _parent FROM unnest(_parents) p WHERE @parent_state(p) IS NULL LIMIT 1;
    IF FOUND THEN
        RETURN json_build_array('parent_gone', _parent);
    END IF;
    -- Only a task that has edges in can depend on this one, so the usual gather needs no search.
    _may_depend := EXISTS (SELECT FROM @edges WHERE child = ANY (_parents));
    WITH RECURSIVE downstream(id) AS (
        SELECT _id COLLATE "C"
        UNION SELECT c.child COLLATE "C" FROM downstream d, @children(d.id) c WHERE _may_depend
    )
    SELECT _parents[min(array_position(_parents, id COLLATE "default"))] INTO _parent FROM downstream;
    IF _parent IS NOT NULL THEN
        RETURN json_build_array('cycle', _parent);
    END IF;
    FOREACH _parent IN ARRAY _parents LOOP
        _state := @parent_state(_parent);
        SELECT * INTO e FROM @edges WHERE child = _id AND parent = _parent;
        CONTINUE WHEN e.state = _state;
        INSERT INTO @edges (child, parent, gathered, state) VALUES (_id, _parent, true, _state)
        ON CONFLICT (child, parent) DO UPDATE SET state = _state;
        t.open_edges := t.open_edges + @count_change('open', coalesce(e.state, ''), _state);
        IF NOT e.gathered THEN
            t.failed_edges := t.failed_edges + @count_change('failed', e.state, _state);
        END IF;
    END LOOP;
    -- A claim may have passed over the parents while they were locked.
    PERFORM @save(t), @notify();
    RETURN '["ok", null]';
END $$;
