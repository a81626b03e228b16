-- The transitions that every operation is made of. Each moves a set of tasks, which the caller has locked,
-- and keeps their counts, groups, limits and lines up to date.

-- Returns the item for `add_counts` that counts `_n` more tasks in `_status` and `_place`, in the lane of
-- `_queue` and `_name`.
CREATE FUNCTION @counted(_queue text, _name text, _status text, _place text, _n bigint) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'queue', _queue, 'name', _name, _status, _n, 'timer', CASE WHEN _place = 'timer' THEN _n ELSE 0 END
    )
$$;

-- Returns a row if the task `_id` must be parked: a cancelled run of it, or of a task with its unique string
-- `_uniq`, may not have stopped. Only a `_replayed` task can have such a run of its own.
CREATE FUNCTION @parked(_id text, _uniq text, _replayed bool) RETURNS TABLE (parked bool)
LANGUAGE sql STABLE AS $$
    SELECT true FROM @cancelled_leases WHERE _replayed AND task = _id
    UNION ALL SELECT true FROM @cancelled_leases
    WHERE _uniq IS NOT NULL AND uniq IS NOT NULL AND @index_key(uniq) = @index_key(_uniq)
    LIMIT 1
$$;

-- Puts the tasks `_ids` where their due times, their lines and any cancelled leases say. A waiting one is
-- queued first. None is due before `_not_before`. They join their order lines by due time and seq, or
-- `_by_seq` alone. With `_edges_closed`, their counts of open edges are cleared in the same write.
CREATE FUNCTION @schedule(
    _ids text[], _not_before bigint = NULL, _by_seq bool = false, _edges_closed bool = false
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _rows tid[];
    _keys text[];
    _waiters text[];
    _done text;
    c record;
BEGIN
    IF coalesce(_ids, '{}') = '{}' THEN
        RETURN;
    END IF;
    -- What holds a task back may be ending in another call, which has not seen this task. Its key is locked,
    -- and the next statement looks again.
    SELECT array_agg(ctid), array_agg(id) FILTER (WHERE wait IS NOT NULL),
        array_agg(@order_line(order_key))
            FILTER (WHERE order_key IS NOT NULL AND order_position IS NULL AND run_at <= _now)
        || array_agg(@debounce_line(name, debounce)) FILTER (WHERE debounce IS NOT NULL AND run_at <= _now
            AND (SELECT true FROM @ahead_in(@debounce_line(x.name, x.debounce), x.debounce_position, x.id)))
        || array_agg('unique ' || uniq)
            FILTER (WHERE uniq IS NOT NULL AND (SELECT parked FROM @parked(x.id, x.uniq, false)))
    INTO _rows, _waiters, _keys FROM @tasks x WHERE id = ANY (_ids);
    PERFORM @lock_keys(_keys), @end_waits(_waiters);
    WITH was AS MATERIALIZED (
        SELECT x.ctid AS address, id, seq, status, place, order_position, due, @order_line(order_key) AS line,
            CASE
                WHEN greatest(due, _not_before) > _now THEN 'timer'
                -- It has become due before its admission, and must not overtake older timers.
                WHEN place = 'arriving' AND status = 'queued' AND run_at > created_at THEN 'timer'
                WHEN (replayed OR uniq IS NOT NULL) AND (SELECT parked FROM @parked(x.id, x.uniq, x.replayed))
                    THEN 'parked'
                WHEN debounce IS NOT NULL AND (
                    SELECT true FROM @ahead_in(@debounce_line(x.name, x.debounce), x.debounce_position, x.id)
                ) THEN 'behind'
            END AS held
        FROM @tasks x, greatest(run_at, CASE WHEN status = 'waiting' THEN _now END) due
        WHERE x.ctid = ANY (_rows)
    ), joining AS MATERIALIZED (
        SELECT *, coalesce((SELECT line_position FROM @last_in(was.line)), 0) AS last_position,
            row_number() OVER (PARTITION BY line ORDER BY CASE WHEN NOT _by_seq THEN due END, seq) AS n
        FROM was WHERE held IS NULL AND line IS NOT NULL AND order_position IS NULL
    ), joined AS (
        INSERT INTO @lines (line_position, seq, line, task)
        SELECT last_position + n, seq, line, id FROM joining
    ), placed AS MATERIALIZED (
        SELECT address, status, place, due, last_position + n AS order_position, CASE
            WHEN n > 1 OR (SELECT true FROM @first_in(joining.line)) THEN 'behind' ELSE 'ready'
        END AS new_place FROM joining
        UNION ALL SELECT address, status, place, due, order_position, coalesce(held, CASE
            WHEN line IS NOT NULL AND (SELECT true FROM @ahead_in(was.line, was.order_position, was.id))
            THEN 'behind' ELSE 'ready'
        END) FROM was WHERE held IS NOT NULL OR line IS NULL OR order_position IS NOT NULL
    ), moved AS (
        UPDATE @tasks x SET
            status = replace(p.status, 'waiting', 'queued'), place = p.new_place, run_at = p.due, gate = NULL,
            order_position = p.order_position, awaits = CASE WHEN p.status <> 'waiting' THEN x.awaits END,
            open_edges = CASE WHEN _edges_closed THEN 0 ELSE x.open_edges END, wait = NULL,
            wake_at = CASE
                WHEN p.new_place = 'timer' THEN greatest(p.due, _not_before)
                WHEN x.claims = 0 THEN p.due + x.expires
            END
        FROM placed p WHERE x.ctid = p.address
        RETURNING x.queue, x.name, x.group_id, p.status AS old_status, p.place AS old_place, x.status,
            x.place, x.priority, x.run_at, x.wake_at
    )
    SELECT (
        SELECT json_agg(@counted(queue, name, status, place, n)) FROM (
            SELECT queue, name, v.status, v.place, sum(v.n) AS n FROM moved m,
                LATERAL (VALUES (old_status, old_place, -1), (m.status, m.place, 1)) v(status, place, n)
            WHERE old_status <> m.status OR 'timer' IN (old_place, m.place) GROUP BY 1, 2, 3, 4
        ) sums
    ) AS counts, min(-priority) AS rank, min(run_at) AS run_at, min(wake_at) AS wake_at,
        array_agg((queue, name, group_id)::@group_key) FILTER (WHERE 'ready' IN (old_place, place)) AS groups
    INTO c FROM moved;
    _done := concat(@add_counts(c.counts), @allow_wake_at(c.wake_at), @notify());
    _done := @refresh_heads(c.groups, c.rank, c.run_at);
END $$;

-- Gives the tasks `_ids` a final `_status` other than completed. Each gets its item of `_errors` and, unless
-- it is cancelled, of `_stopped_by`. If they were running, the caller frees their slots.
CREATE FUNCTION @finish(_ids text[], _status text, _errors bytea[], _stopped_by text[] = NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _counts json;
    _groups @group_key[];
    _limits jsonb[];
    _members @line_member[];
BEGIN
    IF coalesce(_ids, '{}') = '{}' THEN
        RETURN;
    END IF;
    WITH was AS MATERIALIZED (
        SELECT u.error, u.stopped_by, x.*
        FROM unnest(_ids, _errors, _stopped_by) u(id, error, stopped_by), LATERAL (
            SELECT ctid AS address, id, seq, queue, name, group_id, status, place,
                @all_limits(limits, wanted, permits) AS limits,
                _status = 'dead_letter' AND order_position IS NOT NULL AND NOT order_skips_dead AS blocks,
                _status = 'cancelled' AND place = 'leased' AS keeps_lease,
                @member(@order_line(order_key), order_position, seq, id) AS in_order,
                @member(@debounce_line(name, debounce), debounce_position, seq, id) AS in_debounce
            FROM @tasks WHERE id = u.id OFFSET 0
        ) x
    ), finished AS (
        UPDATE @tasks x SET
            status = _status, place = 'final', finished_at = _now, gate = NULL, awaits = NULL, token = NULL,
            wake_at = CASE WHEN NOT blocks THEN _now + coalesce(x.keep, {KEEP_FAILED}) END, error = was.error,
            stopped_by = CASE WHEN _status = 'cancelled' THEN x.stopped_by ELSE was.stopped_by END,
            order_position = CASE WHEN blocks THEN x.order_position END, debounce_position = NULL,
            wait = NULL,
            wanted = NULL, permits = NULL,
            group_id = CASE WHEN x.wanted IS NULL THEN x.group_id ELSE @group_id(x.fair, x.limits) END
        FROM was WHERE x.ctid = was.address
    ), labelled AS (
        INSERT INTO @labels (seq, label, task) SELECT seq, {BLOCKING}, id FROM was WHERE blocks
    )
    SELECT (
        SELECT json_agg(item) FROM (
            SELECT queue, name, status, place, count(*) AS n FROM was GROUP BY 1, 2, 3, 4
        ) sums, unnest(ARRAY[@counted(queue, name, status, place, -n), json_build_object(
            'queue', queue, 'name', name, _status, n, 'total_dead_letter', n * (_status = 'dead_letter')::int
        )]) item
    ), array_agg((queue, name, group_id)::@group_key) FILTER (WHERE place = 'ready'),
        array_agg(limits) FILTER (WHERE limits->0 IS NOT NULL),
        array_agg(in_order) FILTER (WHERE NOT keeps_lease AND NOT blocks)
            || array_agg(in_debounce) FILTER (WHERE NOT keeps_lease)
    INTO _counts, _groups, _limits, _members FROM was;
    PERFORM @add_counts(_counts), @refresh_heads(_groups), @leave_limits(NULL, _limits),
        @leave_lines(_members), @end_waits(_ids), @mark(_ids), @notify_readers();
    IF _status = 'dead_letter' THEN
        PERFORM @enqueue_hooks(_ids);
    END IF;
END $$;

-- Cancels the tasks `_ids` with `_error` and an entry of `_kind`. The lease of a running one lives on, and
-- takes over its slots and its positions.
CREATE FUNCTION @cancel_all(_ids text[], _kind text, _error bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(_ids, '{}') = '{}' THEN
        RETURN;
    END IF;
    PERFORM @add_entry(id, _kind, _error) FROM unnest(_ids) id;
    INSERT INTO @cancelled_leases
        (lease, wake_at, task, token, uniq, limits, order_position, debounce_position)
    SELECT lease, wake_at, id, token, uniq, @all_limits(limits, NULL, permits), order_position,
        debounce_position
    FROM @tasks WHERE id = ANY (_ids) AND place || '' = 'leased';
    IF FOUND THEN
        PERFORM @lock_keys('{cancels}'), @notify();
        UPDATE @meta SET cancels = cancels + 1;
    END IF;
    PERFORM @finish(_ids, 'cancelled', array_fill(_error, ARRAY[cardinality(_ids)]));
END $$;

-- Ends the cancelled leases of the tasks `_ids`. That frees their slots and positions, and the tasks that are
-- parked behind them.
CREATE FUNCTION @end_cancelled_runs(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _uniques text[];
    _limits jsonb[];
    _members @line_member[];
BEGIN
    WITH ended AS (DELETE FROM @cancelled_leases WHERE task = ANY (_ids) RETURNING *)
    SELECT array_agg(e.uniq), array_agg(e.limits),
        array_agg(@member(@order_line(x.order_key), e.order_position, x.seq, e.task))
            || array_agg(@member(@debounce_line(x.name, x.debounce), e.debounce_position, x.seq, e.task))
    INTO _uniques, _limits, _members
    FROM ended e, LATERAL (SELECT order_key, name, debounce, seq FROM @tasks WHERE id = e.task OFFSET 0) x;
    PERFORM @lock_keys(ARRAY(SELECT 'unique ' || u FROM unnest(_uniques) u)), @leave_limits(_limits, NULL);
    _ids := _ids || ARRAY(SELECT @holder(u) FROM unnest(_uniques) u);
    PERFORM @lock_tasks(ARRAY(SELECT id FROM @tasks WHERE id = ANY (_ids) AND place || '' = 'parked'));
    PERFORM @leave_lines(
        _members, ARRAY(SELECT id FROM @tasks WHERE id = ANY (_ids) AND place || '' = 'parked')
    );
END $$;
