-- Groups and their heads. docs/internals/scheduling.md says what they are for.
--
-- Nobody waits for a row of `heads`, and yet no group loses its head, because of three rules:
-- 1. A row says only that its group may have a ready task at that position or later. Claims read the tasks,
--    and start there, past the dead index entries of those that were taken before.
-- 2. A call that makes a task ready also locks a row that is at or before it, or adds one. So a group can
--    have several rows for a while.
-- 3. A call moves or deletes only the rows that it has locked, and looks at the tasks after locking them.

-- Returns the keys of the limits that the task `t` must pass, for itself or a permit, or null if none.
CREATE FUNCTION @limit_keys(t @tasks) RETURNS TABLE (keys text[]) LANGUAGE sql STABLE AS $$
    SELECT (SELECT array_agg(r->>0) FROM jsonb_array_elements(@all_limits(t.limits, t.wanted, NULL)) r)
$$;

-- Returns what the task `t` costs at the limit `_key`.
CREATE FUNCTION @cost_at(t @tasks, _key text) RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN jsonb_path_query_array(t.wanted, 'strict $[1][*][0]') ? _key
        THEN (t.wanted->2)::float8 ELSE t.cost
    END
$$;

-- Returns one row with a position that is at or before every ready task of the group `_group_id` in the lane
-- of `_queue` and `_name`. It has nulls if the group has no head.
CREATE FUNCTION @group_start(_queue text, _name text, _group_id bigint)
RETURNS TABLE (rank bigint, run_at bigint, seq bigint) LANGUAGE sql STABLE AS $$
    SELECT min(rank), min(run_at), min(seq) FROM @heads
    WHERE queue = _queue AND name = _name AND group_id = _group_id AND generation >= @lower_bound('head')
$$;

-- Returns the first ready task of the group `_group_id` in the lane of `_queue` and `_name`.
CREATE FUNCTION @first_ready(_queue text, _name text, _group_id bigint) RETURNS SETOF @tasks
LANGUAGE sql STABLE AS $$
    SELECT t.* FROM @group_start(_queue, _name, _group_id) s, LATERAL (
        SELECT * FROM @tasks
        WHERE queue = _queue AND name = _name AND group_id = _group_id AND place = 'ready'
            AND (-priority, run_at, seq) >= (s.rank, s.run_at, s.seq)
        ORDER BY -priority, run_at, seq LIMIT 1
    ) t
$$;

-- Brings the heads of the groups in `_changes` up to date. If others hold all of a group's rows, it adds one
-- when `_may_have_grown` or when the change says where the group waits. No task that they have gained is
-- before `_rank` and `_run_at`. Returns the keys of the limits at which a waiter now has another head.
CREATE FUNCTION @write_heads(
    _changes @head_change[], _may_have_grown bool, _rank bigint = -9223372036854775807, _run_at bigint = 0
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    _locked @locked_head[];
    _limit_keys text[];
    _opened bool;
    _done text;
BEGIN
    -- Where rows disagree the group is open, which is always safe: the next claim closes it again.
    _locked := ARRAY(
        SELECT (
            c.queue, c.name, c.group_id, CASE WHEN c.closed IS NULL THEN h.waits_at ELSE c.waits_at END,
            coalesce(c.closed, h.closed, false), h.addresses, h.closed, h.seq,
            least(h.rank, CASE WHEN _may_have_grown OR h.rank IS NULL THEN _rank END),
            least(h.run_at, CASE WHEN _may_have_grown OR h.rank IS NULL THEN _run_at END),
            CASE WHEN _may_have_grown THEN 0 ELSE coalesce(h.seq, 0) END
        )::@locked_head
        FROM unnest(_changes) c, LATERAL (
            SELECT array_agg(ctid) AS addresses, max(waits_at) AS waits_at, bool_and(closed) AS closed,
                min(rank) AS rank, min(run_at) AS run_at, min(seq) AS seq
            FROM (
                SELECT ctid, waits_at, closed, rank, run_at, seq FROM @heads
                WHERE queue = c.queue AND name = c.name AND group_id = c.group_id
                    AND generation >= @lower_bound('head')
                LIMIT 2 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
            ) free
        ) h WHERE h.addresses IS NOT NULL OR _may_have_grown OR c.closed IS NOT NULL
    );
    WITH firsts AS MATERIALIZED (
        SELECT l.*, t.* FROM unnest(_locked) l LEFT JOIN LATERAL (
            SELECT -x.priority AS rank, x.fair_hash, x.run_at, x.seq, x.fair,
                CASE WHEN l.addresses IS NULL THEN k.keys END AS limit_keys
            FROM @tasks x, @limit_keys(x) k
            WHERE x.queue = l.queue AND x.name = l.name AND x.group_id = l.group_id AND x.place = 'ready'
                AND (-x.priority, x.run_at, x.seq) >= (l.from_rank, l.from_run_at, l.from_seq)
            ORDER BY -x.priority, x.run_at, x.seq LIMIT 1
        ) t ON true
    ), deleted AS (
        DELETE FROM @heads WHERE ctid = ANY (ARRAY(
            SELECT unnest(CASE WHEN seq IS NULL THEN addresses ELSE addresses[2:] END) FROM firsts
        ))
    ), moved AS (
        UPDATE @heads h SET rank = f.rank, run_at = f.run_at, seq = f.seq, waits_at = f.waits_at,
            closed = f.closed, generation = greatest(h.generation, @generation())
        FROM firsts f WHERE h.ctid = f.addresses[1] AND f.seq IS NOT NULL
            AND (h.seq, h.rank, h.run_at, h.waits_at, h.closed)
                IS DISTINCT FROM (f.seq, f.rank, f.run_at, f.waits_at, f.closed)
    ), added AS (
        INSERT INTO @heads (
            rank, fair_hash, run_at, seq, group_id, closed, queue, name, waits_at, fair, limit_keys,
            generation
        )
        SELECT rank, fair_hash, run_at, seq, group_id, closed, queue, name, waits_at, fair, limit_keys,
            @generation()
        FROM firsts WHERE addresses IS NULL AND seq IS NOT NULL
    )
    SELECT array_agg(waits_at) FILTER (WHERE waits_at IS NOT NULL AND seq IS DISTINCT FROM was_seq),
        bool_or(was_closed AND NOT closed AND seq IS NOT NULL)
    INTO _limit_keys, _opened FROM firsts;
    IF _opened THEN
        _done := @notify();
    END IF;
    RETURN _limit_keys;
END $$;

-- Updates the heads of the `_groups`, which tasks have entered or left outside a claim. Repeats are allowed.
-- No task that has entered is before `_rank` and `_run_at`.
CREATE FUNCTION @refresh_heads(_groups @group_key[], _rank bigint = -9223372036854775807, _run_at bigint = 0)
RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _done text;
BEGIN
    IF _groups <> '{}' THEN
        _done := @wake_limits(@write_heads(ARRAY(
            SELECT (queue, name, group_id, NULL, NULL)::@head_change FROM unnest(_groups)
            WHERE queue IS NOT NULL GROUP BY queue, name, group_id
        ), _may_have_grown => true, _rank => _rank, _run_at => _run_at));
    END IF;
END $$;

-- As `refresh_heads` with `_rank` and `_run_at`, but only adds rows. It is for `_groups` that have gained
-- tasks and have no free row, and for a caller's transaction. That may stay open for long, and a locked head
-- could not move meanwhile.
CREATE FUNCTION @add_heads(_groups @group_key[], _rank bigint, _run_at bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO @heads (rank, fair_hash, run_at, seq, group_id, queue, name, fair, limit_keys, generation)
    SELECT t.* FROM (SELECT DISTINCT * FROM unnest(_groups)) g, LATERAL (
        SELECT -priority, fair_hash, run_at, seq, group_id, queue, name, fair, k.keys, @generation()
        FROM @tasks x, @limit_keys(x) k
        WHERE queue = g.queue AND name = g.name AND group_id = g.group_id AND place = 'ready'
            AND (-priority, run_at) >= (_rank, _run_at)
        ORDER BY -priority, run_at, seq LIMIT 1
    ) t;
END $$;

-- Returns what a task with this `_cost` and `_wanted` permit costs at each of the limits with the `_keys`.
CREATE FUNCTION @costs_at(_cost float8, _wanted jsonb, _keys text[]) RETURNS float8[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t @tasks;
BEGIN
    t.cost := _cost;
    t.wanted := _wanted;
    RETURN ARRAY(SELECT @cost_at(t, k) FROM unnest(_keys) k);
END $$;

-- Locks and returns the next `g.read_size` tasks of the group `g`, passing over those that others hold.
-- With `_may_wait`, the group may also have a closed row, earlier than the one that the claim has found.
CREATE FUNCTION @read_tasks(g @claim_group, _may_wait bool) RETURNS @candidate[] LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _from @head_entry := g.entry;
    _tasks @candidate[];
BEGIN
    IF g.tasks IS NOT NULL THEN
        _from.seq := _from.seq + 1;
    ELSIF _may_wait THEN
        -- There is seldom one, and this finds that out at half the cost of `group_start`.
        PERFORM FROM @heads WHERE queue = g.queue AND name = g.name AND group_id = g.group_id
            AND generation >= @lower_bound('head')
            AND (rank + 0, run_at, seq) < (_from.rank, _from.run_at, _from.seq);
        IF FOUND THEN
            SELECT least(rank, _from.rank), least(run_at, _from.run_at), 0
            INTO _from.rank, _from.run_at, _from.seq FROM @group_start(g.queue, g.name, g.group_id);
        END IF;
    END IF;
    _tasks := ARRAY(
        SELECT (
            -priority, run_at, seq, ctid, octet_length(payload), (wake_at <= _now) IS TRUE,
            CASE WHEN wanted IS NULL THEN array_fill(cost, ARRAY[cardinality(g.limits)])
                ELSE @costs_at(cost, wanted, g.limit_keys)
            END
        )::@candidate FROM @tasks
        WHERE queue = g.queue AND name = g.name AND group_id = g.group_id AND place = 'ready'
            AND (-priority, run_at, seq) >= (_from.rank, _from.run_at, _from.seq)
        ORDER BY -priority, run_at, seq LIMIT g.read_size FOR NO KEY UPDATE SKIP LOCKED
    );
    -- The lock returns the new values of a task that has just been edited, and those may be out of order.
    FOR i IN 2 .. cardinality(_tasks) LOOP
        IF _tasks[i] < _tasks[i - 1] THEN
            RETURN ARRAY(SELECT t FROM unnest(_tasks) t ORDER BY t);
        END IF;
    END LOOP;
    RETURN _tasks;
END $$;
