-- What claims ask for, and how they find the open groups of those lanes among all the others.

-- Returns a row for each pause that covers the lane of `_queue` and `_name`.
CREATE FUNCTION @paused(_queue text, _name text) RETURNS TABLE (paused bool) LANGUAGE sql STABLE AS $$
    SELECT true FROM @pauses p WHERE p.queue IN ('', _queue) AND p.name IN ('', _name)
$$;

-- Returns one row, which says whether the subscription `sub` may claim from the lane of `_queue` and `_name`.
CREATE FUNCTION @wants(sub @subscription, _queue text, _name text) RETURNS TABLE (wanted bool)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(sub.names ? _name, true) AND coalesce(sub.queues ? _queue, true)
        AND (NOT sub.any_paused OR (SELECT true FROM @paused(_queue, _name) LIMIT 1) IS NULL)
$$;

-- Notes that the subscription of `_claim_request` has asked, and returns it. A request may leave out its
-- names and queues, and is then refused if they are not stored.
CREATE FUNCTION @subscribe(_claim_request jsonb) RETURNS @subscription LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _id text := _claim_request->>'subscription';
    _asked_at bigint;
    sub @subscription;
BEGIN
    -- The empty path unpacks a long list once, instead of at each use.
    SELECT id, names #> '{}', queues #> '{}', EXISTS (SELECT FROM @pauses WHERE queue >= ''),
        (SELECT n FROM @cursors WHERE subscription = _id ORDER BY n DESC LIMIT 1) IS NOT NULL,
        EXISTS (SELECT FROM @limits WHERE review_at BETWEEN @lower_bound('wake') AND _now), asked_at
    INTO sub.id, sub.names, sub.queues, sub.any_paused, sub.has_cursors, sub.reviews_due, _asked_at
    FROM @subscriptions WHERE id BETWEEN _id AND _id ORDER BY id DESC LIMIT 1; -- as in `flush_counts`
    IF _asked_at IS NULL THEN
        IF NOT _claim_request ? 'names' THEN
            PERFORM @refuse('unknown_subscription');
        END IF;
        INSERT INTO @subscriptions (asked_at, id, names, queues)
        VALUES (_now, _id, nullif(_claim_request->'names', 'null'), nullif(_claim_request->'queues', 'null'));
        RETURN @subscribe(_claim_request);
    ELSIF abs(_now - _asked_at) >= {SECOND} THEN
        UPDATE @subscriptions SET asked_at = _now
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM @subscriptions WHERE id = _id FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN sub;
END $$;

-- Returns whether the lane of `_queue` and `_name` is unpaused, and some claim has asked for it lately.
CREATE FUNCTION @is_served(_queue text, _name text) RETURNS bool LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM @paused(_queue, _name)) AND EXISTS (
        SELECT FROM @subscriptions WHERE asked_at > @now() - {ASKED_LATELY}
            AND coalesce(names ? _name, true) AND coalesce(queues ? _queue, true)
    );
END $$;

-- Deletes one batch of the subscriptions that have not asked for a day, with their cursors.
CREATE FUNCTION @prune_subscriptions() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH deleted AS (
        DELETE FROM @subscriptions WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @subscriptions WHERE asked_at <= @now() - {DAY}
            LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
        )) RETURNING id
    )
    DELETE FROM @cursors WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @cursors WHERE subscription = ANY (ARRAY(SELECT id FROM deleted))
        FOR UPDATE SKIP LOCKED
    ));
END $$;

-- Returns the first `_most` lanes, as group keys, that the subscription `sub` names and that may have open
-- groups. Where it names only tasks or only queues, each lane costs one probe of an index.
CREATE FUNCTION @named_lanes(sub @subscription, _most int) RETURNS @group_key[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF sub.names IS NOT NULL AND sub.queues IS NOT NULL THEN
        RETURN ARRAY(
            SELECT (q, n, 0)::@group_key
            FROM jsonb_object_keys(sub.names) n, jsonb_array_elements_text(sub.queues) q LIMIT _most
        );
    ELSIF sub.queues IS NOT NULL THEN
        RETURN ARRAY(
            WITH RECURSIVE lanes(queue, name) AS (
                SELECT q COLLATE "C", (SELECT min(name) FROM @heads WHERE queue = q)
                FROM jsonb_array_elements_text(sub.queues) q
                UNION ALL
                SELECT l.queue, (SELECT min(name) FROM @heads WHERE queue = l.queue AND name > l.name)
                FROM lanes l WHERE l.name IS NOT NULL
            ) SELECT (queue, name, 0)::@group_key FROM lanes LIMIT _most
        );
    ELSIF sub.names IS NOT NULL THEN
        RETURN ARRAY(
            WITH RECURSIVE lanes(name, queue) AS (
                SELECT n COLLATE "C", (SELECT min(queue) FROM @heads WHERE NOT closed AND name = n)
                FROM jsonb_object_keys(sub.names) n
                UNION ALL
                SELECT l.name,
                    (SELECT min(queue) FROM @heads WHERE NOT closed AND name = l.name AND queue > l.queue)
                FROM lanes l WHERE l.queue IS NOT NULL
            ) SELECT (queue, name, 0)::@group_key FROM lanes LIMIT _most
        );
    END IF;
    RETURN ARRAY(
        WITH RECURSIVE lanes AS (
            (SELECT name, queue FROM @heads WHERE NOT closed ORDER BY name, queue LIMIT 1)
            UNION ALL SELECT h.* FROM lanes l, LATERAL (
                SELECT name, queue FROM @heads WHERE NOT closed AND (name, queue) > (l.name, l.queue)
                ORDER BY name, queue LIMIT 1
            ) h
        ) SELECT (queue, name, 0)::@group_key FROM lanes LIMIT _most
    );
END $$;

-- Returns, in order, all the heads at or after `_from` of the open groups that the subscription `sub` wants,
-- or null if there are too many to sort. It reads only the latest generations, whereas the index of open
-- heads has the dead ones of all times between the live ones.
CREATE FUNCTION @recent_open_heads(sub @subscription, _from @head_entry) RETURNS @heads[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(array_agg(h ORDER BY rank, fair_hash, run_at, seq) FILTER (
            WHERE wanted AND NOT closed
                AND (rank, fair_hash, run_at, seq) >= (_from.rank, _from.fair_hash, _from.run_at, _from.seq)
        ), '{}') FROM (
            SELECT h, h.* FROM @heads h WHERE generation >= 0 AND generation >= @lower_bound('head')
            ORDER BY generation LIMIT 4 * {BATCH_SIZE}
        ) recent, @wants(sub, queue, name) HAVING count(*) < 4 * {BATCH_SIZE}
    );
END $$;

-- Returns, in order, the first `_count` heads at or after `_from` of the open groups that the subscription
-- `sub` wants. It walks all the open heads, or merges the lanes that it wants, and gives each way a budget
-- that grows. So it pays about as much as the cheaper one costs.
CREATE FUNCTION @open_heads(sub @subscription, _from @head_entry, _count int) RETURNS @heads[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _budget int := _count + 12;
    _found @heads[];
    _read int;
    _lanes @group_key[];
BEGIN
    IF current_setting('dibs.few_heads')::bool THEN
        _found := @recent_open_heads(sub, _from);
        IF _found IS NOT NULL THEN
            RETURN _found[:_count];
        END IF;
    END IF;
    LOOP
        SELECT array_agg(h) FILTER (WHERE wanted), count(*) INTO _found, _read FROM (
            SELECT h, queue, name FROM @heads h
            WHERE NOT closed AND (rank, fair_hash, run_at, seq)
                >= (_from.rank, _from.fair_hash, _from.run_at, _from.seq)
            ORDER BY rank, fair_hash, run_at, seq LIMIT _budget
        ) walked, @wants(sub, queue, name);
        IF _read < _budget OR cardinality(_found) >= _count THEN
            RETURN coalesce(_found[:_count], '{}');
        END IF;
        -- Finding and reading a lane costs as much as passing over several heads.
        _lanes := @named_lanes(sub, _budget / 4);
        EXIT WHEN cardinality(_lanes) < _budget / 4;
        _budget := 8 * _budget;
    END LOOP;
    RETURN ARRAY(
        SELECT h FROM (
            SELECT DISTINCT queue, name FROM unnest(_lanes), @wants(sub, queue, name) WHERE wanted
        ) l, LATERAL (
            SELECT h, rank, fair_hash, run_at, seq FROM @heads h
            WHERE NOT closed AND name = l.name AND queue = l.queue
                AND (rank, fair_hash, run_at, seq) >= (_from.rank, _from.fair_hash, _from.run_at, _from.seq)
            ORDER BY rank, fair_hash, run_at, seq LIMIT _count
        ) lane ORDER BY rank, fair_hash, run_at, seq LIMIT _count
    );
END $$;

-- Returns how many ready tasks the subscription `sub` would find, up to `_most`, and the earliest due time
-- among those.
CREATE FUNCTION @count_ready(sub @subscription, _most int, OUT n bigint, OUT earliest bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _count int;
    _heads @heads[];
BEGIN
    -- A head can outlast its group's tasks, so it may take more heads than tasks.
    FOREACH _count IN ARRAY ARRAY[_most, _most + 4 * {BATCH_SIZE}] LOOP
        _heads := @open_heads(sub, @first_gap(), _count);
        SELECT count(*), min(run_at) INTO n, earliest FROM (
            SELECT t.run_at FROM (SELECT DISTINCT queue, name, group_id FROM unnest(_heads)) g, LATERAL (
                SELECT run_at FROM @tasks
                WHERE queue = g.queue AND name = g.name AND group_id = g.group_id AND place = 'ready'
                ORDER BY -priority, run_at, seq LIMIT _most
            ) t LIMIT _most
        ) ready;
        EXIT WHEN n = _most OR cardinality(_heads) < _count;
    END LOOP;
END $$;

-- Answers the Peek in `_peek`. Returns `Reply.peeked`.
CREATE FUNCTION @peek(_peek jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _queues jsonb := nullif(_peek->'queues', 'null');
    _any_paused bool := (SELECT min(queue) FROM @pauses) IS NOT NULL;
BEGIN
    RETURN coalesce((
        SELECT json_object_agg(name, json_build_array(n, earliest))
        FROM jsonb_each_text(_peek->'names') asked(name, most),
            @count_ready((NULL, jsonb_build_object(name, NULL), _queues, _any_paused, NULL, NULL), most::int)
        WHERE n > 0
    ), '{}');
END $$;
