-- Making timers due. docs/internals/scheduling.md says how a burst of them is shared out.
--
-- The index `timers` holds them by `timer_group` and then by priority, due time and seq. All those with an
-- order key are group 0, with no regard to priority.

-- Locks up to `_most` of the oldest due timers, and schedules them. Returns how many it found.
CREATE FUNCTION @promote_oldest(_most int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _ids text[];
    _ordered text[];
    _found int;
    _last record;
BEGIN
    SELECT array_agg(id) FILTER (WHERE order_key IS NULL), count(*) INTO _ids, _found FROM (
        SELECT id, order_key FROM @tasks
        WHERE place = 'timer' AND wake_at BETWEEN @lower_bound('wake') AND _now
        ORDER BY wake_at LIMIT _most FOR NO KEY UPDATE SKIP LOCKED
    ) oldest;
    -- That index has the timers of one instant in no order, so those with order keys are chosen again.
    _most := _found - coalesce(cardinality(_ids), 0);
    IF _most > 0 THEN
        _ordered := @lock_timers(0, 0, _most);
        SELECT wake_at, seq INTO _last FROM @tasks WHERE id = _ordered[cardinality(_ordered)];
        _ids := _ids || @without_overtaking(_ordered, ARRAY(
            SELECT id FROM @tasks
            WHERE place = 'timer' AND @timer_group(queue, name, group_id, order_key) = 0
                AND CASE WHEN order_key IS NULL THEN -priority ELSE 0 END = 0
                AND (wake_at, seq) <= (_last.wake_at, _last.seq)
            ORDER BY wake_at, seq
        ));
    END IF;
    PERFORM @schedule(_ids);
    RETURN _found;
END $$;

-- Locks up to `_most` of the due timers of `_group` and `_rank` that nobody else holds. Returns their ids,
-- oldest first.
CREATE FUNCTION @lock_timers(_group bigint, _rank bigint, _most int) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
BEGIN
    RETURN ARRAY(
        SELECT id FROM @tasks
        WHERE place = 'timer' AND @timer_group(queue, name, group_id, order_key) = _group
            AND CASE WHEN order_key IS NULL THEN -priority ELSE 0 END = _rank AND wake_at <= _now
        ORDER BY wake_at, seq LIMIT _most FOR NO KEY UPDATE SKIP LOCKED
    );
END $$;

-- Locks up to `_most` due timers of `_group`, from its 16 highest priorities. Returns their ids.
CREATE FUNCTION @take_timers(_group bigint, _most int) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := '{}';
    _rank bigint := -9223372036854775807;
BEGIN
    FOR i IN 1 .. 16 LOOP
        SELECT CASE WHEN order_key IS NULL THEN -priority ELSE 0 END INTO _rank FROM @tasks
        WHERE place = 'timer' AND @timer_group(queue, name, group_id, order_key) = _group
            AND CASE WHEN order_key IS NULL THEN -priority ELSE 0 END > _rank
        ORDER BY CASE WHEN order_key IS NULL THEN -priority ELSE 0 END LIMIT 1;
        EXIT WHEN NOT FOUND;
        _ids := _ids || @lock_timers(_group, _rank, _most - cardinality(_ids));
        EXIT WHEN cardinality(_ids) = _most;
    END LOOP;
    RETURN _ids;
END $$;

-- Returns up to 64 groups that have timers, starting after the last that the previous call returned.
CREATE FUNCTION @next_timer_groups() RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    _groups bigint[] := '{}';
    _group bigint := coalesce(pg_sequence_last_value('@timer_cursor'), 0);
    _next bigint;
BEGIN
    WHILE cardinality(_groups) < 64 LOOP
        SELECT @timer_group(queue, name, group_id, order_key) INTO _next FROM @tasks
        WHERE place = 'timer' AND @timer_group(queue, name, group_id, order_key) > _group
        ORDER BY 1 LIMIT 1;
        EXIT WHEN _next = ANY (_groups) OR NOT FOUND AND _group = 0;
        _group := coalesce(_next, 0);
        _groups := array_remove(_groups || _next, NULL);
    END LOOP;
    PERFORM setval('@timer_cursor', _group);
    RETURN _groups;
END $$;

-- Makes one batch of timers due.
CREATE FUNCTION @promote_timers() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _room int := {BATCH_SIZE};
    _groups bigint[];
    _group bigint;
    _share int;
    _ids text[];
    _taken text[];
BEGIN
    IF (SELECT true FROM @tasks WHERE place = 'timer' AND wake_at BETWEEN @lower_bound('wake') AND @now()
        ORDER BY wake_at OFFSET _room LIMIT 1)
    THEN
        _room := _room - @promote_oldest(_room / 2);
        _groups := @next_timer_groups();
    END IF;
    -- What a group leaves of its share goes to the others in the next round.
    WHILE _room > 0 AND _groups <> '{}' LOOP
        _share := greatest(_room / cardinality(_groups), 1);
        _ids := '{}';
        FOREACH _group IN ARRAY _groups LOOP
            _taken := @take_timers(_group, _share);
            IF cardinality(_taken) < _share THEN
                _groups := array_remove(_groups, _group);
            END IF;
            _ids := _ids || _taken;
            _room := _room - cardinality(_taken);
            EXIT WHEN _room = 0;
        END LOOP;
        PERFORM @schedule(_ids);
    END LOOP;
    IF _room > 0 THEN
        PERFORM @promote_oldest(_room);
    END IF;
END $$;
