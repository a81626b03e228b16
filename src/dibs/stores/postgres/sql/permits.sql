-- Permits: the slots and tokens that a running task takes from limits for one of its steps. A Permit is
-- [step, rules, cost]. A task's row has the one that it wants, or a list of those that it holds.

-- Returns the rules of the list of `_permits`, or null if that is null.
CREATE FUNCTION @permit_rules(_permits jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_path_query_array(_permits, 'strict $[*][1][*]')
$$;

-- Returns the rules of every limit that a task uses: its own `_limits`, and those of the permit `_wanted` or
-- of its `_permits`. It is null if all three are.
CREATE FUNCTION @all_limits(_limits jsonb, _wanted jsonb, _permits jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _wanted IS NULL AND _permits IS NULL THEN _limits
        ELSE coalesce(_limits, '[]') || coalesce(_wanted->1, @permit_rules(_permits))
    END
$$;

-- Returns the distinct keys of the limits that the `_writes` may change. A correction creates no limit.
CREATE FUNCTION @permit_keys(_writes jsonb[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT k FROM unnest(_writes) w, LATERAL (
            SELECT r->>0 FROM jsonb_array_elements(@permit_rules(w->'acquire')) r
            UNION ALL SELECT r->>0 FROM @tasks, jsonb_array_elements(permits) p, jsonb_array_elements(p->1) r
            WHERE id = w->>'task_id' AND w->'release' ? (p->>0)
            UNION ALL SELECT (
                SELECT key FROM @limits
                WHERE @index_key(key) = @index_key(c->>0) AND NOT unused
                    AND generation >= @lower_bound('limit')
            ) FROM jsonb_array_elements(w->'corrections') c
        ) keys(k) WHERE k IS NOT NULL
    );
END $$;

-- Returns when the limit `lim` may have room for a permit of `_cost`, for a task of `_priority`: now, later,
-- or null if that depends on other tasks.
CREATE FUNCTION @permit_opens_at(lim @limits, _cost float8, _priority bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF lim.has_waiters THEN
        IF (SELECT rank FROM @waiters(lim.key, @first_gap(), 1)) <= -_priority THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN @opens_at(lim, _cost, @now());
END $$;

-- Does the corrections, releases and requests of the `_writes`, whose tasks are locked. It works in memory,
-- and writes each limit and task once. Returns `Written.permits` by task.
CREATE FUNCTION @apply_permits(_writes jsonb[]) RETURNS jsonb LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now bigint := @now();
    _keys text[] := @permit_keys(_writes);
    _limits @limits[] := @lock_limits(_keys);
    _ids text[];
    _all_held jsonb[];
    _all_answers jsonb[];
    _held jsonb;
    _answers jsonb;
    _permit jsonb;
    _cost float8;
    _opens_at bigint;
    _one_opens_at bigint;
    _at int;
    lim @limits;
    t record;
BEGIN
    FOR t IN
        SELECT w, x.* FROM unnest(_writes) w,
            LATERAL (SELECT id, priority, permits FROM @tasks WHERE id = w->>'task_id' OFFSET 0) x
    LOOP
        FOR i IN 0 .. coalesce(jsonb_array_length(t.w->'corrections'), 0) - 1 LOOP
            _at := array_position(_keys, t.w->'corrections'->i->>0);
            lim := _limits[_at];
            CONTINUE WHEN _at IS NULL OR lim.rate = 0;
            lim.tokens := least(lim.burst, @level(lim, _now) - (t.w->'corrections'->i->1)::float8);
            lim.at := greatest(lim.at, _now);
            lim.review_at := @review_now(lim, _now);
            _limits[_at] := lim;
        END LOOP;

        _held := coalesce(t.permits, '[]');
        FOR i IN REVERSE jsonb_array_length(_held) - 1 .. 0 LOOP
            CONTINUE WHEN t.w->'release' ? (_held->i->>0) IS NOT TRUE;
            FOR j IN 0 .. jsonb_array_length(_held->i->1) - 1 LOOP
                _at := array_position(_keys, _held->i->1->j->>0);
                lim := _limits[_at];
                lim.used := lim.used - 1;
                lim.users := lim.users - 1;
                IF lim.concurrency > 0 THEN
                    lim.review_at := @review_now(lim, _now);
                END IF;
                _limits[_at] := lim;
            END LOOP;
            _held := _held - i;
        END LOOP;

        _answers := '[]';
        FOR i IN 0 .. coalesce(jsonb_array_length(t.w->'acquire'), 0) - 1 LOOP
            _permit := t.w->'acquire'->i;
            _cost := _permit->2;
            _opens_at := _now;
            IF NOT jsonb_path_query_array(_held, 'strict $[*][0]') ? (_permit->>0) THEN
                FOR j IN 0 .. jsonb_array_length(_permit->1) - 1 LOOP
                    _at := array_position(_keys, _permit->1->j->>0);
                    _limits[_at] := @declare(_limits[_at], _permit->1->j, _now);
                    _one_opens_at := @permit_opens_at(_limits[_at], _cost, t.priority);
                    _opens_at := CASE WHEN _opens_at + _one_opens_at IS NOT NULL
                        THEN greatest(_opens_at, _one_opens_at)
                    END;
                END LOOP;
                IF _opens_at = _now THEN
                    FOR j IN 0 .. jsonb_array_length(_permit->1) - 1 LOOP
                        _at := array_position(_keys, _permit->1->j->>0);
                        lim := @spend(_limits[_at], _cost, _now);
                        lim.users := lim.users + 1;
                        _limits[_at] := lim;
                    END LOOP;
                    _held := _held || jsonb_build_array(_permit);
                END IF;
            END IF;
            _answers := _answers || jsonb_build_array(CASE WHEN _opens_at = _now THEN 0 ELSE _opens_at END);
        END LOOP;
        _ids := _ids || t.id;
        _all_held := array_append(_all_held, nullif(_held, '[]'));
        _all_answers := array_append(_all_answers, _answers);
    END LOOP;
    UPDATE @tasks x SET permits = u.held FROM unnest(_ids, _all_held) u(id, held)
    WHERE x.id = u.id AND x.permits IS DISTINCT FROM u.held;
    PERFORM @save_limits(_limits);
    RETURN (
        SELECT jsonb_object_agg(id, answers) FROM unnest(_ids, _all_answers) u(id, answers)
        WHERE answers <> '[]'
    );
END $$;
