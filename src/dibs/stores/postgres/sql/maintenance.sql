-- The work that time brings: expired leases, timers, expiry and retention. Each call does one batch of it.

-- Returns the earliest wake time in each place.
CREATE FUNCTION @next_wakes() RETURNS TABLE (place text, at bigint) LANGUAGE sql STABLE AS $$
    SELECT p, w.wake_at FROM unnest('{leased,timer,blocked,ready,backlog,parked,final}'::text[]) p, LATERAL (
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

-- Ends one batch of expired leases, and one of expired cancelled leases.
CREATE FUNCTION @recover() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _id text;
    t @tasks;
BEGIN
    FOREACH _id IN ARRAY @due('leased') LOOP
        PERFORM @lock_namespace();
        t := @lock_task(_id);
        PERFORM @tally(t, 'recovered'), @end_attempt(t, 'lost', CASE
            WHEN t.attempts >= coalesce(t.max_attempts, {DEFAULT_MAX_ATTEMPTS}) THEN 'dead_letter'
            ELSE 'retry_scheduled'
        END, {LOST}, NULL);
    END LOOP;
    IF (SELECT min(wake_at) FROM @cancelled_leases) <= @now() THEN
        PERFORM @lock_namespace();
        PERFORM @end_cancelled_lease(id) FROM unnest(ARRAY(
            SELECT task FROM @cancelled_leases WHERE wake_at <= @now() ORDER BY wake_at LIMIT {BATCH_SIZE}
        )) id;
    END IF;
END $$;

-- Does one batch of each kind of work that is due, apart from recovering leases.
CREATE FUNCTION @maintenance() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _id text;
    _tasks_due bool;
    _expired bool;
    _unmerged bool;
    lim @limits;
BEGIN
    IF current_setting('dibs.limit_states') <> '' THEN
        PERFORM @flush_limit_states();
    END IF;
    -- Most exchanges have no maintenance to do, and find that out in this one statement.
    SELECT EXISTS (SELECT FROM @next_wakes() w WHERE w.place <> 'leased' AND w.at <= _now)
            OR (SELECT min(wake_at) FROM @limits) <= _now,
        least((SELECT min(wake_at) FROM @receipts), (SELECT min(wake_at) FROM @key_values)) <= _now,
        EXISTS (SELECT FROM @counts WHERE unmerged)
    INTO _tasks_due, _expired, _unmerged;
    IF _tasks_due THEN
        PERFORM @lock_namespace(), @promote(@due('timer'));
        PERFORM @unblock(@lock_task(d)) FROM unnest(@due('blocked')) d;
        -- Find them all first, because expiring one moves other tasks between a backlog and its lane.
        FOREACH _id IN ARRAY @due('backlog') || @due('ready') || @due('parked') LOOP
            PERFORM @cancel(@lock_task(_id), 'expired', {EXPIRED});
        END LOOP;
        PERFORM @flush_limit_states();
        FOR lim IN SELECT * FROM @limits WHERE wake_at <= _now ORDER BY wake_at LIMIT {BATCH_SIZE} LOOP
            lim.wake_at := NULL;
            PERFORM @save_limit_state(lim), @reopen(lim.key), @delete_if_idle(lim.key);
        END LOOP;
        PERFORM @delete_old(@within_change(@due('final'), _related => true));
    END IF;
    IF _expired THEN
        DELETE FROM @receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @receipts WHERE wake_at <= _now LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
        DELETE FROM @key_values WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @key_values WHERE wake_at <= _now LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        ));
    END IF;
    IF _unmerged THEN
        PERFORM @merge_counts();
    END IF;
END $$;

-- Makes the timers with these `_ids` due. Those that no limit or cancelled lease can stop share one
-- statement.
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

-- After the clock has stepped back, moves the limits with these `_keys` to the present, as
-- `token_bucket.rewind` does. The next maintenance reopens them.
CREATE FUNCTION @rewind(_keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @lock_namespace(), @flush_limit_states();
    UPDATE @limits SET held_until = greatest(held_until - (at - @now()), 0), at = @now(), wake_at = @now()
    WHERE @index_key(key) = ANY (ARRAY(SELECT @index_key(k) FROM unnest(_keys) k)) AND at > @now();
END $$;
