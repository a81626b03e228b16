-- The work that time brings: expired leases, timers, expiry and retention. Each call does one batch of it,
-- and passes over the tasks that other calls hold.

-- Returns the places, apart from 'leased', whose tasks maintenance acts on when their wake times come.
CREATE FUNCTION @waking_places() RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT '{timer,blocked,ready,backlog,behind,parked,final}'::text[]
$$;

-- Returns the earliest wake time from `_from` until `_until` in each of the `_places` that has one.
CREATE FUNCTION @next_wakes(_places text[], _from bigint, _until bigint) RETURNS TABLE (place text, at bigint)
LANGUAGE sql STABLE AS $$
    SELECT p, w.wake_at FROM unnest(_places) p, LATERAL (
        SELECT wake_at FROM @tasks x WHERE x.place = p AND wake_at BETWEEN _from AND _until
        ORDER BY wake_at LIMIT 1
    ) w
$$;

-- Returns `Reply.next_at`. Reviews count only `_with_reviews`, and deletions `_slack` late. A busy namespace
-- looks only a little way ahead, since each task that has just ended has left a dead lease out there.
CREATE FUNCTION @next_at(_with_reviews bool, _slack bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _from bigint := @lower_bound('wake');
    _latest bigint := CASE WHEN current_setting('dibs.activity') <> 'quiet' THEN @now() + {SECOND} / 4 END;
    _until bigint := coalesce(_latest, 9223372036854775807);
BEGIN
    RETURN (
        SELECT least(
            _latest, min(at + _slack * (place = 'final')::int), (SELECT min(wake_at) FROM @cancelled_leases),
            (SELECT min(wake_at) FROM @limits WHERE wake_at BETWEEN _from AND _until) + _slack,
            (SELECT min(review_at) FROM @limits WHERE _with_reviews AND review_at BETWEEN _from AND _until),
            (SELECT min(wake_at) FROM @logs)
        ) FROM @next_wakes(@waking_places() || '{leased}', _from, _until)
    );
END $$;

-- Locks one batch of the tasks in `_place` whose wake time has come. Returns their ids.
CREATE FUNCTION @due(_place text) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM @tasks WHERE place = _place AND wake_at BETWEEN @lower_bound('wake') AND @now()
        ORDER BY wake_at LIMIT {BATCH_SIZE} FOR NO KEY UPDATE SKIP LOCKED
    );
END $$;

-- Ends one batch of expired leases and one of cancelled leases. Returns the ids of the former's tasks.
CREATE FUNCTION @recover() RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _recovered text[] := @due('leased');
    _ids text[];
BEGIN
    PERFORM @end_attempts(jsonb_agg(jsonb_build_object(
        'id', id, 'kind', 'lost', 'data', @base64({LOST}), 'status', CASE
            WHEN attempts >= coalesce(max_attempts, {DEFAULT_MAX_ATTEMPTS}) THEN 'dead_letter'
            ELSE 'retry_scheduled'
        END
    ))) FROM @tasks WHERE id = ANY (_recovered);
    _ids := ARRAY(
        SELECT task FROM @cancelled_leases WHERE wake_at <= @now()
        ORDER BY wake_at LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
    );
    IF _ids <> '{}' THEN
        PERFORM @end_cancelled_runs(@try_lock_tasks(_ids));
    END IF;
    RETURN coalesce(_recovered, '{}');
END $$;

-- Does one batch of each kind of work that is due, apart from recovering leases. A deletion may wait for
-- `_slack`, so that others can go with it.
CREATE FUNCTION @maintenance(_slack bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _activity text := current_setting('dibs.activity');
    _now bigint := @now();
    _from bigint := @lower_bound('wake');
    _deleted_until bigint := _now - _slack;
    _done text;
    due record;
BEGIN
    _done := CASE WHEN _activity = 'due' THEN @begin_generation() END;
    -- Most exchanges have no maintenance to do, and find that out in this one statement.
    SELECT ARRAY(
        SELECT place FROM @next_wakes(@waking_places(), _from, _now)
        WHERE place <> 'final' OR at <= _deleted_until
    ) AS places, EXISTS (SELECT FROM @logs WHERE wake_at <= _now) AS logs,
        EXISTS (SELECT FROM @limits WHERE wake_at BETWEEN _from AND _deleted_until) AS limits,
        EXISTS (SELECT FROM @receipts WHERE wake_at BETWEEN _from AND _deleted_until) AS receipts
    INTO due;
    IF due.places <> '{}' THEN
        _done := @wake_tasks(due.places);
    END IF;
    IF due.logs THEN
        _done := @maintain_logs();
    END IF;
    IF due.limits THEN
        _done := @delete_idle_limits();
    END IF;
    IF due.receipts THEN
        DELETE FROM @receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @receipts WHERE wake_at BETWEEN _from AND _now
            LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
    END IF;
    IF _activity <> 'busy' THEN
        _done := @tidy();
    END IF;
END $$;

-- Acts on one batch of the tasks in each of the `_places` whose wake time has come.
CREATE FUNCTION @wake_tasks(_places text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _done text;
BEGIN
    _done := CASE WHEN 'timer' = ANY (_places) THEN @promote_timers() END;
    _done := CASE WHEN 'blocked' = ANY (_places) THEN @schedule(@due('blocked')) END;
    -- A timer that has only just become due may have expired too.
    IF _places <> '{final}' THEN
        _places := _places || ARRAY(
            SELECT place FROM @next_wakes('{backlog,ready,behind,parked}', @lower_bound('wake'), @now())
        );
    END IF;
    IF _places && '{backlog,ready,behind,parked}' THEN
        _done := @cancel_all(
            @due('backlog') || @due('ready') || @due('behind') || @due('parked'), 'expired', {EXPIRED}
        );
    END IF;
    IF _places && '{final,backlog,ready,behind,parked}' THEN
        _done := @delete_old(@within_change(@due('final'), _related => true));
    END IF;
END $$;

-- Does one batch of the work that nothing waits for. A busy namespace does so once in a generation.
CREATE FUNCTION @tidy() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    due record;
BEGIN
    SELECT EXISTS (SELECT FROM @key_values WHERE wake_at <= _now) AS key_values,
        EXISTS (SELECT FROM @subscriptions WHERE asked_at <= _now - {DAY}) AS subscriptions,
        EXISTS (SELECT FROM @lane_counts WHERE unmerged) AS counts,
        (SELECT true FROM @unmerged_blocks(1)) AS blocks
    INTO due;
    IF due.key_values THEN
        DELETE FROM @key_values WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @key_values WHERE wake_at <= _now LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
    END IF;
    IF due.subscriptions THEN
        PERFORM @prune_subscriptions();
    END IF;
    IF due.counts THEN
        PERFORM @merge_counts();
    END IF;
    IF due.blocks THEN
        PERFORM @merge_blocks();
    END IF;
END $$;
