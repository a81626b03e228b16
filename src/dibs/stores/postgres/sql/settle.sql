-- Ending and renewing attempts, each under its token.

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
    _done int[] := @complete_plain(_ids, _tokens, _results);
    _n int;
BEGIN
    IF cardinality(_done) < cardinality(_verdicts) THEN
        PERFORM @lock_namespace();
        FOR _n IN SELECT n FROM generate_series(0, cardinality(_verdicts) - 1) n WHERE n <> ALL (_done) LOOP
            _verdicts[_n + 1] := @settle_one(coalesce(
                _others->(_n::text),
                jsonb_build_object(
                    'id', _ids->_n, 'token', _tokens->_n, 'kind', 'completed', 'data', _results->_n
                )
            ));
        END LOOP;
    END IF;
    RETURN _verdicts;
END $$;

-- The fast completion: of the columns `_ids`, `_tokens` and `_results`, completes in one statement the plain
-- tasks that have no edges. Returns their positions.
CREATE FUNCTION @complete_plain(_ids jsonb, _tokens jsonb, _results jsonb) RETURNS int[]
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _rows tid[];
    _positions int[];
    _done int[] := '{}';
    _edges bool;
    c record;
BEGIN
    SELECT array_agg(x.ctid), array_agg(u.n - 1) INTO _rows, _positions
    FROM jsonb_array_elements_text(_ids) WITH ORDINALITY u(id, n), LATERAL (
        SELECT ctid FROM @tasks
        WHERE id = u.id AND token = _tokens->>(u.n::int - 1) AND place || '' = 'leased' AND plain
        FOR NO KEY UPDATE SKIP LOCKED
    ) x;
    IF _rows IS NULL THEN
        RETURN _done;
    END IF;
    -- Read the edges only now, so that one that was added just before the lock is seen.
    _edges := (SELECT true FROM @edges ORDER BY child LIMIT 1);
    FOR c IN
        WITH done AS (
            UPDATE @tasks x SET
                status = 'completed', place = 'final', finished_at = _now, error = NULL, suspect = false,
                wake_at = _now + coalesce(x.keep, {KEEP_COMPLETED}), result = @bytes(_results->>u.n)
            FROM unnest(_rows, _positions) u(address, n)
            WHERE x.ctid = u.address AND (_edges IS NULL OR coalesce(
                (SELECT false FROM @children(x.id) LIMIT 1),
                (SELECT false FROM @edges WHERE child = x.id LIMIT 1),
                true
            ))
            RETURNING u.n, x.queue, x.name, greatest(0, _now - x.started_at) AS took
        )
        SELECT queue, name, @run_bucket(took) AS bucket, count(*) AS n, sum(took)::bigint AS took,
            array_agg(n) AS positions
        FROM done GROUP BY 1, 2, 3
    LOOP
        PERFORM @count(c.queue, c.name, 'running', -c.n), @count(c.queue, c.name, 'completed', c.n),
            @tally_runs(c.queue, c.name, c.bucket, c.n, c.took);
        _done := _done || c.positions;
    END LOOP;
    RETURN _done;
END $$;

-- Applies one `_outcome` if its token is current. Returns the Verdict, which for a resend is 'ok' again.
CREATE FUNCTION @settle_one(_outcome jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _id text := _outcome->>'id';
    _token text := _outcome->>'token';
    _kind text := _outcome->>'kind';
    t @tasks := @lock_task(_id);
    _verdict text := @token_verdict(t, _token);
BEGIN
    IF _verdict = 'ok' THEN
        PERFORM @end_attempt(t, _kind, _outcome->>'status', @bytes(_outcome->>'data'), _outcome);
    ELSIF _verdict = 'cancelled' THEN
        PERFORM @end_cancelled_lease(_id);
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

-- Ends the attempt of the running task `t`, and frees its slots. `_kind`, `_status` and `_data` are fields of
-- `_outcome`, which is null if the lease has expired.
CREATE FUNCTION @end_attempt(t @tasks, _kind text, _status text, _data bytea, _outcome jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _held jsonb := t.limits;
    _took bigint := greatest(0, @now() - t.started_at);
BEGIN
    IF _kind IN ('completed', 'failed', 'suspended', 'crashed') THEN
        t.suspect := _kind = 'crashed';
    END IF;
    IF _kind = 'completed' THEN
        t.result := _data;
        t.error := NULL;
        PERFORM @tally_runs(t.queue, t.name, @run_bucket(_took), 1, _took), @finish(t, 'completed');
    ELSE
        PERFORM @add_entry(t, _kind, _data), @end_unfinished(t, _kind, _status, _data, _outcome);
    END IF;
    PERFORM @free_slots(_held);
END $$;

-- The part of `end_attempt` for any `_kind` but a completion, with its `t`, `_status`, `_data` and
-- `_outcome`.
CREATE FUNCTION @end_unfinished(t @tasks, _kind text, _status text, _data bytea, _outcome jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _later bigint := @now() + (_outcome->>'delay')::bigint;
    _limits jsonb := nullif(_outcome->'limits', 'null');
BEGIN
    t.token := NULL;
    t.awaits := _outcome->>'awaits';
    IF _kind IN ('released', 'suspended', 'unstarted') THEN
        t.attempts := t.attempts - 1;
    ELSE
        t.error := _data;
    END IF;
    IF _kind = 'unstarted' THEN
        t.claims := t.claims - 1;
        IF t.claims = 0 THEN
            t.started_at := NULL;
            t.worker := NULL;
        END IF;
    END IF;
    IF t.limits IS NULL THEN
        t.limits := _limits;
        PERFORM @add_users(_limits, true);
    END IF;
    PERFORM @hold(_outcome->>'hold', coalesce(_later, @now()));
    IF _outcome->'forget' <> '[]' THEN
        DELETE FROM @steps WHERE task = t.id AND _outcome->'forget' ? name;
    END IF;

    IF _status = 'dead_letter' THEN
        t.stopped_by := _outcome->>'stopped_by';
        PERFORM @finish(t, 'dead_letter');
        -- The task whose failure ended this one may have been replayed while this outcome was on its way.
        IF @parent_state(t.stopped_by) IN ('open', 'ok') THEN
            PERFORM @revive(@lock_task(t.id));
        END IF;
    ELSIF _status <> 'waiting' THEN
        t.status := _status;
        t.run_at := coalesce(_later, least(t.run_at, @now()));
        IF _status = 'retry_scheduled' THEN
            PERFORM @tally(t, 'retried');
        END IF;
        PERFORM @schedule(t);
    ELSIF NOT @awaits_signal(t) THEN
        PERFORM @follow_edges(t);
    ELSIF EXISTS (SELECT FROM @steps WHERE task = t.id AND name = t.awaits) THEN
        PERFORM @unblock(t);
    ELSE
        PERFORM @block(t, _later);
    END IF;
END $$;

-- Under `_token`, renews the lease of the task `_id` for `_lease`, or for its own length. With `_linger` it
-- renews a cancelled lease too. Returns [Verdict, the new expiry or 0].
CREATE FUNCTION @renew(_id text, _token text, _lease bigint, _linger bool) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _verdict text;
    _expiry bigint := 0;
BEGIN
    SELECT * INTO t FROM @tasks WHERE id = _id FOR NO KEY UPDATE SKIP LOCKED;
    IF @token_verdict(t, _token) <> 'ok' THEN
        PERFORM @lock_namespace();
        t := @lock_task(_id);
    END IF;
    _verdict := @check_token(t, _token);
    IF _verdict = 'ok' THEN
        UPDATE @tasks SET wake_at = @now() + coalesce(_lease, lease) WHERE id = _id
        RETURNING wake_at INTO _expiry;
    ELSIF _verdict = 'cancelled' AND _linger THEN
        UPDATE @cancelled_leases SET wake_at = @now() + coalesce(_lease, lease) WHERE task = _id
        RETURNING wake_at INTO _expiry;
    END IF;
    RETURN json_build_array(_verdict, _expiry);
END $$;
