-- Reads that walk a whole index, a bounded part in each call.

-- Looks through some of the ids that sort after `_start`. Returns [those that end with `_suffix`, the last
-- that it looked at if more may follow].
CREATE FUNCTION @ids_ending(_suffix text, _start text) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _count int := 40 * {BATCH_SIZE};
BEGIN
    RETURN (
        SELECT json_build_array(
            coalesce(array_agg(id) FILTER (WHERE right(id, length(_suffix)) = _suffix), '{}'),
            CASE WHEN count(*) = _count THEN max(id) END
        ) FROM (SELECT id FROM @tasks WHERE id > _start ORDER BY id LIMIT _count) page
    );
END $$;

-- Returns [now, a page of the Groups after the group `_start`, the last of them if more may follow]. A row of
-- `heads` may be out of date, so the groups are found in the index of ready tasks, one probe each.
CREATE FUNCTION @groups_after(_start text) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _after @group_key := coalesce(nullif(_start, ''), '("","",-9223372036854775808)')::@group_key;
    _groups json[] := '{}';
    _counted int := 0;
    g record;
BEGIN
    WHILE cardinality(_groups) < {BATCH_SIZE} AND _counted < 20 * {GROUP_COUNT} LOOP
        SELECT t.*, (
            SELECT count(*) FROM (
                SELECT FROM @tasks
                WHERE queue = t.queue AND name = t.name AND group_id = t.group_id AND place = 'ready'
                ORDER BY -priority LIMIT {GROUP_COUNT}
            ) counted
        ) AS ready, (
            SELECT max(waits_at || '') FROM @heads
            WHERE queue = t.queue AND name = t.name AND group_id = t.group_id
        ) AS waits_at INTO g FROM (
            SELECT queue, name, group_id, fair, run_at FROM @tasks
            WHERE place = 'ready' AND (queue, name, group_id) > (_after.queue, _after.name, _after.group_id)
            ORDER BY queue, name, group_id, -priority, run_at, seq LIMIT 1
        ) t;
        IF NOT FOUND THEN
            RETURN json_build_array(@now(), _groups, NULL);
        END IF;
        _groups := _groups || json_build_array(g.queue, g.name, g.fair, g.ready, g.run_at, g.waits_at);
        _counted := _counted + g.ready;
        _after := (g.queue, g.name, g.group_id);
    END LOOP;
    RETURN json_build_array(@now(), _groups, _after::text);
END $$;
