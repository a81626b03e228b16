-- Claiming: choose the best ready tasks, lock those that nobody else is taking, and take them. A claim passes
-- over whatever another call has locked. choose.sql makes the choice, or claim_plain.sql where that is easy.
--
-- A claim is exclusive because it locks each task's row, with SKIP LOCKED, and checks that the task is still
-- ready. It holds those locks until it commits. As a second guard, `take` changes only tasks that are ready,
-- and fails the whole call unless that is all of them.

-- Answers `_claim_request`, from its receipt if it is a resend. The receipt holds the turn, a space and the
-- ids. Returns the ids of the tasks, their Jobs, and whether to ask again at once. If all that it could take
-- is locked, it has the call wait and start again, unless the call `_has_outcomes` that this would hold up.
-- An `_urgent` call has renewals that have waited long enough, so it takes nothing new.
CREATE FUNCTION @claim(_claim_request jsonb, _urgent bool, _has_outcomes bool) RETURNS @claimed
LANGUAGE plpgsql AS $$
DECLARE
    _key text := 'claim:' || (_claim_request->>'requester');
    _turn bigint := _claim_request->'turn';
    _receipt text := @latest_receipt(_key);
    _done text;
    sub @subscription;
    c @claimed := (
        '{}', '{}', NULL, jsonb_array_length(_claim_request->'tokens'), _claim_request->'max_bytes', false,
        NULL, NULL
    );
BEGIN
    IF split_part(_receipt, ' ', 1)::bigint >= _turn THEN
        c.ids := @renew_claimed(_claim_request);
        c.jobs := ARRAY(SELECT (SELECT @job(x) FROM @tasks x WHERE id = i) FROM unnest(c.ids) i);
        RETURN c;
    END IF;
    sub := @subscribe(_claim_request);
    c := CASE WHEN _urgent THEN c ELSE coalesce(
        CASE WHEN NOT sub.reviews_due THEN @claim_plain(_claim_request, sub, c) END,
        @claim_in_turn(_claim_request, sub, c)
    ) END;
    IF c.room > 0 AND c.bytes_left > 0 AND coalesce(c.busy_task, c.busy_limit) IS NOT NULL THEN
        IF c.ids = '{}' AND NOT _has_outcomes AND NOT c.more THEN
            PERFORM @retry(
                CASE WHEN c.busy_limit IS NOT NULL THEN ARRAY['limit ' || c.busy_limit] END,
                CASE WHEN c.busy_task IS NOT NULL THEN ARRAY[c.busy_task] END
            );
        END IF;
        c.more := true;
    END IF;
    IF c.ids <> '{}' OR (_claim_request->'repeat')::bool THEN
        _done := @put_receipt(@receipt_in(_key, _turn), _turn || ' ' || c.ids::text);
    END IF;
    RETURN c;
END $$;

-- The general claim: reviews the limits that are due, has `choose_tasks` decide, and writes its decisions.
-- Returns `c` with the tasks that it took for `_claim_request` and its subscription `sub`.
CREATE FUNCTION @claim_in_turn(_claim_request jsonb, sub @subscription, c @claimed) RETURNS @claimed
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _turns record := @lock_cursors(sub);
    _cursors bigint[] := _turns.cursors;
    _due @limits[];
    _limits @limits[];
    _done text;
    chosen record;
    review record;
    lim @limits;
BEGIN
    -- Writing the decisions can make other tasks ready, so there may be a few more passes.
    FOR _pass IN 1 .. 4 LOOP
        _due := ARRAY(
            SELECT due FROM @limits due WHERE review_at BETWEEN @lower_bound('wake') AND _now
            ORDER BY review_at LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        );
        chosen := @choose_tasks(sub, c.room, c.bytes_left, _cursors, _due);
        _cursors := chosen._cursors;
        _limits := chosen._limits;
        c.bytes_left := chosen._bytes_left;
        c.busy_limit := chosen.busy_limit;
        c := @take(_claim_request, sub, chosen.starts, c);
        IF chosen.backlog IS NOT NULL THEN
            UPDATE @tasks SET place = 'backlog', gate = b.gate
            FROM unnest(chosen.backlog, chosen.gates) b(address, gate) WHERE ctid = b.address;
        END IF;
        _done := @write_heads(ARRAY(
            SELECT (
                queue, name, group_id, waits_at, CASE WHEN limit_keys IS NOT NULL THEN closed END
            )::@head_change FROM unnest(chosen.visited)
        ), _may_have_grown => false);

        c.more := chosen.expired IS NOT NULL;
        FOR i IN 1 .. cardinality(_limits) LOOP
            lim := _limits[i];
            IF NOT (lim.has_waiters OR lim.has_backlog) OR NOT @has_slots(lim, 1) THEN
                lim.review_at := NULL;
            ELSIF chosen.gave_up OR chosen.busy_limit IS NOT NULL THEN
                lim.review_at := @review_now(lim, _now); -- Its review may have been cut short.
            ELSE
                review := @end_review(lim, chosen.first_waiters[i]);
                lim := review.lim;
                c.more := c.more OR review.opened;
            END IF;
            _limits[i] := lim;
        END LOOP;
        _done := @save_limits(_limits);
        IF chosen.expired IS NOT NULL THEN
            PERFORM @cancel_all(array_agg(id), 'expired', {EXPIRED})
            FROM @tasks WHERE ctid = ANY (chosen.expired);
        END IF;
        c.more := c.more AND c.room > 0 AND c.bytes_left > 0;
        EXIT WHEN NOT c.more OR chosen.gave_up OR cardinality(chosen.expired) > {BATCH_SIZE} / 4;
    END LOOP;
    _done := @save_cursors(sub, _cursors, _turns.address);
    c.more := c.more OR chosen.gave_up AND chosen.busy_limit IS NULL
        OR c.room > 0 AND cardinality(_due) = {BATCH_SIZE};

    IF c.room > 0 AND NOT c.more THEN
        -- A group that seemed empty may have locked tasks, and a limit that is still due was locked too.
        c.busy_task := (
            SELECT t.id FROM unnest(chosen.visited) g, @first_ready(g.queue, g.name, g.group_id) t
            WHERE g.wanted AND (g.entry).seq IS NULL LIMIT 1
        );
        IF c.busy_limit IS NULL THEN
            c.busy_limit := (
                SELECT key FROM @limits WHERE review_at BETWEEN @lower_bound('wake') AND _now
                ORDER BY review_at LIMIT 1
            );
        END IF;
    END IF;
    RETURN c;
END $$;

-- Starts the locked, ready tasks at `_addresses` for `_claim_request` and its subscription `sub`. They get
-- the next tokens, in order. Returns `c` with them added.
CREATE FUNCTION @take(_claim_request jsonb, sub @subscription, _addresses tid[], c @claimed) RETURNS @claimed
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _worker text := _claim_request->>'worker';
    _lease bigint := _claim_request->'lease';
    _tokens jsonb := _claim_request->'tokens';
    _last_token int := cardinality(c.ids) - 1; -- the position of the last that has been used
    _ids text[];
    _jobs text[];
    _debounced text[];
    _counts json;
    _done text;
BEGIN
    IF _addresses = '{}' THEN
        RETURN c;
    END IF;
    -- The join can only be a nested loop, so the tasks stay in order.
    WITH taken AS (
        UPDATE @tasks x SET
            status = 'running', place = 'leased', token = _tokens->>(u.n::int + _last_token),
            fence = nextval('@fence'),
            worker = _worker, lease = _lease, started_at = _now, wake_at = _now + _lease,
            attempts = x.attempts + 1, claims = x.claims + 1, awaits = NULL,
            may_have_steps = CASE WHEN x.fence > 0 THEN @has_steps(x.id) ELSE x.may_have_steps END,
            -- The permit that it wanted becomes the one that it holds.
            wanted = NULL, permits = CASE WHEN x.wanted IS NOT NULL THEN jsonb_build_array(x.wanted) END,
            group_id = CASE WHEN x.wanted IS NULL THEN x.group_id ELSE @group_id(x.fair, x.limits) END,
            max_attempts = coalesce(x.max_attempts, nullif((sub.names->>x.name)::bigint, 0))
        FROM unnest(_addresses) WITH ORDINALITY u(address, n)
        WHERE x.ctid = u.address AND x.place || '' = 'ready' AND x.status IN ('queued', 'retry_scheduled')
            AND coalesce(x.wake_at > _now, true)
        RETURNING x.id, x.queue, x.name, x.debounce, greatest(0, _now - x.run_at) AS waited, @job(x) AS job,
            -- A subquery sees the rows as they were before the statement.
            u.address NOT IN (SELECT ctid FROM @tasks WHERE ctid = ANY (_addresses) AND status <> 'queued')
                AS was_queued
    )
    SELECT array_agg(id), array_agg(job), array_agg(id) FILTER (WHERE debounce IS NOT NULL), (
        SELECT json_agg(by_lane) FROM (
            SELECT queue, name, -count(*) FILTER (WHERE was_queued) AS queued,
                -count(*) FILTER (WHERE NOT was_queued) AS retry_scheduled, count(*) AS running,
                count(*) AS total_started, sum(waited) AS total_wait_time
            FROM taken GROUP BY queue, name
        ) by_lane
    ) INTO _ids, _jobs, _debounced, _counts FROM taken;
    IF cardinality(_ids) IS DISTINCT FROM cardinality(_addresses) THEN
        RAISE serialization_failure USING MESSAGE = 'a claim changed other tasks than it chose';
    END IF;
    _done := @add_counts(_counts);
    RETURN (
        c.ids || _ids, c.jobs || _jobs, c.debounced || _debounced, c.room - cardinality(_ids), c.bytes_left,
        c.more, c.busy_task, c.busy_limit
    )::@claimed;
END $$;

-- Renews the tasks that an earlier try of `_claim_request` took and still holds. Returns their ids.
CREATE FUNCTION @renew_claimed(_claim_request jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _receipt text := @latest_receipt('claim:' || (_claim_request->>'requester'));
    _ids text[] := substr(_receipt, strpos(_receipt, ' ') + 1);
    _held text[] := '{}';
    _id text;
    _token text;
BEGIN
    IF split_part(_receipt, ' ', 1) = _claim_request->>'turn' THEN
        PERFORM @lock_tasks(_ids);
        FOR _id, _token IN SELECT * FROM unnest(_ids, @texts(_claim_request->'tokens')) LOOP
            UPDATE @tasks SET wake_at = @now() + lease
            WHERE id = _id AND token = _token AND place || '' = 'leased';
            IF FOUND THEN
                _held := _held || _id;
            END IF;
        END LOOP;
    END IF;
    RETURN _held;
END $$;
