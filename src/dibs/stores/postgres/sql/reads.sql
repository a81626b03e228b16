-- Queries. Each sees one snapshot, and costs the same however many tasks are stored.

-- Returns a Record or null for each of the `_ids`. `_payloads` and `_results` say whether to read those.
CREATE FUNCTION @records(_ids text[], _payloads bool, _results bool) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT (SELECT @record(x, _payloads, _results) FROM @tasks x WHERE id = i) FROM unnest(_ids) i
    ));
END $$;

-- Returns the first page of what `records` would for these `_ids`, `_payloads` and `_results`.
CREATE FUNCTION @get(_ids text[], _payloads bool, _results bool) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN @records(@within(_ids, {PAGE_BYTES}, _payloads, _results), _payloads, _results);
END $$;

-- Returns a status or null for each of the `_ids`.
CREATE FUNCTION @statuses(_ids text[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT (SELECT status FROM @tasks WHERE id = i) FROM unnest(_ids) i));
END $$;

-- Returns a row for each lane and status that has tasks.
CREATE FUNCTION @lane_statuses() RETURNS TABLE (queue text, name text, status text, n bigint)
LANGUAGE sql STABLE AS $$
    SELECT c.queue, c.name, s.status, s.n FROM @lane_totals() c, unnest(
        '{waiting,queued,running,retry_scheduled,completed,dead_letter,cancelled,upstream_failed}'::text[],
        ARRAY[waiting, queued, running, retry_scheduled, completed, dead_letter, cancelled, upstream_failed]
    ) s(status, n) WHERE s.n <> 0
$$;

-- Returns what the index by_status holds for `_queue`, `_name` and `_status`. Two may collide, so a query
-- compares the texts too.
CREATE FUNCTION @status_hash(_queue text, _name text, _status text)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(_status, hashtextextended(_name, hashtext(_queue)))
$$;

-- Returns a page of the Records that match `_query`, merged from the index of each lane and status.
CREATE FUNCTION @find(_query jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _before bigint := coalesce((_query->>'before')::bigint, 9223372036854775807);
    _limit bigint := _query->'limit';
    _whole bool := NOT (_query->'slim')::bool;
BEGIN
    IF _query->>'label' IS NOT NULL THEN
        RETURN @get(@labelled(_query->>'label', _before, _limit), _payloads => _whole, _results => _whole);
    END IF;
    RETURN @get(ARRAY(
        SELECT x.id FROM @lane_statuses() f, LATERAL (
            SELECT id, seq FROM @tasks
            WHERE @status_hash(queue, name, status) = @status_hash(f.queue, f.name, f.status)
                AND queue = f.queue AND name = f.name AND status = f.status AND seq > 0 AND seq < _before
            ORDER BY seq DESC LIMIT _limit
        ) x
        WHERE coalesce(f.status = _query->>'status', true)
            AND coalesce(f.queue = _query->>'queue', true) AND coalesce(f.name = _query->>'name', true)
        ORDER BY x.seq DESC LIMIT _limit
    ), _payloads => _whole, _results => _whole);
END $$;

-- Returns the LimitStates of the first `_limit` limits whose keys sort after `_after`.
-- The index has long keys that share their first 200 characters in the order of their hashes, so all of those
-- at either end of the page are read and sorted.
CREATE FUNCTION @limit_states(_after text, _limit bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _from text := left(_after, 200);
    _to text := (
        SELECT max(CASE WHEN length(key) < 200 THEN key ELSE left(key, 200) || 'z' END) FROM (
            SELECT key FROM @limits WHERE @index_key(key) >= _from AND key > _after AND NOT unused
            ORDER BY @index_key(key) LIMIT _limit
        ) page
    );
BEGIN
    RETURN to_json(ARRAY(
        SELECT @limit_state_json(lim) FROM @limits lim
        WHERE @index_key(key) BETWEEN _from AND _to AND key > _after AND NOT unused ORDER BY key LIMIT _limit
    ));
END $$;

-- Returns the Shares of the first `_limit` fair keys that sort after `_after`. It works as `limit_states`.
CREATE FUNCTION @shares_after(_after text, _limit bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _from text := left(_after, 200);
    _to text := (
        SELECT max(CASE WHEN length(key) < 200 THEN key ELSE left(key, 200) || 'z' END) FROM (
            SELECT key FROM @shares WHERE @index_key(key) >= _from AND key > _after
            ORDER BY @index_key(key) LIMIT _limit
        ) page
    );
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(key, weight) FROM @shares
        WHERE @index_key(key) BETWEEN _from AND _to AND key > _after ORDER BY key LIMIT _limit
    ));
END $$;

-- Returns `Detail.ahead` for the ready task `_id`. Its own group counts, however many others its queue has.
CREATE FUNCTION @ahead(_id text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM @tasks t, LATERAL (
            SELECT t.name, t.group_id, t.fair
            UNION (SELECT name, group_id, fair FROM @heads WHERE queue = t.queue LIMIT {BACKLOG_HEADS})
        ) g, LATERAL (
            SELECT FROM @tasks WHERE queue = t.queue AND name = g.name AND group_id = g.group_id
                AND place = 'ready' AND (-priority, run_at, seq) < (
                    -t.priority,
                    CASE WHEN g.fair IS NOT DISTINCT FROM t.fair THEN t.run_at ELSE -9223372036854775807 END,
                    t.seq
                )
            LIMIT 1000
        ) x WHERE t.id = _id LIMIT 1000
    ) ahead);
END $$;

-- Returns the Detail of the task `_id`, or null. With `_slim` it leaves out the payload, the result and the
-- steps, and without `_history` the history.
CREATE FUNCTION @detail(_id text, _slim bool, _history bool) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_build_object(
        'now', @now(), 'record', @record(t, NOT _slim, NOT _slim),
        'entries', e.items, 'more_entries', e.next_start, 'steps', s.items, 'more_steps', s.next_start,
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
            SELECT state FROM jsonb_array_elements(@all_limits(t.limits, t.wanted, NULL)) r, LATERAL (
                SELECT @limit_state_json(lim) AS state FROM @limits lim
                WHERE @index_key(key) = @index_key(r->>0) AND NOT unused LIMIT 1
            ) defined
        ),
        'blocker', @blocker(_id), 'paused', EXISTS (SELECT FROM @paused(t.queue, t.name)),
        'ahead', CASE WHEN t.place = 'ready' THEN @ahead(t.id) ELSE 0 END,
        'waits_at', (
            SELECT waits_at FROM @heads
            WHERE t.place = 'ready' AND queue = t.queue AND name = t.name AND group_id = t.group_id LIMIT 1
        )
    ) FROM @tasks t, @history_page(CASE WHEN _history THEN _id END, 0) e,
        @steps_page(CASE WHEN NOT _slim THEN _id END, '', {PAGE_ROWS}) s
    WHERE t.id = _id);
END $$;

-- Returns the lanes and due times of tasks that are ready or in a backlog, among which is each lane's oldest.
-- The first task of each priority in a group is one probe of the index. contract.py explains BACKLOG_HEADS
-- and BACKLOG_WINDOW.
CREATE FUNCTION @oldest_ready() RETURNS TABLE (queue text, name text, due bigint) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE firsts AS (
        (
            SELECT queue, name, group_id, -priority AS rank, run_at FROM @tasks WHERE place = 'ready'
            ORDER BY 1, 2, 3, 4, 5 LIMIT 1
        ) UNION ALL SELECT x.* FROM firsts f, LATERAL (
            SELECT queue, name, group_id, -priority, run_at FROM @tasks
            WHERE place = 'ready'
                AND (queue, name, group_id, -priority) > (f.queue, f.name, f.group_id, f.rank)
            ORDER BY 1, 2, 3, 4, 5 LIMIT 1
        ) x
    ), seen AS (
        (SELECT queue, name, run_at FROM firsts LIMIT {BACKLOG_HEADS})
        UNION ALL (SELECT queue, name, run_at FROM @tasks WHERE gate IS NOT NULL LIMIT {BACKLOG_HEADS})
    )
    SELECT * FROM seen
    UNION ALL SELECT x.queue, x.name, x.run_at FROM @lane_statuses() l, LATERAL (
        SELECT queue, name, place, run_at FROM @tasks
        WHERE @status_hash(queue, name, status) = @status_hash(l.queue, l.name, l.status)
            AND queue = l.queue AND name = l.name AND status = l.status AND seq > 0
        ORDER BY seq LIMIT {BACKLOG_WINDOW}
    ) x
    WHERE (SELECT count(*) FROM seen) >= {BACKLOG_HEADS} AND l.status IN ('queued', 'retry_scheduled')
        AND x.place IN ('ready', 'backlog')
$$;

-- Returns the QueueCounts.
CREATE FUNCTION @queue_counts() RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object(
        'now', @now(), 'fence', @last_fence(),
        'pauses', ARRAY(SELECT json_build_array(queue, name) FROM @pauses),
        'lanes', ARRAY(
            SELECT json_build_object(
                'queue', queue, 'name', name, 'oldest', min(due),
                'counts', coalesce(json_object_agg(what, n) FILTER (WHERE what !~ '^(total_|timer|$)'), '{}'),
                'delayed', coalesce(sum(n) FILTER (WHERE what = 'timer'), 0),
                'tallies', coalesce(
                    json_object_agg(replace(what, 'total_', ''), n) FILTER (WHERE what ~ '^total_'), '{}'
                )
            ) FROM (
                SELECT queue, name, what, n::bigint, NULL::bigint AS due
                FROM @lane_totals() c,
                    jsonb_each_text(jsonb_strip_nulls(to_jsonb(c)) - '{queue,name}'::text[]) e(what, n)
                WHERE n <> '0'
                UNION ALL SELECT queue, name, '', 0, NULL FROM @lane_counts
                UNION ALL SELECT queue, name, '', 0, due FROM @oldest_ready()
                -- Timers that have run out while no worker was there to promote them.
                UNION ALL SELECT queue, name, 'timer', -1, wake_at FROM @tasks
                WHERE place = 'timer' AND wake_at BETWEEN @lower_bound('wake') AND @now()
            ) f GROUP BY queue, name
        )
    );
END $$;
