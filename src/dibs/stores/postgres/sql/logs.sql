-- Append-only logs: channels, and the streams of tasks. docs/internals/runs.md has their rules.
--
-- A task's row guards its logs, and a key guards a channel. Either is held until the commit, so positions
-- follow commit order.

-- Returns the key that guards the channel `_name`.
CREATE FUNCTION @channel_key(_name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'channel ' || _name
$$;

-- Returns the log `_name` of the task `_task`, or if that is '', the channel.
CREATE FUNCTION @find_log(_task text, _name text) RETURNS SETOF @logs LANGUAGE sql STABLE AS $$
    SELECT * FROM @logs WHERE task = _task AND @index_key(name) = @index_key(_name) LIMIT 1
$$;

-- Appends each of `_data` to the log that `_tasks` and `_names` give for it, making any that does not exist.
-- A message also has its item of `_at` and of `_expires_at`. The caller has locked the logs.
CREATE FUNCTION @append(
    _tasks text[], _names text[], _data bytea[], _at bigint[] = NULL, _expires_at bigint[] = NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _done text;
BEGIN
    -- No message expires before an earlier one.
    IF _expires_at IS NOT NULL THEN
        _expires_at := ARRAY(
            SELECT max(at) OVER (PARTITION BY task, name ORDER BY n)
            FROM unnest(_tasks, _names, _expires_at) WITH ORDINALITY u(task, name, at, n) ORDER BY n
        );
    END IF;
    WITH batches AS MATERIALIZED (
        SELECT b.*, cardinality(items) AS size, _expires_at[items[1]] AS earliest,
            _expires_at[items[cardinality(items)]] AS latest, l.number IS NULL AS is_new,
            coalesce(l.number, nextval('@seq')) AS number, coalesce(l.last, _now - 1) AS last,
            l.last_expires_at
        FROM (
            SELECT task, name, array_agg(n) AS items FROM (
                SELECT _tasks[n] COLLATE "C" AS task, _names[n] COLLATE "C" AS name, n
                FROM generate_subscripts(_tasks, 1) n ORDER BY 1, 2, 3
            ) sorted GROUP BY task, name
        ) b LEFT JOIN LATERAL @find_log(b.task, b.name) l ON true
    ), added AS (
        INSERT INTO @logs (number, dropped, last, last_expires_at, wake_at, task, name)
        SELECT number, last, last + size, latest, earliest, task, name FROM batches WHERE is_new
    ), grown AS (
        UPDATE @logs l SET last = b.last + b.size, last_expires_at = greatest(b.last_expires_at, b.latest),
            wake_at = least(l.wake_at, CASE WHEN l.task = '' THEN greatest(b.last_expires_at, b.earliest) END)
        FROM batches b WHERE l.ctid = (SELECT ctid FROM @logs WHERE number = b.number) AND NOT b.is_new
    )
    INSERT INTO @log_items (log, log_position, at, expires_at, data)
    SELECT number, last + i, coalesce(_at[n], _now), greatest(last_expires_at, _expires_at[n]), _data[n]
    FROM (SELECT *, unnest(items) AS n, generate_series(1, size) AS i FROM batches) items;
    _done := CASE WHEN FOUND THEN @notify_readers() END;
END $$;

-- Makes the logs of the locked tasks `_ids` vanish. Maintenance deletes their entries.
CREATE FUNCTION @drop_logs(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @logs SET task = NULL, wake_at = @now() WHERE task = ANY (_ids);
END $$;

-- Returns what `dropped` of the log `l` will be once maintenance has caught up. Messages expire in order, so
-- this is a binary search.
CREATE FUNCTION @last_expired(l @logs) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _low bigint := l.dropped;
    _high bigint := CASE WHEN l.wake_at <= @now() THEN l.last ELSE l.dropped END;
    _middle bigint;
BEGIN
    WHILE _low < _high LOOP
        _middle := _high - (_high - _low) / 2;
        IF (SELECT expires_at <= @now() FROM @log_items WHERE log = l.number AND log_position = _middle) THEN
            _low := _middle;
        ELSE
            _high := _middle - 1;
        END IF;
    END LOOP;
    RETURN _low;
END $$;

-- Returns the entries of the log `_number` after `_after`: up to `_limit`, and up to the one that brings
-- their sizes to `_room`.
CREATE FUNCTION @items_after(_number bigint, _after bigint, _limit bigint, _room bigint)
RETURNS TABLE (log_position bigint, at bigint, expires_at bigint, data bytea, size bigint)
LANGUAGE sql STABLE AS $$
    SELECT log_position, at, expires_at, data, size FROM (
        SELECT *, sum(size) OVER (ORDER BY log_position ROWS UNBOUNDED PRECEDING) - size AS before FROM (
            SELECT log_position, at, expires_at, data, {ROW_OVERHEAD} + octet_length(data) AS size
            FROM @log_items WHERE log = _number AND log_position > _after
            ORDER BY log_position LIMIT least(_limit, _room / {ROW_OVERHEAD} + 1)
        ) candidates
    ) sized WHERE before < _room
$$;

-- Returns [now, a page of LogPages] for the LogQueries in `_queries`.
CREATE FUNCTION @read_logs(_queries jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _room bigint := {PAGE_BYTES};
    _pages json[] := '{}';
    _dropped bigint;
    _items json;
    _size bigint;
    q record;
BEGIN
    FOR q IN
        SELECT e->0 AS id, (e->1)::bigint AS after, (e->2)::bigint AS most,
            (SELECT l FROM @find_log(e->0->>0, e->0->>1) l) AS log,
            (SELECT status FROM @tasks WHERE id = e->0->>0) AS status
        FROM jsonb_array_elements(_queries) e
    LOOP
        _dropped := coalesce(@last_expired(q.log), 0);
        _items := '[]';
        IF (q.log).last > greatest(q.after, _dropped) AND q.most > 0 THEN
            SELECT json_agg(json_build_array(log_position, at, expires_at, @base64(data))), sum(size)
            INTO _items, _size FROM @items_after((q.log).number, greatest(q.after, _dropped), q.most, _room);
            _room := _room - _size;
        END IF;
        _pages := _pages || json_build_array(q.id, _items, _dropped, coalesce((q.log).last, 0), q.status);
        EXIT WHEN _room <= 0;
    END LOOP;
    RETURN json_build_array(@now(), _pages);
END $$;

-- Returns the LogIds of the first `_limit` logs after the LogId `_after`, which may be null.
CREATE FUNCTION @list_logs(_after jsonb, _limit bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _task text := coalesce(_after->>0, '');
    _name text := @index_key(_after->>1);
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(task, name) FROM @logs
        WHERE (task, @index_key(name)) >= (_task, coalesce(_name, ''))
            AND (task, @index_key(name)) IS DISTINCT FROM (_task, _name)
        ORDER BY task, @index_key(name) LIMIT _limit
    ));
END $$;

-- Imports the LogPage `_page`, and wakes the tasks that wait for it. Returns nothing of use.
CREATE FUNCTION @load_log(_page jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _task text := _page->0->>0;
    _name text := _page->0->>1;
    _last bigint;
    _items jsonb[];
    _item jsonb;
BEGIN
    IF _task = '' THEN
        PERFORM @lock_keys(ARRAY[@channel_key(_name)]);
    ELSIF (@lock_task(_task)).id IS NULL THEN
        RETURN 'true';
    END IF;
    _last := (SELECT last FROM @find_log(_task, _name));
    IF _last IS NULL THEN
        _last := _page->2;
        INSERT INTO @logs (number, dropped, last, task, name)
        VALUES (nextval('@seq'), _last, _last, _task, _name);
    END IF;
    FOR _item IN SELECT jsonb_array_elements(_page->1) LOOP
        CONTINUE WHEN (_item->0)::bigint <> _last + 1;
        _items := array_append(_items, _item);
        _last := _last + 1;
    END LOOP;
    PERFORM @append(
        array_agg(_task), array_agg(_name), array_agg(@bytes(i->>3)), array_agg((i->1)::bigint),
        array_agg((i->>2)::bigint)
    ) FROM unnest(_items) i;
    IF _task = '' THEN
        UPDATE @logs SET last_expires_at = @now(), wake_at = @now() + {KEEP_EMPTY_CHANNEL}
        WHERE task = '' AND @index_key(name) = @index_key(_name) AND wake_at IS NULL;
        PERFORM @wake_waiters(ARRAY[_name]) WHERE _items IS NOT NULL;
    END IF;
    RETURN 'true';
END $$;

-- Wakes the waiters that publishing has left. Then deletes one batch of the entries that have expired or
-- vanished, and the logs that are over.
CREATE FUNCTION @maintain_logs() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _rows bigint := {BATCH_SIZE};
    _room bigint := {EXCHANGE_BYTES};
    _due @logs[] := ARRAY(
        SELECT x FROM @logs x WHERE wake_at <= _now ORDER BY wake_at LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
    );
    _unfinished text[];
    _doomed record;
    l @logs;
BEGIN
    PERFORM @lock_keys(ARRAY(SELECT @channel_key(name) FROM unnest(_due) WHERE task = ''));
    _unfinished := @wake_waiters(ARRAY(SELECT name FROM unnest(_due) WHERE task = '' AND dropped < last));
    FOREACH l IN ARRAY _due LOOP
        CONTINUE WHEN l.task = '' AND l.name = ANY (_unfinished);
        SELECT count(*) AS n, coalesce(sum(size), 0) AS size INTO _doomed FROM @items_after(
            l.number, l.dropped,
            least(_rows, CASE WHEN l.task IS NULL THEN l.last ELSE @last_expired(l) END - l.dropped), _room
        );
        DELETE FROM @log_items
        WHERE log = l.number AND log_position > l.dropped AND log_position <= l.dropped + _doomed.n;
        l.dropped := l.dropped + _doomed.n;
        l.wake_at := CASE
            WHEN l.task IS NULL THEN CASE WHEN l.dropped < l.last THEN _now END
            WHEN l.dropped < l.last
                THEN (SELECT expires_at FROM @log_items WHERE log = l.number AND log_position = l.dropped + 1)
            WHEN l.last_expires_at + {KEEP_EMPTY_CHANNEL} > _now THEN l.last_expires_at + {KEEP_EMPTY_CHANNEL}
            WHEN EXISTS (SELECT FROM @channel_waiters WHERE channel = @index_key(l.name))
                THEN _now + {KEEP_EMPTY_CHANNEL}
        END;
        IF l.wake_at IS NULL AND l.dropped = l.last THEN
            DELETE FROM @logs WHERE number = l.number;
        ELSE
            UPDATE @logs SET dropped = l.dropped, wake_at = l.wake_at WHERE number = l.number;
        END IF;
        _rows := _rows - _doomed.n;
        _room := _room - _doomed.size;
        EXIT WHEN _rows <= 0 OR _room <= 0;
    END LOOP;
END $$;
