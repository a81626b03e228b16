-- Suspended tasks that wait for any of several things, and the publishing that wakes them.
--
-- A suspension holds the keys of its channels, so it either sees a message or is seen by its publisher. A
-- caller's transaction cannot hold such a key, so its messages wait in `new_messages` until it has committed.

-- Lists the locked, blocked tasks `_ids` at the channels in their Waits, unless something that a task waits
-- for is there already. Returns those for which it is.
CREATE FUNCTION @begin_waits(_ids text[]) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    _over text[];
BEGIN
    PERFORM @lock_keys(ARRAY(
        SELECT @channel_key(c) FROM @tasks, jsonb_object_keys(wait->1) c WHERE id = ANY (_ids)
    ));
    _over := ARRAY(
        SELECT id FROM @tasks x WHERE id = ANY (_ids) AND (
            EXISTS (
                SELECT FROM jsonb_array_elements_text(x.wait->0) s
                WHERE (SELECT true FROM @steps WHERE task = x.id AND name = s)
            )
            -- A task that has ended while its edge is still open is marked, and wakes this one later.
            OR EXISTS (
                SELECT FROM jsonb_array_elements_text(x.wait->2) p
                WHERE (SELECT state <> 'open' FROM @edges WHERE child = x.id AND parent = p)
            )
            -- A reader that has begun must also learn of messages that expired before it could read them.
            OR EXISTS (
                SELECT FROM jsonb_each(x.wait->1) c, @find_log('', c.key) l
                WHERE l.last > c.value::bigint AND (c.value::bigint > 0 OR l.last_expires_at > @now())
            )
        )
    );
    INSERT INTO @channel_waiters (after, task, channel)
    SELECT c.value::bigint, id, @index_key(c.key) FROM @tasks, jsonb_each(wait->1) c
    WHERE id = ANY (@without(_ids, _over));
    RETURN _over;
END $$;

-- Takes the locked tasks `_ids` off the lists of their channels.
CREATE FUNCTION @end_waits(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    DELETE FROM @channel_waiters WHERE task = ANY (_ids);
END $$;

-- Wakes one batch of the tasks that wait for a message which the locked `_channels` now have. Returns the
-- channels that have more such tasks, which it leaves to maintenance.
CREATE FUNCTION @wake_waiters(_channels text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := ARRAY(
        SELECT w.task FROM unnest(_channels) c, @find_log('', c) l, @passed_waiters(c, l.last) w
        LIMIT {BATCH_SIZE}
    );
BEGIN
    IF _ids = '{}' THEN
        RETURN '{}';
    END IF;
    PERFORM @schedule(ARRAY(
        SELECT id FROM @tasks WHERE id = ANY (_ids) AND wait IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED
    ));
    _channels := ARRAY(
        SELECT c FROM unnest(_channels) c, @find_log('', c) l
        WHERE (SELECT true FROM @passed_waiters(c, l.last) LIMIT 1)
    );
    UPDATE @logs SET wake_at = least(wake_at, @now())
    WHERE number = ANY (ARRAY(SELECT l.number FROM unnest(_channels) c, @find_log('', c) l));
    PERFORM @notify();
    RETURN _channels;
END $$;

-- Returns one batch of the tasks that wait at `_channel` for a position up to `_last`.
CREATE FUNCTION @passed_waiters(_channel text, _last bigint) RETURNS TABLE (task text)
LANGUAGE sql STABLE AS $$
    SELECT task FROM @channel_waiters WHERE channel = @index_key(_channel) AND after < _last
    ORDER BY after LIMIT {BATCH_SIZE}
$$;

-- Appends the NewMessages in `_messages` to their channels, each once for its request. In a caller's
-- transaction (`_joined`) they are only stored. Returns nothing of use.
CREATE FUNCTION @publish(_messages jsonb, _joined bool) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _channels text[] := ARRAY(SELECT DISTINCT m->>1 FROM jsonb_array_elements(_messages) m);
    c record;
BEGIN
    IF _channels = '{}' THEN
        RETURN 'true';
    ELSIF NOT _joined THEN
        PERFORM @lock_keys(ARRAY(SELECT @channel_key(name) FROM unnest(_channels) name));
    END IF;
    WITH receipts AS (
        INSERT INTO @receipts (wake_at, key, value)
        SELECT _now + {RESEND_WINDOW}, 'publish:' || (m->>0), '' FROM jsonb_array_elements(_messages) m
        ON CONFLICT DO NOTHING RETURNING key
    )
    SELECT array_agg(''::text) AS tasks, array_agg(m->>1) AS channels, array_agg(@bytes(m->>2)) AS data,
        array_agg(_now) AS at, array_agg(_now + (m->3)::bigint) AS expires_at
    INTO c FROM (
        SELECT _messages->(min(n)::int - 1) AS m FROM jsonb_array_elements(_messages) WITH ORDINALITY u(e, n)
        WHERE 'publish:' || (e->>0) IN (SELECT key FROM receipts) IS TRUE GROUP BY e->>0 ORDER BY min(n)
    ) first_seen;
    IF NOT _joined AND NOT EXISTS (
        SELECT FROM unnest(_channels) name
        WHERE (SELECT true FROM @new_messages WHERE @index_key(channel) = @index_key(name) LIMIT 1)
    ) THEN
        PERFORM @append(c.tasks, c.channels, c.data, c.at, c.expires_at), @wake_waiters(_channels);
        RETURN 'true';
    END IF;
    -- These go behind the messages that were committed earlier and have no position yet.
    INSERT INTO @new_messages (n, at, expires_at, channel, data)
    SELECT nextval('@seq'), u.* FROM unnest(c.at, c.expires_at, c.channels, c.data) u;
    PERFORM @notify(), @notify_readers();
    PERFORM @admit_messages(_channels) WHERE NOT _joined;
    RETURN 'true';
END $$;

-- Appends one batch of the messages that wait to enter the locked `_channels`.
CREATE FUNCTION @admit_messages(_channels text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    WITH taken AS (
        DELETE FROM @new_messages WHERE n = ANY (ARRAY(
            SELECT n FROM (
                SELECT n, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before
                FROM (SELECT DISTINCT unnest(_channels)) u(name), LATERAL (
                    SELECT n, octet_length(data) AS size FROM @new_messages
                    WHERE @index_key(channel) = @index_key(u.name) ORDER BY n LIMIT {BATCH_SIZE}
                ) m LIMIT {BATCH_SIZE}
            ) sized WHERE before < {EXCHANGE_BYTES}
        )) RETURNING *
    )
    SELECT array_agg(''::text) AS tasks, array_agg(channel) AS channels, array_agg(data) AS data,
        array_agg(at) AS at, array_agg(expires_at) AS expires_at
    INTO c FROM (SELECT * FROM taken ORDER BY n) ordered;
    PERFORM @append(c.tasks, c.channels, c.data, c.at, c.expires_at),
        @wake_waiters(ARRAY(SELECT DISTINCT unnest(c.channels)));
END $$;

-- Deletes the edge from each of the `_parents` to its item of the locked tasks `_ids`, if it was gathered.
CREATE FUNCTION @unwatch(_ids text[], _parents text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    WITH gone AS (
        DELETE FROM @edges WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM @edges WHERE child = u.id AND parent = u.parent AND gathered)
            FROM unnest(_ids, _parents) u(id, parent)
        )) RETURNING child, state
    )
    UPDATE @tasks x SET open_edges = x.open_edges - c.n
    FROM (SELECT child, count(*) AS n FROM gone WHERE state = 'open' GROUP BY child) c
    WHERE x.ctid = (SELECT ctid FROM @tasks WHERE id = c.child);
END $$;
