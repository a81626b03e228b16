-- Claiming: look at the best ready tasks, lock those that nobody else is taking, and take them.

-- Returns a row for each pause that covers the lane of `_queue` and `_name`.
CREATE FUNCTION @paused(_queue text, _name text) RETURNS TABLE (paused bool) LANGUAGE sql STABLE AS $$
    SELECT true FROM @pauses p WHERE p.queue IN ('', _queue) AND p.name IN ('', _name)
$$;

-- Claims for `_claim_request` the tasks at `_rows`, in order, until it has `_room` of them or their payloads
-- reach `_bytes_left`. They get the tokens that follow the first `_used`. Without `_checked`, which says that
-- the caller holds the namespace's lock and has looked at their options, it takes only plain tasks.
-- Returns their ids, their Jobs and the bytes that are left.
CREATE FUNCTION @take(
    _claim_request jsonb, _rows tid[], _room int, _used int, _checked bool, INOUT _bytes_left bigint,
    OUT _ids text[], OUT _jobs json[]
) LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _worker text := _claim_request->>'worker';
    _lease bigint := _claim_request->'lease';
    _tokens jsonb := _claim_request->'tokens';
    _max_attempts jsonb := _claim_request->'names';
    _locked tid[];
    _statuses text[];
    _sizes int[];
    _size bigint;
BEGIN
    SELECT array_agg(ctid), array_agg(status), array_agg(size), sum(size)
    INTO _locked, _statuses, _sizes, _size FROM (
        SELECT x.* FROM unnest(_rows) r, LATERAL (
            SELECT ctid, status, octet_length(payload) AS size FROM @tasks
            WHERE ctid = r AND place || '' = 'ready' AND (plain OR _checked)
            FOR NO KEY UPDATE SKIP LOCKED
        ) x LIMIT _room
    ) chosen;
    IF _locked IS NULL THEN
        RETURN;
    END IF;
    IF _size >= _bytes_left THEN
        SELECT _locked[:n], _statuses[:n] INTO _locked, _statuses
        FROM (SELECT n, sum(size) OVER (ORDER BY n) FROM unnest(_sizes) WITH ORDINALITY u(size, n)) sums
        WHERE sum >= _bytes_left ORDER BY n LIMIT 1;
    END IF;
    _bytes_left := _bytes_left - _size;
    WITH chosen AS MATERIALIZED (
        SELECT u.address, u.status, u.n::int, nextval('@fence') AS fence
        FROM unnest(_locked, _statuses) WITH ORDINALITY u(address, status, n)
    ), taken AS (
        UPDATE @tasks x SET
            status = 'running', place = 'leased', token = _tokens->>(_used + c.n - 1), fence = c.fence,
            worker = _worker, lease = _lease, started_at = _now, wake_at = _now + _lease,
            attempts = x.attempts + 1, claims = x.claims + 1, gate = NULL, awaits = NULL,
            max_attempts = coalesce(x.max_attempts, nullif((_max_attempts->>x.name)::bigint, 0))
        FROM chosen c
        WHERE x.ctid = c.address AND x.place || '' = 'ready' AND x.status IN ('queued', 'retry_scheduled')
            AND coalesce(x.wake_at > _now, true)
        RETURNING c.n, c.status, x.id, x.queue, x.name, greatest(0, _now - x.run_at) AS waited, @job(x) AS job
    ), counted AS MATERIALIZED (
        SELECT @count(queue, name, status, -count(*)), @count(queue, name, 'running', count(*)),
            @count(queue, name, '+started', count(*)), @count(queue, name, '+wait_time', sum(waited)::bigint)
        FROM taken GROUP BY queue, name, status
    )
    SELECT array_agg(id), array_agg(job) INTO _ids, _jobs FROM (SELECT id, job FROM taken ORDER BY n) ordered
    WHERE (SELECT count(*) FROM counted) > 0;
    IF cardinality(_ids) IS DISTINCT FROM cardinality(_locked) THEN
        RAISE serialization_failure USING MESSAGE = 'a claim changed other tasks than it chose';
    END IF;
END $$;

-- Answers `_claim_request`: by `search`, which is given `_may_wait`, or if it is a resend, from its receipt.
-- The receipt holds the turn, a space and the ids. Returns the same as `search`.
CREATE FUNCTION @claim(
    _claim_request jsonb, _may_wait bool, OUT _ids text[], OUT _jobs json[], OUT _stopped bool
) LANGUAGE plpgsql AS $$
DECLARE
    _key text := 'claim:' || (_claim_request->>'requester');
    _turn bigint := _claim_request->'turn';
    _receipt text := @receipt(_key);
    _last_turn bigint := split_part(_receipt, ' ', 1);
    _done text;
    got record;
BEGIN
    IF _last_turn IS NULL OR _last_turn < _turn THEN
        got := @search(_claim_request, _may_wait);
        _ids := got._ids;
        _jobs := got._jobs;
        _stopped := got._stopped;
        IF _ids <> '{}' OR (_claim_request->'repeat')::bool THEN
            _done := @put_receipt(_key, _turn || ' ' || _ids::text);
        END IF;
        RETURN;
    END IF;
    _ids := @renew_claimed(_claim_request);
    _jobs := ARRAY(SELECT (SELECT @job(x) FROM @tasks x WHERE id = i) FROM unnest(_ids) i);
    _stopped := false;
END $$;

-- Renews the tasks that an earlier try of `_claim_request` took and still holds. Returns their ids.
CREATE FUNCTION @renew_claimed(_claim_request jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _receipt text := @receipt('claim:' || (_claim_request->>'requester'));
    _held text[] := '{}';
    _id text;
    _token text;
BEGIN
    IF split_part(_receipt, ' ', 1) = _claim_request->>'turn' THEN
        PERFORM @lock_namespace();
        FOR _id, _token IN
            SELECT id, token FROM unnest(
                substr(_receipt, strpos(_receipt, ' ') + 1)::text[], @texts(_claim_request->'tokens')
            ) u(id, token)
        LOOP
            UPDATE @tasks SET wake_at = @now() + lease
            WHERE id = _id AND token = _token AND place || '' = 'leased';
            IF FOUND THEN
                _held := _held || _id;
            END IF;
        END LOOP;
    END IF;
    RETURN _held;
END $$;

-- Claims the best ready tasks for `_claim_request`. With `_may_wait` it waits for a locked task rather than
-- claim none. Returns their ids, their Jobs, and whether it stopped after passing over a whole batch.
CREATE FUNCTION @search(
    _claim_request jsonb, _may_wait bool, OUT _ids text[], OUT _jobs json[], OUT _stopped bool
) LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _wanted int := jsonb_array_length(_claim_request->'tokens');
    _only_names jsonb := nullif(_claim_request->'names', 'null');
    _only_queues jsonb := nullif(_claim_request->'queues', 'null');
    _queues text[];
    _names text[];
    _reach int := _wanted; -- how many of the best tasks to look at
    _passed int := 0; -- tasks found expired, or stopped by a limit
    _rows tid[];
    _guarded text[]; -- for each, its id if a limit or an expiry has to be looked at
    _first text;
    _unguarded int;
    _all_plain bool;
    _bytes_left bigint := _claim_request->'max_bytes';
    _full_limit text;
    got record;
    t @tasks;
BEGIN
    _ids := '{}';
    _jobs := '{}';
    SELECT array_agg(queue), array_agg(name) INTO _queues, _names
    FROM (SELECT DISTINCT queue, name FROM @lanes) l
    WHERE coalesce(_only_names ? name, true) AND coalesce(_only_queues ? queue, true)
        AND NOT EXISTS (SELECT FROM @paused(queue, name));
    WHILE cardinality(_ids) < _wanted AND _bytes_left > 0 AND _passed < {BATCH_SIZE} LOOP
        SELECT array_agg(ctid), array_agg(guarded), bool_and(plain) INTO _rows, _guarded, _all_plain FROM (
            SELECT x.ctid, x.guarded, x.plain FROM unnest(_queues, _names) l(queue, name), LATERAL (
                SELECT ctid, priority, run_at, seq, plain,
                    CASE WHEN gate IS NOT NULL OR wake_at <= _now THEN id END AS guarded
                FROM @tasks WHERE queue = l.queue AND name = l.name AND place = 'ready'
                ORDER BY -priority, run_at, seq LIMIT _reach
            ) x ORDER BY -x.priority, x.run_at, x.seq LIMIT _reach
        ) best;
        EXIT WHEN _rows IS NULL;
        -- The tasks before the first guarded one are taken together, and that one by itself.
        _first := (array_remove(_guarded, NULL))[1];
        _unguarded := CASE
            WHEN _first IS NULL THEN cardinality(_rows) ELSE array_position(_guarded, _first) - 1
        END;
        IF NOT _all_plain THEN
            PERFORM @lock_namespace();
        END IF;
        IF _unguarded > 0 THEN
            got := @take(
                _claim_request, _rows[:_unguarded], _room => _wanted - cardinality(_ids),
                _used => cardinality(_ids), _checked => NOT _all_plain, _bytes_left => _bytes_left
            );
            _bytes_left := got._bytes_left;
            _ids := _ids || got._ids;
            _jobs := _jobs || got._jobs;
        END IF;
        EXIT WHEN cardinality(_ids) = _wanted OR _bytes_left <= 0;
        IF _first IS NULL AND _unguarded < _reach THEN
            EXIT WHEN _ids <> '{}' OR NOT _may_wait;
            -- Every task is locked, but perhaps not by a claim. Wait and see, before replying with none.
            PERFORM @lock_namespace(), @lock_task((SELECT id FROM @tasks WHERE ctid = _rows[1]));
            CONTINUE;
        END IF;
        -- Look further if others are taking these tasks. Look less far at a task behind a limit, because
        -- taking it can let a better task into the lane.
        _reach := CASE WHEN _first IS NULL THEN 2 * _reach ELSE _unguarded + 1 END;
        CONTINUE WHEN _first IS NULL;

        PERFORM @lock_namespace();
        t := @lock_task(_first);
        CONTINUE WHEN t.place IS DISTINCT FROM 'ready';
        IF t.wake_at <= _now THEN
            _passed := _passed + 1;
            PERFORM @cancel(t, 'expired', {EXPIRED});
            CONTINUE;
        END IF;
        _full_limit := @spend(t.limits, t.cost);
        IF _full_limit IS NULL THEN
            got := @take(
                _claim_request, ARRAY(SELECT ctid FROM @tasks WHERE id = t.id), _room => 1,
                _used => cardinality(_ids), _checked => true, _bytes_left => _bytes_left
            );
            _bytes_left := got._bytes_left;
            _ids := _ids || got._ids;
            _jobs := _jobs || got._jobs;
        ELSE
            _passed := _passed + 1;
            UPDATE @tasks SET place = 'backlog', gate = _full_limit WHERE id = t.id;
            PERFORM @refresh_head(_full_limit, t.queue, t.name);
        END IF;
        PERFORM @refresh_head(nullif(t.gate, _full_limit), t.queue, t.name);
    END LOOP;
    _stopped := _passed >= {BATCH_SIZE};
END $$;
