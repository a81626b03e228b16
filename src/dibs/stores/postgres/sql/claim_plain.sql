-- The fast claim. While the first groups have no fair key and no limits, tasks simply go by priority and age,
-- and one statement finds them.

-- Returns `c` with the tasks that it took for `_claim_request` and its subscription `sub`, or null if it
-- leaves the claim to `claim_in_turn`.
CREATE FUNCTION @claim_plain(_claim_request jsonb, sub @subscription, c @claimed) RETURNS @claimed
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _head_count int := 8;
    _task_count int := c.room; -- It grows while other claims are taking the first tasks.
    _heads @heads[];
    _last @heads; -- the last head that was read, if there may be more
    _groups @head_change[];
    _best tid[];
    _unsuited bool;
    _done text;
    got record;
BEGIN
    IF sub.reviews_due THEN
        RETURN NULL;
    END IF;
    LOOP
        _heads := @open_heads(sub, @first_gap(), _head_count);
        IF cardinality(_heads) = 0 OR c.room = 0 THEN
            RETURN c;
        END IF;
        _last := _heads[_head_count];
        -- Only the tasks up to the last head are sure to come before those of the groups that were not read.
        WITH groups AS MATERIALIZED (SELECT DISTINCT queue, name, group_id FROM unnest(_heads))
        SELECT coalesce(array_agg(ctid), '{}'),
            bool_or(wake_at <= _now) OR EXISTS (SELECT FROM groups WHERE group_id <> 0),
            ARRAY(SELECT (queue, name, group_id, NULL, NULL)::@head_change FROM groups)
        INTO _best, _unsuited, _groups FROM (
            SELECT x.ctid, x.wake_at FROM groups g, LATERAL (
                SELECT ctid, priority, run_at, seq, wake_at FROM @tasks
                WHERE queue = g.queue AND name = g.name AND group_id = 0 AND place = 'ready'
                    AND (-priority, run_at, seq) <= (
                        coalesce(_last.rank, 9223372036854775807), coalesce(_last.run_at, 0),
                        coalesce(_last.seq, 0)
                    )
                ORDER BY -priority, run_at, seq LIMIT _task_count
            ) x WHERE g.group_id = 0 ORDER BY -x.priority, x.run_at, x.seq LIMIT _task_count
        ) best;
        IF _unsuited OR _head_count > _task_count + {BATCH_SIZE} THEN
            RETURN NULL;
        ELSIF _last.rank IS NOT NULL THEN
            IF cardinality(_best) < _task_count THEN
                -- Read as many heads as would give enough tasks at this rate.
                _head_count := greatest(
                    _head_count * 3 / 2,
                    _head_count * _task_count / greatest(cardinality(_best), _head_count) + 1
                );
                CONTINUE;
            ELSIF (@open_heads(sub, @gap(_last.rank, 1, 1), 1))[1].rank = _last.rank THEN
                RETURN NULL; -- Fair keys share the turns at that priority.
            END IF;
        END IF;
        got := @lock_ready(_best, c.room, c.bytes_left);
        EXIT WHEN got.filled OR cardinality(_best) < _task_count;
        _task_count := 2 * _task_count;
    END LOOP;

    IF NOT got.filled AND cardinality(got.addresses) < cardinality(_best) THEN
        SELECT id INTO c.busy_task FROM @tasks WHERE ctid = ANY (_best) AND ctid <> ALL (got.addresses);
        c.more := NOT FOUND; -- It has changed since it was read.
    END IF;
    IF sub.has_cursors THEN
        _done := @pass_turn_to_no_key(sub, got.addresses);
    END IF;
    c.bytes_left := got._bytes_left;
    c := @take(_claim_request, sub, got.addresses, c);
    -- A head may lag behind its tasks. The only one is in no other's way, so it stays until a claim finds
    -- its group empty.
    IF cardinality(_heads) > 1 OR c.ids = '{}' THEN
        _done := @write_heads(_groups, _may_have_grown => false);
    END IF;
    RETURN c;
END $$;

-- Locks those of the tasks at `_addresses` that are free and still ready, in order, until it has `_room` of
-- them or their payloads reach `_bytes_left`. Returns their addresses, the bytes that are left, and whether
-- it met one of those bounds.
CREATE FUNCTION @lock_ready(
    _addresses tid[], _room int, INOUT _bytes_left bigint, OUT addresses tid[], OUT filled bool
) LANGUAGE plpgsql AS $$
DECLARE
    _sizes int[];
    _size bigint;
BEGIN
    -- If a task is edited just before it is locked, older servers lock its new version without comparing the
    -- address again. That version may be in another queue. They do repeat a call of `tideq`.
    SELECT coalesce(array_agg(ctid), '{}'), array_agg(size), coalesce(sum(size), 0)
    INTO addresses, _sizes, _size FROM (
        SELECT x.* FROM unnest(_addresses) a, LATERAL (
            SELECT ctid, octet_length(payload) AS size FROM @tasks
            WHERE ctid = a AND tideq(ctid, a) AND place || '' = 'ready' FOR NO KEY UPDATE SKIP LOCKED
        ) x LIMIT _room
    ) free;
    IF _size >= _bytes_left AND _size > 0 THEN
        SELECT addresses[:n] INTO addresses
        FROM (SELECT n, sum(size) OVER (ORDER BY n) FROM unnest(_sizes) WITH ORDINALITY u(size, n)) sums
        WHERE sum >= _bytes_left ORDER BY n LIMIT 1;
    END IF;
    _bytes_left := _bytes_left - _size;
    filled := cardinality(addresses) = _room OR _bytes_left <= 0;
END $$;
