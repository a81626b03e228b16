-- The fast claim. While the first groups have no fair key and no limits, tasks simply go by priority and age.
--
-- The allow-lists of core/fast_paths.py do not choose it, because it leaves out no work for any task. It only
-- makes the same choice as choose.sql sooner, and `take` starts the tasks either way. An option that holds a
-- task back keeps it from being ready, and one that changes the order of starts has to change its `group_id`.

-- Returns `c` with the tasks that it took for `_claim_request` and its subscription `sub`, or null if it
-- leaves the claim to `claim_in_turn`.
CREATE FUNCTION @claim_plain(_claim_request jsonb, sub @subscription, c @claimed) RETURNS @claimed
LANGUAGE plpgsql AS $$
DECLARE
    _heads @heads[] := @open_heads(sub, @first_gap(), 8);
    _one_lane bool := cardinality(_heads) < 8;
    _done text;
    best record;
    h @heads;
    got @locked_tasks;
BEGIN
    IF cardinality(_heads) = 0 OR c.room = 0 THEN
        RETURN c;
    END IF;
    FOREACH h IN ARRAY _heads LOOP
        IF h.group_id <> 0 THEN
            RETURN NULL;
        END IF;
        _one_lane := _one_lane AND h.name = _heads[1].name AND h.queue = _heads[1].queue;
    END LOOP;
    IF _one_lane THEN
        got := @lock_first(_heads[1], c.room);
    ELSE
        best := @lock_best(sub, c.room, _heads);
        got := best.got;
        _heads := best._heads;
    END IF;
    IF got.unsuited THEN
        RETURN NULL;
    ELSIF got.addresses IS NOT NULL THEN
        IF got.size >= c.bytes_left THEN
            got.addresses := @first_bytes(got.addresses, c.bytes_left);
        END IF;
        IF sub.has_cursors THEN
            _done := @pass_turn_to_no_key(sub, got.addresses);
        END IF;
        c.bytes_left := c.bytes_left - got.size;
        c := @take(_claim_request, sub, got.addresses, c);
    END IF;
    IF c.room > 0 AND c.bytes_left > 0 AND got.may_have_passed THEN
        FOREACH h IN ARRAY _heads LOOP
            SELECT id INTO c.busy_task FROM @tasks
            WHERE queue = h.queue AND name = h.name AND group_id = 0 AND place = 'ready'
                AND (-priority, run_at, seq) >= (h.rank, h.run_at, h.seq)
            ORDER BY -priority, run_at, seq LIMIT 1;
            EXIT WHEN FOUND;
        END LOOP;
    END IF;
    -- A few heads that lag behind their tasks are in nobody's way. They are moved once in 128 starts, and
    -- deleted once their groups have been empty for a while.
    IF cardinality(_heads) >= 8 OR (CASE WHEN got.addresses IS NULL THEN abs(@now() - h.run_at) > {SECOND}
        ELSE currval('@fence') % 128 < cardinality(got.addresses)
    END) THEN
        _done := @write_heads(ARRAY(
            SELECT DISTINCT (queue, name, group_id, NULL, NULL)::@head_change FROM unnest(_heads)
        ), _may_have_grown => false);
    END IF;
    RETURN c;
END $$;

-- Locks and returns the first `_room` free tasks at or after the head `h`. Starting there passes over the
-- dead index entries of the tasks that were taken before.
CREATE FUNCTION @lock_first(h @heads, _room int) RETURNS @locked_tasks LANGUAGE plpgsql AS $$
DECLARE
    got @locked_tasks;
BEGIN
    SELECT array_agg(ctid), sum(size), min(wake_at) <= @now(), true INTO got FROM (
        SELECT ctid, octet_length(payload) AS size, wake_at FROM @tasks
        WHERE queue = h.queue AND name = h.name AND group_id = 0 AND place = 'ready'
            AND (-priority, run_at, seq) >= (h.rank, h.run_at, h.seq)
        ORDER BY -priority, run_at, seq LIMIT _room FOR NO KEY UPDATE SKIP LOCKED
    ) free;
    RETURN got;
END $$;

-- Locks and returns the best `_room` free tasks of all the lanes of the subscription `sub`, given its first
-- `_heads`. It reads further heads if it needs them, and returns those too.
CREATE FUNCTION @lock_best(sub @subscription, _room int, INOUT _heads @heads[], OUT got @locked_tasks)
LANGUAGE plpgsql AS $$
DECLARE
    _head_count int := 8;
    _task_count int := _room; -- It grows while other claims are taking the first tasks.
    _last @heads; -- the last head that was read, if there may be more
    _best tid[];
BEGIN
    LOOP
        _last := _heads[_head_count];
        -- Only the tasks up to the last head are sure to come before those of the groups that were not read.
        _best := ARRAY(
            SELECT x.ctid FROM (
                SELECT DISTINCT ON (queue, name) queue, name, rank, run_at, seq FROM unnest(_heads)
                ORDER BY queue, name, rank, run_at, seq
            ) h, LATERAL (
                SELECT ctid, priority, run_at, seq FROM @tasks
                WHERE queue = h.queue AND name = h.name AND group_id = 0 AND place = 'ready'
                    AND (-priority, run_at, seq) >= (h.rank, h.run_at, h.seq)
                    AND (-priority, run_at, seq) <= (
                        coalesce(_last.rank, 9223372036854775807), coalesce(_last.run_at, 0),
                        coalesce(_last.seq, 0)
                    )
                ORDER BY -priority, run_at, seq LIMIT _task_count
            ) x ORDER BY -x.priority, x.run_at, x.seq LIMIT _task_count
        );
        IF _last.rank IS NOT NULL AND cardinality(_best) < _task_count THEN
            -- Read as many heads as would give enough tasks at this rate.
            _head_count := greatest(
                _head_count * 3 / 2, _head_count * _task_count / greatest(cardinality(_best), _head_count) + 1
            );
        ELSE
            IF _last.rank IS NOT NULL THEN
                -- Fair keys would share the turns at that priority.
                EXIT WHEN (@open_heads(sub, @gap(_last.rank, 1, 1), 1))[1].rank = _last.rank;
            END IF;
            -- If a task is edited just before it is locked, older servers lock its new version without
            -- comparing the address again. That version may be in another queue. They do repeat `tideq`.
            SELECT array_agg(ctid), sum(size), min(wake_at) <= @now(), count(*) < cardinality(_best)
            INTO got FROM (
                SELECT x.* FROM unnest(_best) a, LATERAL (
                    SELECT ctid, octet_length(payload) AS size, wake_at FROM @tasks
                    WHERE ctid = a AND tideq(ctid, a) AND place || '' = 'ready' FOR NO KEY UPDATE SKIP LOCKED
                ) x LIMIT _room
            ) free;
            IF cardinality(got.addresses) = _room OR cardinality(_best) < _task_count THEN
                RETURN;
            END IF;
            _task_count := 2 * _task_count;
        END IF;
        _heads := @open_heads(sub, @first_gap(), _head_count);
        EXIT WHEN _head_count > _task_count + {BATCH_SIZE}
            OR EXISTS (SELECT FROM unnest(_heads) WHERE group_id <> 0);
    END LOOP;
    got.unsuited := true;
END $$;

-- Returns the `_addresses` up to that of the task which brings their payloads to `_bytes`.
CREATE FUNCTION @first_bytes(_addresses tid[], _bytes bigint) RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN _addresses[:(
        SELECT n FROM (
            SELECT n, sum((SELECT octet_length(payload) FROM @tasks WHERE ctid = a)) OVER (ORDER BY n)
            FROM unnest(_addresses) WITH ORDINALITY u(a, n)
        ) sums WHERE sum >= _bytes ORDER BY n LIMIT 1
    )];
END $$;
