-- The work that time brings: expired leases, timers, expiry and retention. Each call does one batch of it,
-- and passes over the tasks that other calls hold.

-- Returns the earliest wake time in each place.
CREATE FUNCTION @next_wakes() RETURNS TABLE (place text, at bigint) LANGUAGE sql STABLE AS $$
    SELECT p, w.wake_at
    FROM unnest('{leased,timer,blocked,ready,backlog,behind,parked,final}'::text[]) p, LATERAL (
        SELECT wake_at FROM @tasks x WHERE x.place = p AND wake_at IS NOT NULL ORDER BY wake_at LIMIT 1
    ) w
$$;

-- Locks one batch of the tasks in `_place` whose wake time has come. Returns their ids.
CREATE FUNCTION @due(_place text) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM @tasks WHERE place = _place AND wake_at <= @now()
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

-- Does one batch of each kind of work that is due, apart from recovering leases.
CREATE FUNCTION @maintenance() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    due record;
BEGIN
    -- Most exchanges have no maintenance to do, and find that out in this one statement.
    SELECT ARRAY(SELECT place FROM @next_wakes() WHERE place <> 'leased' AND at <= _now) AS places,
        (SELECT min(wake_at) FROM @limits) <= _now AS limits,
        (SELECT min(wake_at) FROM @logs) <= _now AS logs,
        least(
            (SELECT min(wake_at) FROM @receipts), (SELECT min(wake_at) FROM @key_values),
            (SELECT min(asked_at) FROM @subscriptions) + {DAY}
        ) <= _now AS records,
        EXISTS (SELECT FROM @lane_counts WHERE unmerged) AS counts,
        (SELECT true FROM @unmerged_blocks(1)) AS blocks
    INTO due;
    IF due.places <> '{}' THEN
        PERFORM @promote_timers() WHERE 'timer' = ANY (due.places);
        PERFORM @schedule(@due('blocked')) WHERE 'blocked' = ANY (due.places);
        -- A timer that has only just become due may have expired too.
        PERFORM @cancel_all(
            @due('backlog') || @due('ready') || @due('behind') || @due('parked'), 'expired', {EXPIRED}
        );
        PERFORM @delete_old(@within_change(@due('final'), _related => true));
    END IF;
    IF due.logs THEN
        PERFORM @maintain_logs();
    END IF;
    IF due.limits THEN
        PERFORM @delete_idle_limits();
    END IF;
    IF due.records THEN
        DELETE FROM @receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @receipts WHERE wake_at <= _now LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
        DELETE FROM @key_values WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @key_values WHERE wake_at <= _now LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
        PERFORM @prune_subscriptions();
    END IF;
    IF due.counts THEN
        PERFORM @merge_counts();
    END IF;
    IF due.blocks THEN
        PERFORM @merge_blocks();
    END IF;
END $$;
