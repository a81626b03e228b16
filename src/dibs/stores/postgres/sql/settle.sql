-- Ending and renewing attempts, each under its token.

-- Returns a row for each Outcome in the JSON `_list`. Its `later` is when its delay is over.
CREATE FUNCTION @outcomes(_list jsonb) RETURNS TABLE (
    id text, kind text, status text, data bytea, later bigint, awaits text, hold text, limits jsonb,
    stopped_by text, wait jsonb, payload text, spec text, forget jsonb, wanted jsonb
) LANGUAGE sql STABLE AS $$
    SELECT id, kind, status, @bytes(data), @now() + delay, awaits, hold, limits, stopped_by, wait, payload,
        spec, forget,
        CASE WHEN status = 'queued' THEN wanted END
    FROM jsonb_to_recordset(_list) o(
        id text, kind text, status text, data text, delay bigint, awaits text, hold text, limits jsonb,
        stopped_by text, wait jsonb, payload text, spec text, forget jsonb, wanted jsonb
    )
$$;

-- Applies `_outcomes`, and returns a Verdict for each. Completions come as the columns `ids`, `tokens` and
-- `results`. Any other outcome has a null id there, and is in `others` under its position. So is a completion
-- whose task has another kind of outcome in this call.
CREATE FUNCTION @settle(_outcomes jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _ids jsonb := _outcomes->'ids';
    _tokens jsonb := _outcomes->'tokens';
    _results jsonb := _outcomes->'results';
    _others jsonb := _outcomes->'others';
    _verdicts text[] := array_fill('ok'::text, ARRAY[jsonb_array_length(_ids)]);
    _done int[] := CASE WHEN _others = '{}' THEN @complete(_ids, _tokens, _results) END;
    _run jsonb;
    _outcome jsonb;
BEGIN
    IF cardinality(_done) = cardinality(_verdicts) THEN
        RETURN _verdicts;
    END IF;
    -- Neighbouring outcomes are applied together wherever their order cannot matter.
    FOR _run IN
        WITH remaining AS MATERIALIZED (
            SELECT n, jsonb_build_object('n', n) || coalesce(_others->(n::text), jsonb_build_object(
                'id', _ids->n, 'token', _tokens->n, 'kind', 'completed', 'data', _results->n
            )) AS o FROM generate_series(0, cardinality(_verdicts) - 1) n
            WHERE n NOT IN (SELECT unnest(_done))
        ), sorted AS (
            SELECT n, o, CASE
                WHEN count(*) OVER (PARTITION BY o->>'id') > 1 OR o->>'stopped_by' IS NOT NULL THEN n
                WHEN o->>'hold' IS NULL AND o->>'limits' IS NULL AND o->>'wanted' IS NULL THEN -1
                WHEN o->>'status' = 'dead_letter' THEN n ELSE -2
            END AS sort FROM remaining
        )
        SELECT jsonb_agg(o ORDER BY n) FROM (
            SELECT n, o, sort,
                row_number() OVER (ORDER BY n) - row_number() OVER (PARTITION BY sort ORDER BY n) AS run
            FROM sorted
        ) numbered GROUP BY sort, run ORDER BY min(n)
    LOOP
        FOREACH _outcome IN ARRAY @settle_together(_run) LOOP
            _verdicts[(_outcome->'n')::int + 1] := @settle_late(_outcome);
        END LOOP;
    END LOOP;
    RETURN _verdicts;
END $$;

-- Locks the tasks of the Outcomes in `_list`, and applies those whose tokens are current. Returns the others.
CREATE FUNCTION @settle_together(_list jsonb) RETURNS jsonb[] LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    PERFORM @lock_tasks(ARRAY(SELECT o->>'id' FROM jsonb_array_elements(_list) o));
    SELECT jsonb_agg(o->'id') FILTER (WHERE completes) AS ids,
        jsonb_agg(o->'token') FILTER (WHERE completes) AS tokens,
        jsonb_agg(o->'data') FILTER (WHERE completes) AS results,
        jsonb_agg(o) FILTER (WHERE NOT completes) AS unfinished,
        coalesce(array_agg(o) FILTER (WHERE completes IS NULL), '{}') AS late
    INTO c FROM (
        SELECT o, (
            SELECT o->>'kind' = 'completed' FROM @tasks
            WHERE id = o->>'id' AND token = o->>'token' AND place || '' = 'leased'
        ) AS completes FROM jsonb_array_elements(_list) o OFFSET 0
    ) checked;
    PERFORM @complete(c.ids, c.tokens, c.results), @end_attempts(c.unfinished);
    RETURN c.late;
END $$;

-- Returns the Verdict on an `_outcome` whose token is not current, which for a resend is 'ok' again. If the
-- token is that of a cancelled lease, this ends it.
CREATE FUNCTION @settle_late(_outcome jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _id text := _outcome->>'id';
    _token text := _outcome->>'token';
    _kind text := _outcome->>'kind';
    t @tasks := @lock_task(_id);
    _verdict text := @token_verdict(t, _token);
BEGIN
    IF _verdict = 'cancelled' THEN
        PERFORM @end_cancelled_runs(ARRAY[_id]);
    ELSIF (CASE WHEN t.token = _token THEN _kind = 'completed' ELSE
        EXISTS (SELECT FROM @entries WHERE task = _id AND token = _token AND kind = _kind)
        OR @receipt('ended:' || _id || ':' || _token) = _kind
    END) THEN
        RETURN 'ok';
    ELSIF _verdict = 'stale' THEN
        PERFORM @tally(t, 'stale');
    END IF;
    RETURN _verdict;
END $$;

-- Of the columns `_ids`, `_tokens` and `_results`, completes the tasks whose tokens are current and that
-- nobody else holds. Returns their positions.
CREATE FUNCTION @complete(_ids jsonb, _tokens jsonb, _results jsonb) RETURNS int[]
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
    _done int[];
    _completed text[];
    _first_id text;
    _last_id text;
    _held @holdings[];
    _members @line_member[];
    _limits jsonb[];
    _counts json;
    _set text;
BEGIN
    -- A task that another call changes during this statement is locked, but not completed.
    WITH done AS (
        UPDATE @tasks x SET
            status = 'completed', place = 'final', finished_at = _now, error = NULL, suspect = false,
            wake_at = _now + coalesce(x.keep, {KEEP_COMPLETED}), result = @bytes(_results->>(u.n::int - 1)),
            open_edges = 0, failed_edges = 0, order_position = NULL, debounce_position = NULL, permits = NULL
        FROM jsonb_array_elements_text(_ids) WITH ORDINALITY u(id, n), LATERAL (
            SELECT ctid, CASE WHEN num_nonnulls(order_position, debounce_position, permits) > 0
                THEN (id, order_position, debounce_position, permits)::@holdings
            END AS held FROM @tasks
            WHERE id = u.id AND token = _tokens->>(u.n::int - 1) AND place || '' = 'leased'
            FOR NO KEY UPDATE SKIP LOCKED
        ) was WHERE x.ctid = was.ctid
        RETURNING u.n::int - 1 AS n, x.id, x.queue, x.name, x.limits, was.held,
            greatest(0, _now - x.started_at) AS took
    )
    SELECT array_agg(n), array_agg(id), min(id), max(id),
        array_agg(held) FILTER (WHERE (held).id IS NOT NULL),
        array_agg(limits) FILTER (WHERE limits->0 IS NOT NULL), (
            SELECT json_agg(json_build_object(
                'queue', queue, 'name', name, 'running', -n, 'completed', n, 'total_completed', n,
                'total_run_time', took, 'total_run_le_' || bucket, n
            )) FROM (
                SELECT queue, name, @run_bucket(took) AS bucket, count(*) AS n, sum(took) AS took
                FROM done GROUP BY 1, 2, 3
            ) sums
        )
    INTO _done, _completed, _first_id, _last_id, _held, _limits, _counts FROM done;
    _set := @add_counts(_counts);
    _set := CASE WHEN _done IS NOT NULL THEN @notify_readers() END;
    IF _held IS NOT NULL THEN
        SELECT _limits || array_agg(@permit_rules(h.permits)) FILTER (WHERE h.permits IS NOT NULL),
            array_agg(@member(@order_line(order_key), h.order_position, seq, h.id))
                FILTER (WHERE h.order_position IS NOT NULL)
            || array_agg(@member(@debounce_line(name, debounce), h.debounce_position, seq, h.id))
                FILTER (WHERE h.debounce_position IS NOT NULL)
        INTO _limits, _members FROM unnest(_held) h,
            LATERAL (SELECT order_key, name, debounce, seq FROM @tasks WHERE id = h.id OFFSET 0) x;
    END IF;
    IF _limits IS NOT NULL THEN
        PERFORM @leave_limits(_limits, _limits);
    END IF;
    IF _members IS NOT NULL THEN
        PERFORM @leave_lines(_members);
    END IF;
    -- Read the edges only now, so that one that was added just before the lock is seen.
    -- Ids mostly rise with time, so their range leaves out the dead edges of older tasks.
    IF (SELECT true FROM @edges WHERE child BETWEEN _first_id AND _last_id ORDER BY child LIMIT 1) OR (
        SELECT true FROM @edges WHERE parent BETWEEN _first_id AND _last_id AND state <> ''
        ORDER BY parent LIMIT 1
    ) THEN
        DELETE FROM @edges WHERE child = ANY (_completed);
        PERFORM @mark(_completed);
    END IF;
    RETURN _done;
END $$;

-- Ends the attempts of locked, running tasks by the Outcomes in `_list`, none of which is a completion.
CREATE FUNCTION @end_attempts(_list jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
    c record;
BEGIN
    PERFORM @add_entry(id, kind, data) FROM @outcomes(_list);
    DELETE FROM @steps WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM @steps WHERE task = o.id AND name = forgotten)
        FROM @outcomes(_list) o, jsonb_array_elements_text(o.forget) forgotten
    ));
    PERFORM @start_afresh(_list);
    -- A task that is due at once, and a dead letter, stay leased until `schedule` or `finish` moves them.
    WITH was AS MATERIALIZED (
        SELECT o.*, x.*, o.kind IN ('released', 'suspended', 'unstarted') AS refunded, CASE
            WHEN o.status = 'waiting' THEN 'blocked'
            WHEN o.status <> 'dead_letter' AND o.later > _now THEN 'timer' ELSE 'leased'
        END AS place
        FROM @outcomes(_list) o, LATERAL (
            SELECT ctid AS address, limits AS held, claims - (o.kind = 'unstarted')::int AS claims,
                CASE WHEN limits IS NULL THEN o.limits END AS attached, @permit_rules(permits) AS permitted
            FROM @tasks WHERE id = o.id OFFSET 0
        ) x
    ), ended AS (
        UPDATE @tasks x SET
            status = replace(was.status, 'dead_letter', 'running'), place = was.place, token = NULL,
            awaits = was.awaits, attempts = x.attempts - refunded::int, claims = was.claims,
            error = CASE WHEN refunded THEN x.error WHEN kind <> 'continued' THEN data END,
            wait = CASE WHEN was.place = 'blocked' THEN was.wait END,
            suspect = kind = 'crashed' OR x.suspect AND kind NOT IN ('failed', 'suspended', 'continued'),
            started_at = CASE WHEN was.claims > 0 OR kind <> 'unstarted' THEN x.started_at END,
            worker = CASE WHEN was.claims > 0 OR kind <> 'unstarted' THEN x.worker END,
            limits = coalesce(held, attached),
            wanted = was.wanted, permits = NULL, group_id = CASE
                WHEN attached IS NULL AND was.wanted IS NULL THEN x.group_id
                ELSE @group_id(x.fair, @all_limits(coalesce(held, attached), was.wanted, NULL))
            END,
            run_at = CASE
                WHEN was.status IN ('waiting', 'dead_letter') THEN x.run_at
                ELSE coalesce(later, least(x.run_at, _now))
            END,
            wake_at = CASE WHEN was.place <> 'leased' THEN later END
        FROM was WHERE x.ctid = was.address
        RETURNING x.id, x.queue, x.name, x.status, x.place, x.wake_at, x.error, was.stopped_by, kind, held,
            @all_limits(attached, x.wanted, NULL) AS attached, permitted, CASE
                WHEN x.place <> 'blocked' THEN x.place = 'leased' AND x.status <> 'running'
                WHEN x.wait IS NOT NULL THEN false
                WHEN NOT @is_signal(x.awaits) THEN x.open_edges <= 0
                ELSE (SELECT true FROM @steps WHERE task = x.id AND name = x.awaits)
            END AS due, x.wait IS NOT NULL AS has_wait
    )
    SELECT array_agg(id) FILTER (WHERE due) AS due, array_agg(id) FILTER (WHERE has_wait) AS waiters,
        array_agg(held) FILTER (WHERE held->0 IS NOT NULL) AS freed,
        array_agg(permitted) FILTER (WHERE permitted IS NOT NULL) AS permitted,
        array_agg(attached) FILTER (WHERE attached->0 IS NOT NULL) AS attached,
        array_agg(id) FILTER (WHERE status = 'running') AS dead,
        array_agg(error) FILTER (WHERE status = 'running') AS errors,
        array_agg(stopped_by) FILTER (WHERE status = 'running') AS stopped_by, min(wake_at) AS wake_at, (
            SELECT json_agg(item) FROM (
                SELECT queue, name, status, place, count(*) AS n,
                    count(*) FILTER (WHERE kind = 'lost') AS lost
                FROM ended GROUP BY 1, 2, 3, 4
            ) sums, unnest(ARRAY[@counted(queue, name, status, place, n), json_build_object(
                'queue', queue, 'name', name, 'running', -n, 'total_recovered', lost,
                'total_retried', n * (status = 'retry_scheduled')::int
            )]) item
        ) AS counts
    INTO c FROM ended;
    PERFORM @add_counts(c.counts), @join_limits(c.attached, true), @allow_wake_at(c.wake_at),
        CASE WHEN c.wake_at IS NOT NULL THEN @notify() END;
    PERFORM @hold_limit(hold, max(coalesce(later, _now))) FROM @outcomes(_list)
    WHERE hold IS NOT NULL GROUP BY hold;
    PERFORM @schedule(c.due || @begin_waits(c.waiters)),
        @finish(c.dead, 'dead_letter', c.errors, c.stopped_by);
    -- The task whose failure ended one of these may have been replayed while the outcome was on its way.
    PERFORM @revive(ARRAY(
        SELECT id FROM unnest(c.dead, c.stopped_by) u(id, parent)
        WHERE @parent_state(parent) IN ('open', 'ok')
    ));
    PERFORM @leave_limits(c.freed || c.permitted, c.permitted);
END $$;

-- Gives a new payload to each locked task whose Outcome in `_list` is 'continued', and drops its gathered
-- edges and its steps apart from signals.
CREATE FUNCTION @start_afresh(_list jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _ids text[];
BEGIN
    WITH continued AS (
        UPDATE @tasks x SET
            attempts = 0, payload = coalesce(@bytes(o.payload), x.payload),
            spec = coalesce(@bytes(o.spec), x.spec)
        FROM @outcomes(_list) o
        WHERE o.kind = 'continued' AND x.ctid = (SELECT ctid FROM @tasks WHERE id = o.id)
        RETURNING x.id
    ) SELECT array_agg(id) INTO _ids FROM continued;
    IF _ids IS NOT NULL THEN
        DELETE FROM @steps WHERE task = ANY (_ids) AND NOT @is_signal(name);
        PERFORM @unwatch(array_agg(child), array_agg(parent))
        FROM @edges WHERE child = ANY (_ids) AND gathered;
    END IF;
END $$;

-- Applies the `_renewals`, each of which is [id, token, lease]. With `_linger` they renew cancelled leases
-- too. Returns for each [Verdict, the new expiry or 0].
CREATE FUNCTION @renew(_renewals jsonb, _linger bool) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
    _replies json[];
    _lease bigint;
    _expiry bigint;
    _verdict text;
    t @tasks;
    r record;
BEGIN
    FOR r IN
        SELECT e->>0 AS id, e->>1 AS token, (e->>2)::bigint AS lease FROM jsonb_array_elements(_renewals) e
    LOOP
        -- Only a task that is still ours is locked. Bulk work may hold one that has ended.
        PERFORM @lock_tasks(ARRAY[id]) FROM @tasks
        WHERE id = r.id AND token = r.token AND place || '' = 'leased';
        UPDATE @tasks SET wake_at = @now() + coalesce(r.lease, lease)
        WHERE id = r.id AND token = r.token AND place || '' = 'leased' RETURNING wake_at INTO _expiry;
        _verdict := 'ok';
        IF NOT FOUND THEN
            SELECT * INTO t FROM @tasks WHERE id = r.id;
            _verdict := @check_token(t, r.token);
            SELECT lease INTO _lease FROM @cancelled_leases
            WHERE task = r.id AND token = r.token AND _linger FOR NO KEY UPDATE SKIP LOCKED;
            UPDATE @cancelled_leases SET wake_at = @now() + coalesce(r.lease, lease)
            WHERE task = r.id AND _lease IS NOT NULL RETURNING wake_at INTO _expiry;
        END IF;
        _replies := _replies || json_build_array(_verdict, coalesce(_expiry, 0));
    END LOOP;
    RETURN _replies;
END $$;
