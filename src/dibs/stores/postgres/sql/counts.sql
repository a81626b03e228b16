-- Counts. A call gathers its changes in a setting, and writes them at its end to rows that nobody else holds.

-- Adds the `_changes`, a list of objects. Each has a queue, a name, and some other fields of `lane_figures`.
CREATE FUNCTION @add_counts(_changes json) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _items text := left(substr(_changes::text, 2), -1);
    _done text;
BEGIN
    IF _items <> '' AND octet_length(
        set_config('dibs.counts', current_setting('dibs.counts') || ',' || _items, true)
    ) > 8000 THEN
        _done := @flush_counts();
    END IF;
END $$;

-- Adds `_n` to the column `_what` of the lane of `_queue` and `_name`.
CREATE FUNCTION @count(_queue text, _name text, _what text, _n bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _done text := @add_counts(json_build_array(json_build_object('queue', _queue, 'name', _name, _what, _n)));
BEGIN
END $$;

-- Adds one to the tally `_what` of the lane of the task `t`.
CREATE FUNCTION @tally(t @tasks, _what text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @count(t.queue, t.name, 'total_' || _what, 1);
END $$;

-- Returns the histogram's bucket for a run that `_took` this long.
CREATE FUNCTION @run_bucket(_took bigint) RETURNS int LANGUAGE sql IMMUTABLE AS $$
    SELECT width_bucket(_took - 1, {RUN_BUCKETS})
$$;

-- Returns one row for each lane in `_items`, a list like that of `add_counts`, with the sums of its counts.
CREATE FUNCTION @sum_by_lane(_items jsonb) RETURNS SETOF @lane_figures LANGUAGE sql STABLE AS $$
    SELECT queue, name,
        sum(waiting)::bigint, sum(queued)::bigint, sum(running)::bigint, sum(retry_scheduled)::bigint,
        sum(completed)::bigint, sum(dead_letter)::bigint, sum(cancelled)::bigint,
        sum(upstream_failed)::bigint, sum(timer)::bigint, sum(total_started)::bigint,
        sum(total_wait_time)::bigint, sum(total_completed)::bigint, sum(total_run_time)::bigint,
        sum(total_retried)::bigint, sum(total_dead_letter)::bigint, sum(total_recovered)::bigint,
        sum(total_stale)::bigint, sum(total_run_le_0)::bigint, sum(total_run_le_1)::bigint,
        sum(total_run_le_2)::bigint, sum(total_run_le_3)::bigint, sum(total_run_le_4)::bigint,
        sum(total_run_le_5)::bigint, sum(total_run_le_6)::bigint
    FROM jsonb_populate_recordset(NULL::@lane_figures, _items) GROUP BY queue, name
$$;

-- Returns the figures of every lane, as one row for each.
CREATE FUNCTION @lane_totals() RETURNS SETOF @lane_figures LANGUAGE sql STABLE AS $$
    SELECT queue, name,
        sum(waiting)::bigint, sum(queued)::bigint, sum(running)::bigint, sum(retry_scheduled)::bigint,
        sum(completed)::bigint, sum(dead_letter)::bigint, sum(cancelled)::bigint,
        sum(upstream_failed)::bigint, sum(timer)::bigint, sum(total_started)::bigint,
        sum(total_wait_time)::bigint, sum(total_completed)::bigint, sum(total_run_time)::bigint,
        sum(total_retried)::bigint, sum(total_dead_letter)::bigint, sum(total_recovered)::bigint,
        sum(total_stale)::bigint, sum(total_run_le_0)::bigint, sum(total_run_le_1)::bigint,
        sum(total_run_le_2)::bigint, sum(total_run_le_3)::bigint, sum(total_run_le_4)::bigint,
        sum(total_run_le_5)::bigint, sum(total_run_le_6)::bigint
    FROM @lane_counts GROUP BY queue, name
$$;

-- Writes the changes that `add_counts` has gathered.
CREATE FUNCTION @flush_counts() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _gathered text := current_setting('dibs.counts');
    -- At a stricter isolation level, updating a shared row would fail the caller's transaction.
    _unmerged bool := current_setting('transaction_isolation') <> 'read committed';
    _items jsonb;
    _changes @lane_figures[];
    _addresses tid[];
BEGIN
    IF _gathered = '' THEN
        RETURN;
    END IF;
    _items := '[' || substr(_gathered, 2) || ']' || set_config('dibs.counts', '', true);
    -- Setting up the sums would be a fifth of the cost of a small call.
    IF _items->1 IS NULL THEN
        _changes := ARRAY[jsonb_populate_record(NULL::@lane_figures, _items->0)];
    ELSE
        _changes := ARRAY(SELECT c FROM @sum_by_lane(_items) c);
    END IF;
    -- Of equal entries, reading the index backwards gives the newest version first, however many are dead.
    -- The planner would drop that order after a test for equality.
    _addresses := ARRAY(
        SELECT (
            SELECT ctid FROM @lane_counts x
            WHERE NOT _unmerged AND NOT x.unmerged AND x.queue = (c).queue
                AND x.name BETWEEN (c).name AND (c).name
            ORDER BY x.name DESC LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
        ) FROM (SELECT unnest(_changes) AS c) lanes
    );
    -- Only a later statement is sure to see the versions that were locked.
    UPDATE @lane_counts x SET
        waiting = @plus(x.waiting, c.waiting), queued = @plus(x.queued, c.queued),
        running = @plus(x.running, c.running), retry_scheduled = @plus(x.retry_scheduled, c.retry_scheduled),
        completed = @plus(x.completed, c.completed), dead_letter = @plus(x.dead_letter, c.dead_letter),
        cancelled = @plus(x.cancelled, c.cancelled),
        upstream_failed = @plus(x.upstream_failed, c.upstream_failed), timer = @plus(x.timer, c.timer),
        total_started = @plus(x.total_started, c.total_started),
        total_wait_time = @plus(x.total_wait_time, c.total_wait_time),
        total_completed = @plus(x.total_completed, c.total_completed),
        total_run_time = @plus(x.total_run_time, c.total_run_time),
        total_retried = @plus(x.total_retried, c.total_retried),
        total_dead_letter = @plus(x.total_dead_letter, c.total_dead_letter),
        total_recovered = @plus(x.total_recovered, c.total_recovered),
        total_stale = @plus(x.total_stale, c.total_stale),
        total_run_le_0 = @plus(x.total_run_le_0, c.total_run_le_0),
        total_run_le_1 = @plus(x.total_run_le_1, c.total_run_le_1),
        total_run_le_2 = @plus(x.total_run_le_2, c.total_run_le_2),
        total_run_le_3 = @plus(x.total_run_le_3, c.total_run_le_3),
        total_run_le_4 = @plus(x.total_run_le_4, c.total_run_le_4),
        total_run_le_5 = @plus(x.total_run_le_5, c.total_run_le_5),
        total_run_le_6 = @plus(x.total_run_le_6, c.total_run_le_6)
    FROM unnest(_changes, _addresses) c WHERE x.ctid = c.unnest;
    IF array_position(_addresses, NULL) IS NOT NULL THEN
        INSERT INTO @lane_counts (
            queue, name, waiting, queued, running, retry_scheduled, completed, dead_letter, cancelled,
            upstream_failed, timer, total_started, total_wait_time, total_completed, total_run_time,
            total_retried, total_dead_letter, total_recovered, total_stale, total_run_le_0, total_run_le_1,
            total_run_le_2, total_run_le_3, total_run_le_4, total_run_le_5, total_run_le_6, unmerged
        ) SELECT (c).*, _unmerged FROM (SELECT unnest(_changes) AS c, unnest(_addresses) AS address) lanes
        WHERE address IS NULL;
    END IF;
END $$;

-- Returns the sum of the counts `_a` and `_b`, in which null stands for zero.
CREATE FUNCTION @plus(_a bigint, _b bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(_a + _b, _a, _b)
$$;

-- Adds one batch of the unmerged rows to the shared ones.
CREATE FUNCTION @merge_counts() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _changes json;
BEGIN
    IF EXISTS (SELECT FROM @lane_counts WHERE unmerged) THEN
        WITH gone AS (
            DELETE FROM @lane_counts WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM @lane_counts WHERE unmerged LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
            )) RETURNING *
        ) SELECT json_strip_nulls(json_agg(gone)) INTO _changes FROM gone;
        PERFORM @add_counts(_changes), @flush_counts();
    END IF;
END $$;
