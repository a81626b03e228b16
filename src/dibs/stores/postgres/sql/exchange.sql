-- The exchange, and the bounded upkeep that rides on it.

CREATE FUNCTION @exchange(a jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _claim_request jsonb := nullif(a->2, 'null');
    _maintenance bool := a->3;
    _unheard bool := false;
    _settled text[] := '{}';
    _renewed json[] := '{}';
    _ids text[] := '{}';
    _jobs json[] := '{}';
    _more bool;
    _next_at bigint;
    _cancels bigint;
    _done text;
    got record;
BEGIN
    IF _claim_request IS NOT NULL THEN
        -- A resend may overtake the first try, and must not claim beside it.
        _done := pg_advisory_xact_lock(@lock_key('requester ' || (_claim_request->>'requester')));
        _done := pg_advisory_xact_lock_shared(@lock_key('fence'));
    END IF;
    IF _maintenance THEN
        _unheard := @arm();
    END IF;
    _more := @admit_arrivals();
    IF a->0 <> 'null' THEN
        _settled := @settle(a->0);
    END IF;
    IF a->1 <> '[]' THEN
        _renewed := ARRAY(
            SELECT @renew(r->>0, r->>1, (r->>2)::bigint, (a->5)::bool) FROM jsonb_array_elements(a->1) r
        );
    END IF;
    IF (a->4)::bool THEN
        PERFORM @recover();
    END IF;
    IF _maintenance THEN
        _done := @maintenance();
    END IF;
    _more := @settle_edges({BATCH_SIZE} + cardinality(_settled)) OR _more;
    IF _claim_request IS NOT NULL THEN
        got := @claim(_claim_request, _settled = '{}');
        _ids := got._ids;
        _jobs := got._jobs;
        _more := _more OR got._stopped;
    END IF;
    IF current_setting('dibs.limit_states') <> '' THEN
        PERFORM @flush_limit_states();
    END IF;
    IF _maintenance THEN
        SELECT least(
            min(w.at), (SELECT min(wake_at) FROM @cancelled_leases), (SELECT min(wake_at) FROM @limits),
            CASE WHEN _unheard THEN @now() + 5000 END
        ) INTO _next_at FROM @next_wakes() w;
    END IF;
    SELECT cancels, _more OR EXISTS (SELECT FROM @marked WHERE n > 0) INTO _cancels, _more FROM @meta;
    RETURN json_build_object(
        'now', @now(), 'settled', _settled, 'renewed', _renewed, 'jobs', _jobs,
        'records', CASE WHEN (_claim_request->'full')::bool THEN @records(_ids, false) ELSE '[]' END,
        'next_at', _next_at, 'more', _more, 'cancels', _cancels
    );
END $$;

CREATE FUNCTION @next_wakes() RETURNS TABLE (place text, at bigint) LANGUAGE sql STABLE AS $$
    SELECT p, w.wake_at FROM unnest('{leased,timer,blocked,ready,backlog,parked,final}'::text[]) p, LATERAL (
        SELECT wake_at FROM @tasks x WHERE x.place = p AND wake_at IS NOT NULL ORDER BY wake_at LIMIT 1
    ) w
$$;

-- Locks a stride of the tasks whose time in this place has come.
CREATE FUNCTION @due(_place text) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM @tasks WHERE place = _place AND wake_at <= @now()
        ORDER BY wake_at LIMIT {BATCH_SIZE} FOR NO KEY UPDATE SKIP LOCKED
    );
END $$;

CREATE FUNCTION @recover() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _id text;
    t @tasks;
BEGIN
    FOREACH _id IN ARRAY @due('leased') LOOP
        PERFORM @lock();
        t := @task(_id);
        PERFORM @tally(t, 'recovered'), @apply(t, 'lost', CASE
            WHEN t.attempts >= coalesce(t.max_attempts, {DEFAULT_MAX_ATTEMPTS}) THEN 'dead_letter'
            ELSE 'retry_scheduled'
        END, {LOST}, NULL);
    END LOOP;
    IF (SELECT min(wake_at) FROM @cancelled_leases) <= @now() THEN
        PERFORM @lock();
        PERFORM @end_cancelled_lease(g) FROM unnest(ARRAY(
            SELECT task FROM @cancelled_leases WHERE wake_at <= @now() ORDER BY wake_at LIMIT {BATCH_SIZE}
        )) g;
    END IF;
END $$;

CREATE FUNCTION @maintenance() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _id text;
    _tasks bool;
    _notes bool;
    _counts bool;
    g @limits;
BEGIN
    IF current_setting('dibs.limit_states') <> '' THEN
        PERFORM @flush_limit_states();
    END IF;
    -- Most exchanges have nothing to keep up, and find that out in this one statement.
    SELECT EXISTS (SELECT FROM @next_wakes() w WHERE w.place <> 'leased' AND w.at <= _now)
            OR (SELECT min(wake_at) FROM @limits) <= _now,
        least((SELECT min(wake_at) FROM @receipts), (SELECT min(wake_at) FROM @key_values)) <= _now,
        EXISTS (SELECT FROM @counts WHERE loose)
    INTO _tasks, _notes, _counts;
    IF _tasks THEN
        PERFORM @lock(), @promote(@due('timer'));
        PERFORM @unblock(@task(d)) FROM unnest(@due('blocked')) d;
        -- All are found first, since an expiry moves other tasks between a backlog and its lane.
        FOREACH _id IN ARRAY @due('backlog') || @due('ready') || @due('parked') LOOP
            PERFORM @cancel(@task(_id), 'expired', {EXPIRED});
        END LOOP;
        PERFORM @flush_limit_states();
        FOR g IN SELECT * FROM @limits WHERE wake_at <= _now ORDER BY wake_at LIMIT {BATCH_SIZE} LOOP
            g.wake_at := NULL;
            PERFORM @save_limit_state(g), @reopen(g.key), @retire(g.key);
        END LOOP;
        PERFORM @delete_old(@due('final'));
    END IF;
    IF _notes THEN
        DELETE FROM @receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @receipts WHERE wake_at <= _now LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
        DELETE FROM @key_values WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @key_values WHERE wake_at <= _now LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
    END IF;
    IF _counts THEN
        PERFORM @fold_counts();
    END IF;
END $$;

CREATE FUNCTION @promote(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    FOR c IN
        WITH moved AS (
            UPDATE @tasks SET place = 'ready', wake_at = CASE WHEN claims = 0 THEN run_at + expires END
            WHERE id = ANY (_ids) AND limits->0 IS NULL AND uniq IS NULL AND NOT replayed
            RETURNING queue, name
        ) SELECT queue, name, count(*) AS n FROM moved GROUP BY 1, 2
    LOOP
        PERFORM @count(c.queue, c.name, 'timer', -c.n), @notify();
    END LOOP;
    PERFORM @schedule(x) FROM @tasks x WHERE id = ANY (_ids) AND place || '' = 'timer';
END $$;
