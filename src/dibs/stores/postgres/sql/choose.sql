-- The order in which a claim starts tasks, by the rules in docs/internals/scheduling.md. The claim decides
-- one task at a time, in memory, and claim.sql then writes all the decisions together.

-- Returns what is to become of the next task of the group `g`, which is first in turn among the open groups:
-- 'start', or else 'wait' or 'backlog' and the number of the limit. `_limits`, `_indexes`, `_groups` and
-- `_firsts` are those of `choose_tasks`.
CREATE FUNCTION @ask_limits(
    g @claim_group, _limits @limits[], _indexes @head_index[], _groups @claim_group[], _firsts int[],
    OUT action text, OUT at_limit int
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now bigint := @now();
    _costs float8[] := g.tasks[1].costs;
    _has_room bool;
    lim @limits;
    rival @claim_group;
BEGIN
    FOR i IN 1 .. cardinality(g.limits) LOOP
        at_limit := g.limits[i];
        lim := _limits[at_limit];
        _has_room := @opens_at(lim, _costs[i], _now) = _now;
        IF @exceeds_burst(lim, _costs[i]) AND (_has_room IS NOT TRUE OR _firsts[at_limit] IS NOT NULL) THEN
            action := 'backlog';
            RETURN;
        ELSIF _has_room AND _firsts[at_limit] <> (g.entry).number THEN
            rival := _groups[_firsts[at_limit]];
            IF @goes_before(_indexes[at_limit].cursors, rival.entry, g.entry) THEN
                _has_room := NOT rival.wanted AND _now = @opens_for_both_at(
                    lim, rival.tasks[1].costs[array_position(rival.limits, at_limit)], _costs[i], _now
                );
            END IF;
        END IF;
        IF _has_room IS NOT TRUE THEN
            action := 'wait';
            RETURN;
        END IF;
    END LOOP;
    action := 'start';
END $$;

-- Returns what is to become of the group `g`, which is first in turn among the waiters of the limit number
-- `_reviewed` of `_limits`. If it is the first waiter, that is 'open' or 'stay'. If it should block nobody,
-- that is 'free', or 'wait' or 'backlog' and the number of the limit.
CREATE FUNCTION @review_waiter(
    g @claim_group, _reviewed int, _limits @limits[], OUT action text, OUT at_limit int
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now bigint := @now();
    _costs float8[] := g.tasks[1].costs;
    _cost float8 := _costs[array_position(g.limits, _reviewed)];
    lim @limits := _limits[_reviewed];
    _opens_at bigint := @opens_at(lim, _cost, _now);
BEGIN
    at_limit := _reviewed;
    IF NOT g.wanted AND NOT @is_served(g.queue, g.name) THEN
        action := 'free';
        RETURN;
    ELSIF @exceeds_burst(lim, _cost) THEN
        action := 'backlog';
        RETURN;
    END IF;
    FOR i IN 1 .. cardinality(g.limits) LOOP
        at_limit := g.limits[i];
        CONTINUE WHEN at_limit = _reviewed;
        lim := _limits[at_limit];
        IF coalesce(@opens_at(lim, _costs[i], _now) > _opens_at, true) THEN
            action := 'wait';
            RETURN;
        END IF;
    END LOOP;
    action := CASE WHEN _opens_at = _now THEN 'open' ELSE 'stay' END;
END $$;

-- Chooses and locks up to `_room` tasks for the subscription `sub`, or fewer once their payloads reach
-- `_bytes_left`. It starts from the subscription's `_cursors`, and first reviews the locked `_limits`.
-- Returns those three as it leaves them, with every limit that it has locked, and its decisions.
--
-- It works on copies of the indexes of heads (see head_index.sql): one of the open groups, and one of each
-- limit's waiters. Each time round, the loop takes the first group of one index. While `_reviews` lists a
-- limit, that is the limit's index. Otherwise it is the open groups. The group gets one of these actions:
--
--   start    Its head is chosen, and takes from its limits.
--   wait     A limit refuses it, so it is closed and becomes a waiter there.
--   backlog  Its head costs more than a limit's burst, and leaves the group for that limit's backlog.
--   expire   Its head has expired, and leaves the group to be cancelled.
--   open     It is the limit's first waiter and there is room for it, so it is opened.
--   stay     It is the limit's first waiter, but there is no room yet.
--   free     It is a waiter that no worker is asking for, so it stops waiting and blocks nobody.
--   (null)   Its entry was out of date, or one of its limits has to be reviewed first.
--
-- The five sections of the loop are not functions, since each would copy the arrays that it changes, once for
-- every task.
CREATE FUNCTION @choose_tasks(
    sub @subscription, _room int, INOUT _bytes_left bigint, INOUT _cursors bigint[], INOUT _limits @limits[],
    OUT starts tid[], OUT expired tid[], OUT backlog tid[],
    OUT gates text[], -- the key of the limit for each task in `backlog`
    OUT visited @claim_group[],
    OUT first_waiters @claim_group[], -- for each limit
    OUT busy_limit text, -- one that it passed over because another call holds it
    OUT gave_up bool -- It has passed over too many groups and tasks.
) LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _keys text[] := '{}'; -- of `_limits`, whose positions are their numbers
    _indexes @head_index[]; -- at 0 the open groups, and at a limit's number its waiters
    _firsts int[]; -- for each limit, the number of its first waiter
    _reviews int[] := '{}'; -- the limits whose first waiter has yet to be found
    _groups @claim_group[] := '{}';
    _numbers int[] := '{}'; -- of the groups that have been visited
    _hashes bigint[] := '{}'; -- of the same groups, since one may be read through several heads
    _passed int := 0; -- how many groups and tasks it has passed over
    _any_waiters bool := cardinality(_limits) > 0; -- whether any of `_limits` may have some
    _reviewed int; -- the limit that is being reviewed, or 0 if it looks for a task to start
    _hash bigint;
    _key text;
    _action text;
    _at int; -- the number of a limit
    _in_open bool;
    _in_waiters int;
    e @head_entry; -- the entry whose turn it is
    g @claim_group; -- its group
    t @candidate; -- that group's first task
    lim @limits;
    got record;
BEGIN
    starts := '{}';
    gave_up := false;
    IF cardinality(_limits) > 0 THEN
        SELECT indexes, groups INTO _indexes, _groups FROM @waiter_indexes(sub, _limits);
        SELECT array_agg(key), array_agg(ordinality) INTO _keys, _reviews
        FROM unnest(_limits) WITH ORDINALITY;
    END IF;
    -- Under a light load, the first read finds all the open groups.
    _indexes[0] := (ARRAY[@gap((@first_gap()).rank, 0, 4 + least(_room, 12))], _cursors);
    LOOP
        -- 1. Find the group whose turn it is. A limit with no free slot has nothing to review.
        _reviewed := coalesce(_reviews[1], 0);
        EXIT WHEN _reviewed = 0 AND (cardinality(starts) >= _room OR _bytes_left <= 0);
        gave_up := _passed >= {BATCH_SIZE} + 2 * cardinality(starts);
        EXIT WHEN gave_up;
        e := CASE WHEN _reviewed = 0 OR @has_slots(_limits[_reviewed], 1)
            THEN @first_in_turn(_indexes[_reviewed])
        END;
        IF e.number IS NULL THEN
            EXIT WHEN _reviewed = 0;
            _firsts[_reviewed] := NULL;
            _reviews := _reviews[2:];
            CONTINUE;
        ELSIF e.number < 0 THEN -- The turn falls among heads that have not been read yet.
            got := @read_gap(sub, _keys[_reviewed], e, cardinality(_groups), _indexes[_reviewed]);
            _indexes[_reviewed] := got._index;
            FOREACH g IN ARRAY got._groups LOOP
                _groups := _groups || g;
            END LOOP;
            CONTINUE;
        END IF;
        g := _groups[e.number];

        -- 2. On the first visit, lock its limits. `g.limits` stays null, and the entry is dropped, if the
        -- group was visited through another head or if another call holds one of its limits.
        IF g.limits IS NULL THEN
            _hash := hashtextextended(g.queue, hashtextextended(g.name, g.group_id));
            g.limits := CASE WHEN array_position(_hashes, _hash) IS NULL THEN '{}'::int[] END;
            FOREACH _key IN ARRAY coalesce(g.limit_keys, '{}') LOOP
                EXIT WHEN g.limits IS NULL;
                _at := array_position(_keys, _key);
                IF _at IS NULL THEN
                    lim := @try_lock_limit(_key);
                    IF lim.key IS NULL THEN
                        busy_limit := _key;
                        _passed := _passed + 10; -- Most other groups may be waiting for the same limit.
                        g.limits := NULL;
                        EXIT;
                    END IF;
                    _limits := _limits || lim;
                    _keys := _keys || _key;
                    _at := cardinality(_keys);
                    _indexes[_at] := ('{}', lim.cursors);
                    IF lim.has_waiters THEN
                        _any_waiters := true;
                        _indexes[_at].entries := ARRAY[@first_gap()];
                        _reviews := _reviews || _at;
                    END IF;
                END IF;
                g.limits := g.limits || _at;
            END LOOP;
            IF g.limits IS NULL THEN
                _indexes[_reviewed].entries := @replace_entry(_indexes[_reviewed].entries, e, NULL);
                _passed := _passed + 1;
                CONTINUE;
            END IF;
            _hashes := _hashes || _hash;
            _numbers := _numbers || e.number;
            g.in_open := _reviewed = 0;
            g.in_waiters := nullif(_reviewed, 0);
            -- Its second task is read straight away, unless the limit fills or other keys use up the room.
            g.read_size := CASE WHEN (e.fair_hash = 0 OR cardinality(_groups) < least(_room, 16))
                AND @has_slots(_limits[g.limits[1]], 2) IS NOT FALSE THEN 2 ELSE 1
            END;
        END IF;

        -- 3. Decide. A head may be out of date, so the group must first prove to be at its entry.
        _action := NULL;
        IF _reviewed = 0 THEN
            FOREACH _at IN ARRAY g.limits LOOP
                _action := CASE WHEN NOT @has_slots(_limits[_at], 1) THEN 'wait' END;
                EXIT WHEN _action = 'wait';
            END LOOP;
        END IF;
        IF _action IS NULL AND g.tasks[1] IS NULL AND g.read_size > 0 THEN
            g.read_size := greatest(1, least(g.read_size, _room - cardinality(starts)));
            g.tasks := @read_tasks(g, _any_waiters AND g.limits <> '{}');
            g.read_size := CASE WHEN cardinality(g.tasks) < g.read_size THEN 0 ELSE 2 * g.read_size END;
        END IF;
        t := g.tasks[1];
        IF _action IS NULL AND t.seq = e.seq AND t.run_at = e.run_at AND t.rank = e.rank
            AND _reviewed = coalesce(_reviews[1], 0)
        THEN
            IF t.expired THEN
                _action := 'expire';
            ELSIF g.limits = '{}' THEN
                _action := 'start';
            ELSE
                got := CASE WHEN _reviewed = 0 THEN @ask_limits(g, _limits, _indexes, _groups, _firsts)
                    ELSE @review_waiter(g, _reviewed, _limits)
                END;
                _action := got.action;
                _at := got.at_limit;
            END IF;
        END IF;

        -- 4. Act, in memory only.
        IF _action = 'start' THEN
            starts := starts || t.address;
            _bytes_left := _bytes_left - t.size;
            -- The turn moves on among the fair keys: for the subscription, and below at each limit, unless
            -- the task has started ahead of that limit's first waiter.
            IF e.fair_hash <> 0 OR _cursors <> '{}' THEN
                _cursors := @after_start(_cursors, e);
                _indexes[0].cursors := _cursors;
            END IF;
            FOR i IN 1 .. cardinality(g.limits) LOOP
                _at := g.limits[i];
                lim := @spend(_limits[_at], t.costs[i], _now);
                IF (e.fair_hash <> 0 OR lim.cursors <> '{}') AND (
                    _firsts[_at] IS NULL OR NOT @goes_before(lim.cursors, _groups[_firsts[_at]].entry, e)
                ) THEN
                    lim.cursors := @after_start(lim.cursors, e);
                    _indexes[_at].cursors := lim.cursors;
                END IF;
                _limits[_at] := lim;
                -- A waiter that has taken the last slot of its only limit would be closed at its next turn.
                IF g.waits_at = lim.key AND cardinality(g.limits) = 1 AND NOT @has_slots(lim, 1) THEN
                    g.closed := true;
                END IF;
                IF _firsts[_at] IS NOT NULL THEN
                    _reviews := _reviews || _at;
                END IF;
            END LOOP;
        ELSIF _action IN ('open', 'stay') THEN
            g.closed := g.closed AND _action = 'stay';
            _firsts[_reviewed] := e.number;
            _reviews := _reviews[2:];
        ELSIF _action IS NOT NULL THEN
            _passed := _passed + 1;
            CASE _action
                WHEN 'wait' THEN
                    g.waits_at := _keys[_at];
                    g.closed := true;
                    _limits[_at].has_waiters := true;
                WHEN 'free' THEN
                    g.waits_at := NULL;
                    g.closed := false;
                WHEN 'expire' THEN
                    expired := expired || t.address;
                WHEN 'backlog' THEN
                    backlog := backlog || t.address;
                    gates := gates || _keys[_at];
                    _limits[_at].has_backlog := true;
            END CASE;
        END IF;
        IF _action IN ('start', 'expire', 'backlog') THEN
            g.tasks := g.tasks[2:];
            t := g.tasks[1];
        END IF;

        -- 5. Put its entry where it now belongs. Until its next task has been read, the old position serves.
        IF t.seq IS NOT NULL THEN
            g.entry := (t.rank, e.fair_hash, t.run_at, t.seq, e.number, e.weight);
        ELSIF g.read_size = 0 THEN -- It has no task left that this claim can lock.
            g.entry := NULL;
            g.waits_at := NULL;
            g.closed := false;
            _passed := _passed + (_action IS NULL)::int;
        END IF;
        _in_open := g.wanted AND NOT g.closed AND (g.entry).seq IS NOT NULL;
        _in_waiters := CASE WHEN g.waits_at IS NOT NULL THEN array_position(_keys, g.waits_at) END;
        IF _in_open <> g.in_open OR _in_open AND g.entry <> e THEN
            _indexes[0].entries := @replace_entry(
                _indexes[0].entries, CASE WHEN g.in_open THEN e END, CASE WHEN _in_open THEN g.entry END
            );
        END IF;
        -- A change among a limit's waiters may change which is first, so that limit is reviewed again.
        IF _in_waiters IS DISTINCT FROM g.in_waiters OR _in_waiters > 0 AND g.entry <> e THEN
            FOREACH _at IN ARRAY ARRAY[g.in_waiters, nullif(_in_waiters, g.in_waiters)] LOOP
                CONTINUE WHEN _at IS NULL;
                _indexes[_at].entries := @replace_entry(
                    _indexes[_at].entries, CASE WHEN _at = g.in_waiters THEN e END,
                    CASE WHEN _at = _in_waiters THEN g.entry END
                );
                IF _at <> ALL (_reviews) THEN
                    _reviews := _reviews || _at;
                END IF;
            END LOOP;
        ELSIF _action IN ('expire', 'backlog') AND _in_waiters > 0 AND _in_waiters <> ALL (_reviews) THEN
            _reviews := _reviews || _in_waiters;
        END IF;
        g.in_open := _in_open;
        g.in_waiters := _in_waiters;
        _groups[e.number] := g;
    END LOOP;

    -- Report how the groups and the limits now stand, for `claim_in_turn` to write.
    visited := '{}';
    FOREACH _at IN ARRAY _numbers LOOP
        visited := visited || _groups[_at];
    END LOOP;
    FOR i IN 1 .. cardinality(_keys) LOOP
        first_waiters[i] := _groups[_firsts[i]];
    END LOOP;
END $$;
