-- Admitting stored tasks to their limits, parents, lines and groups.

-- Returns those of the new tasks `_ids` that fail with the parents in `_failed`, or with each other.
CREATE FUNCTION @failing_with(_ids text[], _failed text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _children jsonb := coalesce((
        SELECT jsonb_object_agg(p, ids) FROM (
            SELECT p, jsonb_agg(id) AS ids FROM @tasks, unnest(parents) p
            WHERE id = ANY (_ids) AND NOT runs_after_failure GROUP BY p
        ) named
    ), '{}');
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE failing(id) AS (
            SELECT c FROM unnest(_failed) f, jsonb_array_elements_text(_children->f) c
            UNION SELECT c FROM failing d, jsonb_array_elements_text(_children->d.id) c
        ) SELECT id FROM failing
    );
END $$;

-- Admits the locked tasks `_ids`. Each is arriving, or else is placed as if all of its parents were open.
CREATE FUNCTION @admit(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _ended jsonb; -- the edge state of each parent that is not open
    _open text[];
    _failed text[];
    _failing text[];
    c record;
BEGIN
    SELECT array_agg(limits ORDER BY seq) FILTER (WHERE limits->0 IS NOT NULL) AS limits,
        array_agg(id) FILTER (WHERE parents IS NOT NULL) AS children,
        bool_or(place = 'arriving') AS arriving,
        array_agg(id) FILTER (WHERE spawned_by IS NOT NULL) AS spawned,
        array_agg(id) FILTER (
            WHERE spawned_by IS NOT NULL AND (SELECT marked FROM @cancels_spawned(x.spawned_by))
        ) AS cancelled,
        array_agg(id) FILTER (WHERE parents IS NULL AND (
            place = 'arriving' OR uniq IS NOT NULL AND (SELECT parked FROM @parked(x.id, x.uniq, false))
        )) AS unplaced
    INTO c FROM @tasks x WHERE id = ANY (_ids);
    IF c.children IS NOT NULL THEN
        WITH named AS MATERIALIZED (
            SELECT parent, @parent_state(parent) AS state FROM @edges WHERE child = ANY (c.children)
            GROUP BY parent
        )
        SELECT jsonb_object_agg(parent, state) FILTER (WHERE state <> 'open'),
            array_agg(parent) FILTER (WHERE state = 'open'), array_agg(parent) FILTER (WHERE state = 'failed')
        INTO _ended, _open, _failed FROM named;
    END IF;
    IF _failed || c.cancelled IS NOT NULL THEN
        _failing := @without(@failing_with(c.children, _failed || c.cancelled), c.cancelled);
        -- A task that ends may delete a limit that the next one declares with another rule, so they go in
        -- turn.
        IF cardinality(_ids) > 1 AND _failing || c.cancelled <> '{}' AND EXISTS (
            SELECT FROM unnest(c.limits) l, jsonb_array_elements(l) r
            GROUP BY r->>0 HAVING count(DISTINCT r) > 1
        ) THEN
            PERFORM @admit(ARRAY[i])
            FROM unnest(ARRAY(SELECT id FROM @tasks WHERE id = ANY (_ids) ORDER BY seq + 0)) i;
            RETURN;
        END IF;
        _ended := coalesce(_ended, '{}')
            || coalesce((SELECT jsonb_object_agg(f, 'failed') FROM unnest(_failing || c.cancelled) f), '{}');
        _open := @without(_open, _failing || c.cancelled);
    END IF;
    PERFORM @join_limits(c.limits, true), @take_over_links(c.spawned);
    IF c.children IS NOT NULL AND (c.arriving OR _ended IS NOT NULL) THEN
        UPDATE @edges SET state = coalesce(_ended->>parent, 'open')
        WHERE child = ANY (c.children) AND state || '' <> coalesce(_ended->>parent, 'open');
        WITH was AS MATERIALIZED (
            SELECT x.ctid AS address, x.id, x.place, x.open_edges, x.runs_after_failure, e.*
            FROM @tasks x, LATERAL (
                SELECT count(*) FILTER (WHERE state = 'open') AS open,
                    count(*) FILTER (WHERE state = 'failed') AS failed
                FROM @edges WHERE child = x.id
            ) e WHERE x.id = ANY (c.children)
        ), counted AS (
            UPDATE @tasks x SET open_edges = open, failed_edges = failed, place = 'blocked', wake_at = NULL
            FROM was WHERE x.ctid = was.address
                AND (failed > 0 OR open > 0 AND (was.place = 'arriving' OR open <> was.open_edges)
                    OR was.id IN (SELECT unnest(c.cancelled)))
        )
        SELECT c.unplaced || array_agg(id) FILTER (WHERE open = 0 AND (failed = 0 OR runs_after_failure))
        INTO c.unplaced FROM was;
        PERFORM @follow_edges(_failing) WHERE _failing <> '{}';
    END IF;
    IF c.cancelled IS NOT NULL THEN
        PERFORM @cancel_all(array_agg(id), 'cancelled', {SPAWNER_CANCELLED} || convert_to(spawned_by, 'UTF8'))
        FROM @tasks WHERE id = ANY (c.cancelled) GROUP BY spawned_by;
        c.unplaced := @without(c.unplaced, c.cancelled);
    END IF;
    PERFORM @schedule(c.unplaced, _by_seq => true, _edges_closed => true), @note_open_parents(_open);
END $$;

-- Admits the locked tasks `_ids`, apart from those that would join an order line ahead of a task that was
-- committed earlier and is still arriving. Those are admitted after it.
CREATE FUNCTION @admit_in_turn(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _ordered text[];
    _last bigint;
    _waiting text[];
BEGIN
    SELECT array_agg(id), max(seq) INTO _ordered, _last FROM @tasks
    WHERE id = ANY (_ids) AND order_key IS NOT NULL AND place || '' = 'arriving';
    IF _ordered IS NOT NULL THEN
        _waiting := ARRAY(
            SELECT id FROM @tasks WHERE place = 'arriving' AND wake_at BETWEEN @lower_bound('seq') AND _last
            ORDER BY wake_at LIMIT cardinality(_ids) + 8 * {BATCH_SIZE}
        );
        IF @without(_waiting, _ids) <> '{}' THEN
            -- Those beyond the end of the list wait too.
            _ids := @without(@without_overtaking(_ids, _waiting), @without(_ordered, _waiting));
        END IF;
    END IF;
    PERFORM @admit(_ids);
END $$;

-- Admits one batch each of the tasks, the replacements and the messages that callers' transactions have
-- committed. Unless told to `_wait`, it passes over those that another call has in hand. Returns whether more
-- may be left.
CREATE FUNCTION @admit_arrivals(_wait bool) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _first bigint := @lower_bound('seq');
    _ids text[];
    _lines text[];
    _channels text[];
    _keys text[];
BEGIN
    SELECT ARRAY(
        SELECT id FROM @tasks WHERE place = 'arriving' AND wake_at >= _first
        ORDER BY wake_at LIMIT {BATCH_SIZE}
    ), ARRAY(SELECT line FROM @replacements WHERE n >= _first ORDER BY n LIMIT {BATCH_SIZE}),
        ARRAY(SELECT channel FROM @new_messages WHERE n >= _first ORDER BY n LIMIT {BATCH_SIZE})
    INTO _ids, _lines, _channels;
    IF _ids <> '{}' THEN
        PERFORM @lock_tasks(_ids) WHERE _wait;
        _ids := ARRAY(
            SELECT id FROM @tasks WHERE place = 'arriving' AND wake_at >= _first
            ORDER BY wake_at LIMIT {BATCH_SIZE} FOR NO KEY UPDATE SKIP LOCKED
        );
        PERFORM @admit_in_turn(_ids);
    END IF;
    IF _lines <> '{}' THEN
        IF _wait OR @try_lock_keys(_lines) THEN
            PERFORM @apply_replacements(_lines);
        END IF;
    END IF;
    IF _channels <> '{}' THEN
        _keys := ARRAY(SELECT DISTINCT @channel_key(c) FROM unnest(_channels) c);
        PERFORM @lock_keys(_keys) WHERE _wait;
        IF _wait OR @try_lock_keys(_keys) THEN
            PERFORM @admit_messages(_channels);
        END IF;
        IF EXISTS (SELECT FROM @new_messages WHERE n >= _first) THEN
            RETURN true;
        END IF;
    END IF;
    RETURN {BATCH_SIZE} IN (cardinality(_ids), cardinality(_lines));
END $$;

-- Admits the imported tasks `_ids`, which have their edges and positions, to their limits and groups.
CREATE FUNCTION @admit_loaded(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    SELECT array_agg(@all_limits(limits, wanted, permits) ORDER BY seq)
            FILTER (WHERE place <> 'final') AS users,
        array_agg(@all_limits(limits, NULL, permits)) FILTER (WHERE status = 'running') AS running,
        array_agg(id) FILTER (WHERE status = 'waiting' AND wait IS NULL AND NOT @is_signal(awaits))
            AS waiting,
        array_agg(id) FILTER (WHERE wait IS NOT NULL) AS waiters,
        -- A timer that has yet to join its order line is left to maintenance, so that it goes behind the
        -- members that are still to be imported.
        array_agg(id) FILTER (WHERE status IN ('queued', 'retry_scheduled') AND (
            place <> 'timer' OR wake_at IS NULL OR order_key IS NULL OR order_position IS NOT NULL
        )) AS queued
    INTO c FROM @tasks WHERE id = ANY (_ids);
    PERFORM @join_limits(c.users, false), @occupy_limits(c.running), @schedule(c.queued, _by_seq => true),
        @follow_edges(c.waiting), @schedule(@begin_waits(c.waiters)), @mark(_ids), @notify();
END $$;
