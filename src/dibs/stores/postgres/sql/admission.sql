-- Admitting stored tasks to their limits, parents and lanes, under the namespace's lock.

-- Returns where a task that has never run belongs at `_now`, if no cancelled lease is in its way. It has
-- `_open` unfinished parents, and these `_run_at`, `_expires` and `_limits`.
CREATE FUNCTION @first_place(_open bigint, _run_at bigint, _expires bigint, _limits jsonb, _now bigint)
RETURNS TABLE (status text, place text, wake_at bigint, gate text) LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _open > 0 THEN 'waiting' ELSE 'queued' END,
        CASE
            WHEN _open > 0 THEN 'blocked' WHEN _run_at > _now THEN 'timer'
            WHEN _limits->0 IS NULL THEN 'ready' ELSE 'backlog'
        END,
        CASE WHEN _open > 0 THEN NULL WHEN _run_at > _now THEN _run_at ELSE _run_at + _expires END,
        CASE WHEN _open = 0 AND _run_at <= _now THEN _limits->0->>0 END
$$;

-- Does for all of the `_ids` what `admit` would do for each in turn. The tasks are `_arriving`, or else are
-- placed as if all of their parents were open. Returns false, with nothing done, if a task with limits is to
-- fail, because that may delete a limit that the next task defines afresh.
CREATE FUNCTION @admit_together(_ids text[], _arriving bool) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _ended jsonb; -- the edge state of each parent that is not open
    _failed text[];
    _failing text[];
    _limited bool;
BEGIN
    PERFORM @lock_namespace();
    WITH named AS MATERIALIZED (
        SELECT p, @parent_state(p) AS state FROM @tasks, unnest(parents) p WHERE id = ANY (_ids) GROUP BY p
    )
    SELECT jsonb_object_agg(p, state) FILTER (WHERE state <> 'open'),
        array_agg(p) FILTER (WHERE state = 'failed'),
        (SELECT true FROM @tasks WHERE id = ANY (_ids) AND limits->0 IS NOT NULL LIMIT 1)
    INTO _ended, _failed, _limited FROM named;
    IF _failed IS NOT NULL THEN
        _failing := @failing_with(_ids, _failed);
        IF EXISTS (SELECT FROM @tasks WHERE id = ANY (_failing) AND limits->0 IS NOT NULL) THEN
            RETURN false;
        END IF;
        _ended := _ended || coalesce((SELECT jsonb_object_agg(d, 'failed') FROM unnest(_failing) d), '{}');
    END IF;
    IF _arriving OR _ended IS NOT NULL THEN
        UPDATE @edges SET state = coalesce(_ended->>parent, 'open')
        WHERE child = ANY (_ids) AND (_arriving OR _ended ? parent);
        PERFORM @fail_all(_failing, _ended), @place_all(_ids);
    END IF;
    IF (SELECT min(wake_at) FROM @cancelled_leases) IS NOT NULL THEN
        PERFORM @schedule(x) FROM @tasks x WHERE id = ANY (_ids) AND place || '' IN ('ready', 'backlog')
            AND @unique_is_leased(x.uniq);
    END IF;
    IF _limited THEN
        PERFORM @add_all_users(_ids), @refresh_heads(_ids);
    END IF;
    RETURN true;
END $$;

-- Returns those of the new tasks `_ids` that fail with the parents in `_failed`, or with each other.
CREATE FUNCTION @failing_with(_ids text[], _failed text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _children jsonb := coalesce((
        SELECT jsonb_object_agg(p, ids) FROM (
            SELECT p, jsonb_agg(id) AS ids FROM @tasks, unnest(parents) p
            WHERE id = ANY (_ids) AND NOT runs_after_failure GROUP BY p
        ) named
    ), '{}');
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE failing(id) AS (
            SELECT c FROM unnest(_failed) f, jsonb_array_elements_text(_children->f) c
            UNION SELECT c FROM failing d, jsonb_array_elements_text(_children->d.id) c
        ) SELECT id FROM failing
    );
END $$;

-- Returns how many of the edges into the task `_id` are open, and how many have failed.
CREATE FUNCTION @edge_counts(_id text) RETURNS TABLE (open bigint, failed bigint) LANGUAGE sql STABLE AS $$
    SELECT count(*) FILTER (WHERE state = 'open'), count(*) FILTER (WHERE state = 'failed')
    FROM @edges WHERE child = _id
$$;

-- Ends the new tasks `_ids` as upstream_failed. `_ended` maps each parent that has ended to its edge state.
CREATE FUNCTION @fail_all(_ids text[], _ended jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
BEGIN
    UPDATE @tasks x SET
        status = 'upstream_failed', place = 'final', finished_at = _now,
        wake_at = _now + coalesce(keep, {KEEP_FAILED}),
        (open_edges, failed_edges) = (SELECT * FROM @edge_counts(x.id)),
        (stopped_by, error) = (
            SELECT p, {UPSTREAM} || convert_to(p, 'UTF8') FROM unnest(x.parents) p
            WHERE _ended->>p = 'failed' LIMIT 1
        )
    WHERE id = ANY (_ids);
    PERFORM @append_entry(id, _now, 'upstream_failed', error), @mark(id) FROM (
        SELECT id, error FROM @tasks WHERE id = ANY (_ids) ORDER BY seq + 0
    ) failed;
    PERFORM @count(queue, name, 'waiting', -count(*)), @count(queue, name, 'upstream_failed', count(*))
    FROM @tasks WHERE id = ANY (_ids) GROUP BY name, queue;
END $$;

-- Moves those of the new tasks `_ids` that have not failed to where their edges now put them.
CREATE FUNCTION @place_all(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    c record;
BEGIN
    FOR c IN
        WITH was AS MATERIALIZED (
            SELECT id, status, place, open_edges, expires, limits, run_at,
                parents IS NOT NULL AS has_parents, e.*
            FROM @tasks, @edge_counts(id) e WHERE id = ANY (_ids) AND place || '' <> 'final'
        ), moved AS (
            UPDATE @tasks x SET
                open_edges = was.open, failed_edges = was.failed, run_at = due, status = p.status,
                place = p.place, wake_at = p.wake_at, gate = p.gate
            FROM was, greatest(was.run_at, CASE WHEN has_parents AND open = 0 THEN _now END) due,
                @first_place(was.open, due, was.expires, was.limits, _now) p
            WHERE x.id = was.id AND (was.place = 'arriving' OR was.open <> was.open_edges)
            RETURNING x.queue, x.name, was.status AS old, x.status, x.place
        ) SELECT queue, name, old, status, place, count(*) AS n FROM moved GROUP BY 1, 2, 3, 4, 5
    LOOP
        PERFORM @count(c.queue, c.name, c.old, -c.n), @count_in(c.queue, c.name, c.status, c.place, c.n);
        PERFORM @notify() WHERE c.status = 'queued';
    END LOOP;
END $$;

-- Counts the new tasks `_ids` as users of their limits. One statement serves every limit that is new or keeps
-- its rule.
CREATE FUNCTION @add_all_users(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    c record;
BEGIN
    PERFORM @flush_limit_states();
    FOR c IN
        WITH named AS MATERIALIZED (
            SELECT r, seq FROM @tasks, jsonb_array_elements(limits) r WHERE id = ANY (_ids)
        ), rules AS MATERIALIZED (
            SELECT r->>0 AS key, min(r::text COLLATE "C")::jsonb AS rule, count(*) AS n,
                min(r::text COLLATE "C") = max(r::text COLLATE "C") AS agreed
            FROM named GROUP BY 1
        ), kept AS (
            INSERT INTO @limits AS lim
                (key, concurrency, rate, per, burst, used, tokens, at, held_until, users)
            SELECT key, (rule->1)::bigint, (rule->2)::float8, (rule->3)::bigint, (rule->4)::float8, 0,
                (rule->4)::float8, _now, 0, n
            FROM rules WHERE agreed
            ON CONFLICT (@index_key(key) COLLATE "C") DO UPDATE SET users = lim.users + excluded.users
            WHERE (lim.concurrency, lim.rate, lim.per, lim.burst)
                = (excluded.concurrency, excluded.rate, excluded.per, excluded.burst)
            RETURNING key
        )
        SELECT rule, n, 0 AS seq FROM rules WHERE agreed AND key NOT IN (SELECT key FROM kept)
        UNION ALL SELECT r, 1, seq FROM named WHERE r->>0 IN (SELECT key FROM rules WHERE NOT agreed) IS TRUE
        ORDER BY seq
    LOOP
        PERFORM @add_users(jsonb_build_array(c.rule), true, c.n);
    END LOOP;
    PERFORM @flush_limit_states();
END $$;

-- Does `refresh_head` for the backlogs of the tasks `_ids`. One statement serves those with room and no head.
CREATE FUNCTION @refresh_heads(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _raised text[] := '{}';
    c record;
BEGIN
    FOR c IN
        SELECT gate, queue, name, (
            SELECT best.id FROM @best_gated(b.gate, b.queue, b.name, 'backlog') best
            WHERE (SELECT id FROM @best_gated(b.gate, b.queue, b.name, 'ready')) IS NULL
                AND @now() = (
                    SELECT @opens_at(lim, best.cost) FROM @limits lim
                    WHERE @index_key(key) = @index_key(b.gate)
                )
        ) AS best
        FROM (
            SELECT DISTINCT gate || '' AS gate, queue, name FROM @tasks WHERE id = ANY (_ids)
        ) b WHERE b.gate IS NOT NULL
    LOOP
        IF c.best IS NULL THEN
            PERFORM @refresh_head(c.gate, c.queue, c.name);
        ELSE
            _raised := _raised || c.best;
        END IF;
    END LOOP;
    UPDATE @tasks SET place = 'ready' WHERE id = ANY (_raised);
    IF FOUND THEN
        PERFORM @notify();
    END IF;
END $$;

-- Admits those of the tasks `_ids` that are still arriving.
CREATE FUNCTION @admit_all(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _ids = '{}' THEN
        RETURN;
    END IF;
    PERFORM @lock_namespace();
    IF NOT @admit_together(
        ARRAY(SELECT id FROM @tasks WHERE id = ANY (_ids) AND place || '' = 'arriving'), true
    ) THEN
        PERFORM @admit(a) FROM unnest(_ids) a;
    END IF;
END $$;

-- Locks the task `_id`, and admits it if it is still arriving. Returns its row.
CREATE FUNCTION @admit(_id text) RETURNS @tasks LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
BEGIN
    PERFORM @lock_namespace();
    t := @lock_task(_id);
    IF t.place IS DISTINCT FROM 'arriving' THEN
        RETURN t;
    END IF;
    PERFORM @add_users(t.limits, true);
    IF t.parents IS NULL THEN
        PERFORM @schedule(t);
    ELSE
        t := @rebuild_edges(t);
        PERFORM @follow_edges(t, @failed_parent(t));
    END IF;
    RETURN @lock_task(_id);
END $$;

-- Admits one batch of the tasks that callers' transactions have committed. Returns whether more may be left.
CREATE FUNCTION @admit_arrivals() RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := ARRAY(
        SELECT id FROM @tasks WHERE place = 'arriving' AND wake_at IS NOT NULL
        ORDER BY wake_at LIMIT {BATCH_SIZE}
    );
BEGIN
    IF _ids <> '{}' THEN
        PERFORM @admit_all(_ids);
    END IF;
    RETURN cardinality(_ids) = {BATCH_SIZE};
END $$;
