-- Queries. Each sees one snapshot, and costs the same however many tasks are stored.

CREATE FUNCTION @records(_ids text[], _slim bool) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT (SELECT @record(x, _slim) FROM @tasks x WHERE id = i) FROM unnest(_ids) i));
END $$;

CREATE FUNCTION @figures() RETURNS TABLE (queue text, name text, what text, n numeric)
LANGUAGE sql STABLE AS $$
    SELECT c.queue, c.name, c.what, sum(c.n) FROM @counts c GROUP BY 1, 2, 3 HAVING sum(c.n) <> 0
$$;

-- Two may collide, so a query compares the texts too.
CREATE FUNCTION @shelf(_queue text, _name text, _status text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(_status, hashtextextended(_name, hashtext(_queue)))
$$;

CREATE FUNCTION @find(_query jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _before bigint := coalesce((_query->>'before')::bigint, 9223372036854775807);
    _limit bigint := _query->'limit';
BEGIN
    RETURN @records(ARRAY(
        SELECT x.id FROM @figures() f, LATERAL (
            SELECT id, seq FROM @tasks
            WHERE @shelf(queue, name, status) = @shelf(f.queue, f.name, f.what)
                AND queue = f.queue AND name = f.name AND status = f.what AND seq > 0 AND seq < _before
            ORDER BY seq DESC LIMIT _limit
        ) x
        WHERE f.what NOT LIKE '+%' AND coalesce(f.what = _query->>'status', true)
            AND coalesce(f.queue = _query->>'queue', true) AND coalesce(f.name = _query->>'name', true)
        ORDER BY x.seq DESC LIMIT _limit
    ), (_query->'slim')::bool);
END $$;

CREATE FUNCTION @dump(_after bigint, _limit bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ids text[] := ARRAY(
        SELECT x.id FROM @figures() f, LATERAL (
            SELECT id, seq FROM @tasks
            WHERE @shelf(queue, name, status) = @shelf(f.queue, f.name, f.what)
                AND queue = f.queue AND name = f.name AND status = f.what AND seq > 0 AND seq > _after
            ORDER BY seq LIMIT _limit
        ) x WHERE f.what NOT LIKE '+%' ORDER BY x.seq LIMIT _limit
    );
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_object(
            'record', (SELECT @record(x, false) FROM @tasks x WHERE id = i), 'entries', @entries_of(i),
            'steps', @steps_of(i), 'gathered', @gathered(i)
        ) FROM unnest(_ids) i
    ));
END $$;

CREATE FUNCTION @entries_of(_id text) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT json_build_array(at, kind, @base64(data), attempt, worker, started_at, token)
        FROM @entries WHERE task = _id ORDER BY n
    );
END $$;

CREATE FUNCTION @steps_of(_id text) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT @step_json(s) FROM @steps s WHERE task = _id ORDER BY at, name);
END $$;

CREATE FUNCTION @key_values_of(_kind text) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT json_build_object('name', name, 'value', @base64(value), 'version', version, 'at', at)
        FROM @key_values WHERE kind = _kind AND wake_at > @now() ORDER BY name
    );
END $$;

CREATE FUNCTION @limit_states(_after text, _limit bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT @limit_state_json(g) FROM @limits g WHERE key > _after ORDER BY key LIMIT _limit));
END $$;

CREATE FUNCTION @detail(_id text) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    t @tasks;
BEGIN
    SELECT * INTO t FROM @tasks WHERE id = _id;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN json_build_object(
        'now', @now(), 'record', @record(t, false), 'entries', @entries_of(_id), 'steps', @steps_of(_id),
        'parents', ARRAY(
            SELECT json_build_array(x.id, x.name, x.status)
            FROM unnest(t.parents || @gathered(_id)) WITH ORDINALITY u(parent, n),
                LATERAL (SELECT id, name, status FROM @tasks WHERE id = u.parent LIMIT 1) x
            ORDER BY array_position('{failed,open,ok}', @edge_state(x.status)), n LIMIT 100
        ),
        'dependents', ARRAY(
            SELECT (SELECT json_build_array(id, name, status) FROM @tasks WHERE id = c.child)
            FROM @children(_id) c LIMIT 100
        ),
        'limit_states', ARRAY(
            SELECT @limit_state_json(g) FROM jsonb_array_elements(t.limits) r,
                LATERAL (SELECT * FROM @limits WHERE key = r->>0 LIMIT 1) g
        ),
        'paused', EXISTS (SELECT FROM @paused(t.queue, t.name)),
        'ahead', (SELECT count(*) FROM (
            SELECT FROM (SELECT DISTINCT name FROM @lanes WHERE queue = t.queue AND t.place = 'ready') l,
            LATERAL (
                SELECT FROM @tasks WHERE queue = t.queue AND name = l.name AND place = 'ready'
                    AND (-priority, run_at, seq) < (-t.priority, t.run_at, t.seq)
                LIMIT 1000
            ) x LIMIT 1000
        ) ahead)
    );
END $$;

-- The earliest due time among the heads of the lane's 16 highest priorities.
CREATE FUNCTION @oldest(_queue text, _name text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _rank bigint := -9223372036854775807;
    _due bigint;
    _oldest bigint;
BEGIN
    FOR i IN 1 .. 16 LOOP
        SELECT -priority, run_at INTO _rank, _due FROM @tasks
        WHERE queue = _queue AND name = _name AND place = 'ready' AND -priority > _rank
        ORDER BY -priority, run_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        _oldest := least(_oldest, _due);
    END LOOP;
    RETURN _oldest;
END $$;

CREATE FUNCTION @queue_counts() RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object(
        'now', @now(), 'fence', @last_fence(),
        'pauses', ARRAY(SELECT json_build_array(queue, name) FROM @pauses),
        'lanes', ARRAY(
            SELECT json_build_object(
                'queue', queue, 'name', name, 'oldest', least(@oldest(queue, name), min(due)),
                'counts', coalesce(json_object_agg(what, n) FILTER (WHERE what !~ '^(\+|timer|$)'), '{}'),
                'delayed', coalesce(sum(n) FILTER (WHERE what = 'timer'), 0),
                'tallies', coalesce(json_object_agg(substr(what, 2), n) FILTER (WHERE what LIKE '+%'), '{}')
            ) FROM (
                SELECT *, NULL::bigint AS due FROM @figures()
                UNION ALL SELECT queue, name, '', 0, NULL FROM @lanes
                -- Timers that have run out while no worker was there to promote them.
                UNION ALL SELECT queue, name, 'timer', -1, wake_at FROM @tasks
                WHERE place = 'timer' AND wake_at <= @now()
            ) f GROUP BY queue, name
        )
    );
END $$;
