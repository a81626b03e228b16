-- The rows of limits. A limit is guarded by the lock on its row, which a claim can pass over, and until it
-- has a row by the key 'limit ' || its key. Each function reads the rows, changes them in memory, and writes
-- them together.
--
-- A tenant's limit often falls idle between two tasks, and making a row costs several times more than
-- changing one. So a limit that is deleted leaves its row for up to a minute, marked `unused`.

-- Returns the row for a limit `_key` that has no bounds yet. `_has_waiters` is as for `left_waiting`.
CREATE FUNCTION @new_limit(_key text, _has_waiters bool) RETURNS @limits LANGUAGE plpgsql STABLE AS $$
DECLARE
    lim @limits;
BEGIN
    SELECT _key, 0, 0, {SECOND}, 0, 0, 0, @now(), 0, 0, _has_waiters, false, '{}'
    INTO lim.key, lim.concurrency, lim.rate, lim.per, lim.burst, lim.used, lim.tokens, lim.at, lim.held_until,
        lim.users, lim.has_waiters, lim.has_backlog, lim.cursors;
    lim.review_at := @review_now(lim, @now());
    RETURN lim;
END $$;

-- Locks the limits with the distinct `_keys`, or undoes the call. Returns their rows in the same order, and
-- that of an unbounded limit for each that has none.
CREATE FUNCTION @lock_limits(_keys text[]) RETURNS @limits[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    _limits @limits[];
    _missing text[];
    _may_create bool := false;
BEGIN
    LOOP
        SELECT coalesce(array_agg(
            CASE WHEN NOT (lim).unused THEN lim ELSE @new_limit(k, (lim).has_waiters IS TRUE) END
        ), '{}'), array_agg(k) FILTER (WHERE locked IS NULL)
        INTO _limits, _missing FROM unnest(_keys) k LEFT JOIN LATERAL (
            SELECT lim, true AS locked FROM @limits lim
            WHERE @index_key(key) = @index_key(k) AND generation >= @lower_bound('limit')
            FOR UPDATE SKIP LOCKED
        ) free ON true;
        EXIT WHEN _missing IS NULL;
        IF EXISTS (
            SELECT FROM @limits
            WHERE @index_key(key) = ANY (ARRAY(SELECT @index_key(k) FROM unnest(_missing) k))
                AND generation >= @lower_bound('limit')
        ) THEN
            PERFORM @retry(ARRAY(SELECT 'limit ' || k FROM unnest(_keys) k));
        END IF;
        EXIT WHEN _may_create;
        -- Another call may have made one of them just before this has the keys, so look once more.
        PERFORM @lock_keys(ARRAY(SELECT 'limit ' || k FROM unnest(_missing) k));
        _may_create := true;
    END LOOP;
    RETURN _limits;
END $$;

-- Locks the limit `_key` unless another call holds it. Returns its row, or else null.
CREATE FUNCTION @try_lock_limit(_key text) RETURNS @limits LANGUAGE plpgsql AS $$
DECLARE
    _indexed text := @index_key(_key); -- Within the statement, this would be set up again for every call.
    _least bigint := @lower_bound('limit');
    lim @limits;
BEGIN
    SELECT * INTO lim FROM @limits
    WHERE @index_key(key) = _indexed AND generation >= _least FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        RETURN CASE WHEN lim.unused THEN @new_limit(_key, lim.has_waiters) ELSE lim END;
    END IF;
    -- A head can outlast its group's last task, and so the limit.
    RETURN (SELECT (@lock_limits(ARRAY[_key]))[1] WHERE NOT EXISTS (
        SELECT FROM @limits WHERE @index_key(key) = _indexed AND generation >= _least
    ));
END $$;

-- Returns one row with the columns `has_waiters` and `review_at` for a new row of the limit `_key`. A closed
-- head that was locked when its group emptied outlasts the limit, and would hide the group's next tasks.
CREATE FUNCTION @left_waiting(_key text) RETURNS TABLE (has_waiters bool, review_at bigint)
LANGUAGE sql STABLE AS $$
    SELECT count(*) > 0, max(@now()) FROM @waiters(_key, @first_gap(), 1)
$$;

-- Returns when the limit `lim` is to be deleted, once it has `_users` and `_used` slots: as soon as its
-- bucket is full and its hold is over, or null if something uses it. That is `_now` at the earliest.
CREATE FUNCTION @idle_at(lim @limits, _users bigint, _used bigint, _now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _users = 0 AND _used = 0 AND lim.override IS NULL
        THEN @affords_at(lim, lim.burst, _now)
    END
$$;

-- Returns the wake time at `_now` of the row of a limit that is to be deleted at `_idle_at`. It keeps the
-- time that it `_had` where it can: waking early does no harm, and a new time costs an entry in every index.
CREATE FUNCTION @limit_wake_at(_had bigint, _idle_at bigint, _now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _idle_at > _now THEN _idle_at ELSE least(
        CASE WHEN _had > _now THEN _had END, CASE WHEN _idle_at <= _now THEN _now + 60 * {SECOND} END
    ) END
$$;

-- Writes the locked `_limits`, and deletes those that are idle. Workers are notified of each review that is
-- brought forward.
CREATE FUNCTION @save_limits(_limits @limits[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
    _sooner bool;
    _new @limits[];
    _done text;
BEGIN
    IF _limits = '{}' THEN
        RETURN;
    END IF;
    WITH changed AS MATERIALIZED (
        SELECT l, old.ctid AS address, l.review_at < coalesce(old.review_at, l.review_at + 1) AS sooner,
            @idle_at(l, l.users, l.used, _now) AS idle_at
        FROM unnest(_limits) l LEFT JOIN LATERAL (
            SELECT ctid, review_at FROM @limits
            WHERE @index_key(key) = @index_key(l.key) AND generation >= @lower_bound('limit') LIMIT 1
        ) old ON true
    ), updated AS (
        UPDATE @limits SET
            concurrency = (l).concurrency, rate = (l).rate, per = (l).per, burst = (l).burst, used = (l).used,
            tokens = (l).tokens, at = (l).at, held_until = (l).held_until, users = (l).users,
            wake_at = @limit_wake_at(wake_at, idle_at, _now), unused = (idle_at <= _now) IS TRUE,
            review_at = CASE WHEN coalesce(idle_at > _now, true) THEN (l).review_at END,
            has_waiters = (l).has_waiters, has_backlog = (l).has_backlog, cursors = (l).cursors,
            override = (l).override, declared = (l).declared
        FROM changed WHERE ctid = address
    )
    SELECT bool_or(sooner), array_agg(l) FILTER (WHERE address IS NULL AND coalesce(idle_at > _now, true))
    INTO _sooner, _new FROM changed;
    IF _new IS NOT NULL THEN
        INSERT INTO @limits (
            concurrency, rate, per, burst, used, tokens, at, held_until, users, wake_at, key,
            override, declared, has_waiters, review_at, generation
        )
        SELECT concurrency, rate, per, burst, used, tokens, at, held_until, users,
            @idle_at(l, users, used, _now), key, override, declared, w.has_waiters, w.review_at, @generation()
        FROM unnest(_new) l, @left_waiting(l.key) w;
    END IF;
    IF _sooner THEN
        _done := @notify();
    END IF;
END $$;

-- Counts new users. `_limits` has the rules of each, or null. With `_define` the rules are declared in that
-- order, and otherwise only for a limit that has none.
CREATE FUNCTION @join_limits(_limits jsonb[], _define bool) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
    _keys text[];
    _users int[];
    _rules jsonb[]; -- for each key, a list
    _rows @limits[];
    lim @limits;
BEGIN
    -- Most limits have the same rule already, and one statement serves those.
    WITH named AS MATERIALIZED (
        SELECT (r->>0) COLLATE "C" AS key, count(*) AS users,
            CASE WHEN min(r::text COLLATE "C") = max(r::text COLLATE "C")
                THEN jsonb_build_array(min(r::text COLLATE "C")::jsonb) ELSE to_jsonb(array_agg(r ORDER BY n))
            END AS rules
        FROM unnest(_limits) WITH ORDINALITY u(limits, n), jsonb_array_elements(limits) r GROUP BY 1
    ), joined AS (
        UPDATE @limits l SET
            users = l.users + named.users, unused = false,
            at = CASE WHEN unused THEN _now ELSE at END, tokens = CASE WHEN unused THEN burst ELSE tokens END,
            held_until = CASE WHEN unused THEN 0 ELSE held_until END,
            cursors = CASE WHEN unused THEN '{}' ELSE cursors END
        FROM named, LATERAL (
            SELECT ctid FROM @limits x
            WHERE @index_key(key) = @index_key(named.key) AND generation >= @lower_bound('limit')
                AND jsonb_build_array(@rule(x)) = named.rules AND override IS NULL
                AND NOT (unused AND (has_waiters OR has_backlog))
            FOR UPDATE SKIP LOCKED
        ) same WHERE l.ctid = same.ctid RETURNING l.key
    )
    SELECT array_agg(key), array_agg(users), array_agg(rules) INTO _keys, _users, _rules FROM named
    WHERE key NOT IN (SELECT key FROM joined);
    IF _keys IS NULL THEN
        RETURN;
    END IF;
    _rows := @lock_limits(_keys);
    FOR i IN 1 .. cardinality(_keys) LOOP
        lim := _rows[i];
        lim.users := lim.users + _users[i];
        FOR j IN 0 .. jsonb_array_length(_rules[i]) - 1 LOOP
            IF _define OR coalesce(lim.declared, @rule(lim)) - 0 = jsonb_build_array(0, 0, {SECOND}, 0) THEN
                lim := @declare(lim, _rules[i]->j, _now);
            END IF;
        END LOOP;
        _rows[i] := lim;
    END LOOP;
    PERFORM @save_limits(_rows);
END $$;

-- Frees a slot of each limit in `_freed`, and counts one user fewer of each in `_finished`. Both have the
-- rules of one task in each item, or null.
CREATE FUNCTION @leave_limits(_freed jsonb[], _finished jsonb[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _missed text[];
    _sooner bool;
    _done text;
BEGIN
    IF _freed IS NULL AND _finished IS NULL THEN
        RETURN;
    END IF;
    -- The statement misses a row that another call holds or has just changed. Those get a second try.
    FOR _try IN 1 .. 2 LOOP
        WITH named AS MATERIALIZED (
            SELECT (r->>0) COLLATE "C" AS key, count(*) FILTER (WHERE freed) AS slots,
                count(*) FILTER (WHERE NOT freed) AS users
            FROM (SELECT unnest(_freed), true UNION ALL SELECT unnest(_finished), false) u(limits, freed),
                jsonb_array_elements(limits) r
            WHERE _missed IS NULL OR r->>0 = ANY (_missed) GROUP BY 1
        ), changed AS (
            UPDATE @limits l SET
                used = l.used - named.slots, users = l.users - named.users,
                wake_at = @limit_wake_at(wake_at, idle_at, _now), unused = (idle_at <= _now) IS TRUE,
                review_at = CASE WHEN coalesce(idle_at > _now, true) THEN was.next_review END
            FROM named, LATERAL (
                SELECT ctid, review_at, @idle_at(x, users - named.users, used - named.slots, _now) AS idle_at,
                    CASE WHEN named.slots > 0 AND concurrency > 0 THEN @review_now(x, _now) ELSE review_at END
                        AS next_review
                FROM @limits x
                WHERE @index_key(key) = @index_key(named.key) AND generation >= @lower_bound('limit')
                FOR UPDATE SKIP LOCKED
            ) was WHERE l.ctid = was.ctid
            RETURNING l.key, was.next_review < coalesce(was.review_at, was.next_review + 1) AS sooner
        )
        SELECT array_agg(key), (SELECT bool_or(sooner) FROM changed) INTO _missed, _sooner FROM named
        WHERE key NOT IN (SELECT key FROM changed);
        _done := CASE WHEN _sooner THEN @notify() END;
        EXIT WHEN _missed IS NULL;
        PERFORM @lock_limits(_missed);
    END LOOP;
END $$;

-- Takes slots for tasks that are imported while they run. `_limits` has the rules of each, or null.
CREATE FUNCTION @occupy_limits(_limits jsonb[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    lim @limits;
    c record;
BEGIN
    FOR c IN SELECT r->>0 AS key, count(*) AS n FROM unnest(_limits) l, jsonb_array_elements(l) r GROUP BY 1
    LOOP
        lim := (@lock_limits(ARRAY[c.key]))[1];
        lim.used := lim.used + c.n;
        PERFORM @save_limits(ARRAY[lim]);
    END LOOP;
END $$;

-- Lets no task start under the limit `_key` before `_until`.
CREATE FUNCTION @hold_limit(_key text, _until bigint) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    lim @limits := (@lock_limits(ARRAY[_key]))[1];
BEGIN
    lim.held_until := greatest(lim.held_until, _until);
    PERFORM @save_limits(ARRAY[lim]);
END $$;

-- Does `token_bucket.override` with the Rule `_override`, or null, at the limit `_key`, once per `_request`.
-- Returns nothing of use.
CREATE FUNCTION @set_limit(_request text, _key text, _override jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    lim @limits;
BEGIN
    PERFORM @lock_keys(ARRAY['request ' || _request]);
    IF @receipt('limit:' || _request) IS NULL THEN
        lim := (@lock_limits(ARRAY[_key]))[1];
        lim.override := _override;
        lim := @declare(lim, coalesce(lim.declared, @rule(lim)), @now());
        PERFORM @save_limits(ARRAY[lim]), @put_receipt('limit:' || _request);
    END IF;
    RETURN 'true';
END $$;

-- Has the next claim review the limits with these `_keys`, which may repeat.
CREATE FUNCTION @wake_limits(_keys text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _rows @limits[] := @lock_limits(ARRAY(SELECT DISTINCT unnest(_keys)));
BEGIN
    FOR i IN 1 .. cardinality(_rows) LOOP
        _rows[i].review_at := @review_now(_rows[i], @now());
    END LOOP;
    PERFORM @save_limits(_rows);
END $$;

-- Wakes one batch of the limits that may be keeping room for a lane that has just been paused. The others
-- wake within seconds anyway.
CREATE FUNCTION @wake_for_pause() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @wake_limits(ARRAY(
        SELECT key FROM @limits WHERE review_at > @now() AND review_at <= @now() + {ASKED_LATELY}
        LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
    ));
END $$;

-- After the clock has stepped back, does `token_bucket.rewind` at the limits with these `_keys`.
CREATE FUNCTION @rewind_limits(_keys text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
    _rewound @limits[];
    lim @limits;
BEGIN
    FOREACH lim IN ARRAY @lock_limits(ARRAY(SELECT DISTINCT unnest(_keys))) LOOP
        CONTINUE WHEN lim.at <= _now;
        lim.held_until := greatest(lim.held_until - (lim.at - _now), 0);
        lim.at := _now;
        lim.review_at := @review_now(lim, _now);
        _rewound := _rewound || lim;
    END LOOP;
    PERFORM @save_limits(_rewound);
END $$;

-- Deletes one batch of the idle limits whose buckets have filled, and of the rows that were left unused. A
-- limit that is in use again only loses its wake time.
CREATE FUNCTION @delete_idle_limits() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _idle @limits[];
    _unused tid[];
BEGIN
    SELECT array_agg(lim) FILTER (WHERE NOT unused), array_agg(ctid) FILTER (WHERE unused)
    INTO _idle, _unused FROM (
        SELECT lim, unused, ctid FROM @limits lim WHERE wake_at BETWEEN @lower_bound('wake') AND @now()
        ORDER BY wake_at LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
    ) due;
    DELETE FROM @limits WHERE ctid = ANY (_unused);
    PERFORM @save_limits(_idle);
END $$;
