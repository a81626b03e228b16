-- The end of a limit's review, once a claim has written its heads: the room that is left, the backlog, and
-- when to look again. `choose_tasks` does the rest of the review, which is to open the first waiter.

-- Ends the review of the limit `lim`, which has a free slot. `_first` is its first waiter, or null. Returns
-- the limit to save, and whether this has opened a waiter or let a task out of the backlog.
CREATE FUNCTION @end_review(INOUT lim @limits, _first @claim_group, OUT opened bool) LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _cost float8 := _first.tasks[1].costs[array_position(_first.limit_keys, lim.key)];
    _waiters int := (SELECT count(*) FROM @waiters(lim.key, @first_gap(), 2));
    _opens_at bigint := CASE WHEN _cost IS NOT NULL THEN @opens_at(lim, _cost, _now) END;
    got record;
BEGIN
    opened := false;
    lim.has_waiters := _waiters > 0;
    -- The first waiter's workers may go away while it holds others back.
    lim.review_at := least(
        nullif(_opens_at, _now),
        CASE WHEN _waiters + lim.has_backlog::int > (_cost IS NOT NULL)::int AND lim.has_waiters
            THEN _now + {ASKED_LATELY}
        END
    );
    IF _opens_at = _now AND _waiters > 1 AND @has_slots(lim, 2) THEN
        got := @open_more_waiters(lim, _first, _cost);
        opened := got.opened;
        lim.review_at := least(lim.review_at, got.again_at);
    END IF;
    IF lim.has_backlog THEN
        got := @release_backlog(lim);
        opened := opened OR got.opened;
        lim.has_backlog := got.remains;
        lim.review_at := least(lim.review_at, got.again_at);
    END IF;
END $$;

-- Opens closed waiters of the limit `lim` while there is room for them beside its first waiter, `_first`,
-- which costs `_first_cost`. It takes one group of each fair key in turn. Returns whether it opened any, and
-- when there will be room for the first that it left closed.
CREATE FUNCTION @open_more_waiters(
    lim @limits, _first @claim_group, _first_cost float8, OUT opened bool, OUT again_at bigint
) LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _from @head_entry := @gap((_first.entry).rank, (_first.entry).fair_hash, 1);
    _most int := least(CASE WHEN lim.concurrency > 0 THEN lim.concurrency - lim.used - 1 END, {BATCH_SIZE});
    _need float8 := _first_cost;
    _changes @head_change[] := '{}';
    _cost float8;
    _done text;
    h record;
BEGIN
    FOR h IN
        SELECT queue, name, group_id FROM (
            SELECT * FROM @waiters(lim.key, _from, _most + 32)
            UNION SELECT * FROM @waiters(lim.key, @first_gap(), _most + 32)
        ) near WHERE closed
        ORDER BY rank, row_number() OVER (PARTITION BY rank, fair_hash ORDER BY run_at, seq),
            fair_hash <= _from.fair_hash, fair_hash
        LIMIT _most
    LOOP
        IF lim.rate > 0 THEN
            _cost := (SELECT @cost_at(t, lim.key) FROM @first_ready(h.queue, h.name, h.group_id) t);
            CONTINUE WHEN _cost IS NULL OR @exceeds_burst(lim, _cost);
            IF @opens_for_both_at(lim, _need, _cost, _now) IS DISTINCT FROM _now THEN
                -- If it lacks room only because of those just opened, their starts bring the next review.
                again_at := nullif(@opens_for_both_at(lim, _first_cost, _cost, _now), _now);
                EXIT;
            END IF;
            _need := _need + _cost;
        END IF;
        _changes := _changes || (h.queue, h.name, h.group_id, lim.key, false)::@head_change;
    END LOOP;
    opened := _changes <> '{}';
    IF opened THEN
        _done := @write_heads(_changes, _may_have_grown => false);
    END IF;
END $$;

-- Returns the first `_count` tasks in the backlog of the limit `_key`.
CREATE FUNCTION @backlog(_key text, _count bigint) RETURNS SETOF @tasks LANGUAGE sql STABLE AS $$
    SELECT * FROM @tasks WHERE gate IS NOT NULL AND @index_key(gate) = @index_key(_key)
    ORDER BY -priority, run_at, seq LIMIT _count
$$;

-- Lets tasks out of the backlog of the limit `lim`: one batch of those that no longer cost more than its
-- burst, or else the best one if it can have the whole bucket. Returns whether it let any out, whether any
-- remain, and when to look at those again.
CREATE FUNCTION @release_backlog(lim @limits, OUT opened bool, OUT remains bool, OUT again_at bigint)
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _full_at bigint := CASE WHEN NOT lim.has_waiters THEN @opens_at(lim, lim.burst, _now) END;
    _ids text[] := ARRAY(
        SELECT id FROM @backlog(lim.key, {BATCH_SIZE}) t WHERE NOT @exceeds_burst(lim, @cost_at(t, lim.key))
    );
BEGIN
    IF _ids = '{}' AND _full_at = _now THEN
        _ids := ARRAY(SELECT id FROM @backlog(lim.key, 1));
    END IF;
    opened := _ids <> '{}';
    IF opened THEN
        _ids := @try_lock_tasks(_ids);
        UPDATE @tasks SET place = 'ready', gate = NULL WHERE id = ANY (_ids) AND place || '' = 'backlog';
        PERFORM @write_heads(
            array_agg(DISTINCT (queue, name, group_id, NULL, false)::@head_change), _may_have_grown => true
        ), @notify() FROM @tasks WHERE id = ANY (_ids);
    END IF;
    remains := EXISTS (SELECT FROM @backlog(lim.key, 1));
    again_at := CASE WHEN NOT remains THEN NULL WHEN opened THEN _now ELSE _full_at END;
END $$;
