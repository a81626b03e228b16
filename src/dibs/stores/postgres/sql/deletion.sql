-- Deleting final tasks.

-- Deletes the tasks `_ids`, which must be locked FOR UPDATE and have neither children nor cancelled leases.
-- The caller deletes the edges into them.
CREATE FUNCTION @erase(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _since bigint := _now - {RESEND_WINDOW};
BEGIN
    PERFORM @count(queue, name, status, -count(*)) FROM @tasks WHERE id = ANY (_ids)
    GROUP BY status, name, queue;
    WITH gone AS (
        DELETE FROM @tasks WHERE id = ANY (_ids)
        RETURNING id, seq, origin, token, created_at, finished_at, labels
    ), labels AS (
        DELETE FROM @labels WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM @labels WHERE label = @index_key(l) AND seq = gone.seq)
            FROM gone, jsonb_array_elements_text(gone.labels) l
        ))
    ), blocks AS (
        INSERT INTO @seq_blocks (block, tasks) SELECT seq / {SEQ_BLOCK}, -count(*) FROM gone GROUP BY 1
    ), history AS (
        DELETE FROM @entries WHERE task = ANY (_ids) RETURNING task, token, kind, at, n
    ), steps AS (
        DELETE FROM @steps WHERE task = ANY (_ids)
    )
    -- These receipts are the tasks' tombstones. They keep a resend from storing a task again, and from being
    -- told that its outcome was refused.
    INSERT INTO @receipts (wake_at, key, value)
    SELECT DISTINCT ON (key) _now + {RESEND_WINDOW}, key, value FROM (
        SELECT @stored_receipt(id, origin), '', 0 FROM gone WHERE created_at > _since
        UNION ALL SELECT 'ended:' || id || ':' || token, 'completed', 0 FROM gone
        WHERE token IS NOT NULL AND finished_at > _since
        UNION ALL SELECT 'ended:' || task || ':' || token, kind, n FROM history
        WHERE token IS NOT NULL AND at > _since
    ) tombstones(key, value, n) ORDER BY key, n DESC
    ON CONFLICT (key) DO UPDATE SET wake_at = excluded.wake_at, value = excluded.value;
    PERFORM @drop_logs(_ids), @prune_links(_ids);
END $$;

-- Deletes the locked, final task `_id`. Returns how many edges went with it, or null if something still needs
-- it.
CREATE FUNCTION @delete(_id text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _edges int;
BEGIN
    -- A child that has not been committed yet holds this lock; one that has shows in the next statement.
    PERFORM FROM @tasks WHERE id = _id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR EXISTS (SELECT FROM @children(_id))
        OR EXISTS (SELECT FROM @cancelled_leases WHERE task = _id)
    THEN
        RETURN NULL;
    END IF;
    -- A dead letter may be blocking its line.
    PERFORM @leave_lines(ARRAY[@member(@order_line(order_key), order_position, seq, id)])
    FROM @tasks WHERE id = _id AND order_position IS NOT NULL;
    IF FOUND THEN
        DELETE FROM @labels WHERE label = {BLOCKING} AND seq = (SELECT seq FROM @tasks WHERE id = _id);
    END IF;
    PERFORM @erase(ARRAY[_id]);
    DELETE FROM @edges WHERE child = _id;
    GET DIAGNOSTICS _edges = ROW_COUNT;
    RETURN _edges;
END $$;

-- Deletes the tasks `_ids`, whose retention has ended, and puts off those that are still needed. Those with
-- neither edges nor a cancelled lease go together, and the rest in turn.
CREATE FUNCTION @delete_old(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _unneeded text[];
    _budget int;
    _edges int;
    _id text;
BEGIN
    IF _ids = '{}' THEN
        RETURN;
    END IF;
    _unneeded := ARRAY(SELECT id FROM @tasks WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED);
    _unneeded := ARRAY(
        SELECT i FROM unnest(_unneeded) i
        WHERE coalesce(
            (SELECT false FROM @children(i) LIMIT 1), (SELECT false FROM @edges WHERE child = i LIMIT 1),
            (SELECT false FROM @cancelled_leases WHERE task = i), true
        )
    );
    PERFORM @erase(_unneeded);
    _budget := 2 * {BATCH_SIZE} - cardinality(_unneeded);
    FOR _id IN SELECT i FROM unnest(_ids) i WHERE i NOT IN (SELECT unnest(_unneeded)) LOOP
        _edges := @delete(_id);
        IF _edges IS NULL THEN
            UPDATE @tasks SET
                wake_at = @now() + least(greatest(@now() - finished_at, {SECOND}), 3600 * {SECOND})
            WHERE id = _id;
        END IF;
        _budget := _budget - 1 - coalesce(_edges, 0);
        EXIT WHEN _budget <= 0;
    END LOOP;
END $$;
