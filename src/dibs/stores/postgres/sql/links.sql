-- Links from tasks to the tasks that spawned them. docs/internals/runs.md has their rules.
--
-- A call holds the key 'link ' || id to change that task's link, or to decide whether it is still needed. So
-- of two calls that each delete one reason to keep a link, the second sees that none is left. A call that
-- adds a link takes no key, but keeps its spawner and the spawner's link from being deleted.

-- Links each of the new tasks `_ids` to its item of `_spawners`, unless its id still has a link. Outside a
-- caller's transaction (`_joined`), it has the spawners checked again at the end of the call. Returns true if
-- that leaves nothing for `admit` to do: every link is new, and no spawner cancels what it spawns.
CREATE FUNCTION @add_links(_ids text[], _spawners text[], _joined bool) RETURNS bool
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _noted text[] := current_setting('dibs.spawners');
    _unmarked text[];
    _any_marked bool;
    _added int;
    _set text;
BEGIN
    -- A task's depth follows from that of its spawner, so if that is new too, they go in turn.
    IF cardinality(_ids) > 1 THEN
        IF EXISTS (SELECT unnest(_spawners) INTERSECT SELECT unnest(_ids)) THEN
            PERFORM @add_links(ARRAY[id], ARRAY[spawner], _joined)
            FROM unnest(_ids, _spawners) u(id, spawner);
            RETURN false;
        END IF;
    END IF;
    SELECT array_agg(id) FILTER (WHERE NOT cancels_spawned), bool_or(cancels_spawned)
    INTO _unmarked, _any_marked
    FROM (SELECT id, cancels_spawned FROM @tasks WHERE id = ANY (_spawners) FOR KEY SHARE) spawners;
    PERFORM FROM @links WHERE child = ANY (_spawners || _ids) FOR KEY SHARE;
    INSERT INTO @links (depth, child, parent)
    SELECT 1 + coalesce((SELECT depth FROM @links WHERE child = u.spawner), 0), u.id, u.spawner
    FROM unnest(_ids, _spawners) u(id, spawner) ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS _added = ROW_COUNT;
    IF NOT _joined AND NOT arraycontained(_unmarked, _noted) THEN
        _set := set_config('dibs.spawners', (_noted || _unmarked)::text, true);
    END IF;
    RETURN _added = cardinality(_ids) AND _any_marked IS NOT TRUE;
END $$;

-- Keeps the spawners that `add_links` has noted from being marked before the commit, or undoes the call if
-- one has been. Otherwise a cancellation could miss the new tasks. A spawner is usually running, and a lock
-- on its row would hold up its renewals. So these calls share one advisory lock, which a cancellation of
-- descendants takes alone. Both take it last and wait in place, since whoever has it is about to commit.
CREATE FUNCTION @lock_spawners() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(@lock_key('spawning'));
    IF EXISTS (
        SELECT FROM @tasks WHERE id = ANY (current_setting('dibs.spawners')::text[]) AND cancels_spawned
    ) THEN
        PERFORM @retry();
    END IF;
END $$;

-- Returns a row if the task `_id` was cancelled with its descendants.
CREATE FUNCTION @cancels_spawned(_id text) RETURNS TABLE (marked bool) LANGUAGE sql STABLE AS $$
    SELECT true FROM @tasks WHERE id = _id AND cancels_spawned
$$;

-- Points the links of the new tasks `_ids` to their spawners, where they were left by deleted tasks with the
-- same ids, or are missing.
CREATE FUNCTION @take_over_links(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _earlier text;
    c record;
BEGIN
    FOR c IN
        SELECT id, spawned_by FROM @tasks x
        WHERE id = ANY (_ids) AND spawned_by IS DISTINCT FROM (SELECT parent FROM @links WHERE child = x.id)
        ORDER BY seq + 0
    LOOP
        PERFORM @lock_keys(ARRAY['link ' || c.id]);
        _earlier := (SELECT parent FROM @links WHERE child = c.id);
        PERFORM @put_link(c.id, c.spawned_by), @prune_links(ARRAY[_earlier]);
    END LOOP;
END $$;

-- Links the task `_child`, whose key the caller holds, to `_parent`.
CREATE FUNCTION @put_link(_child text, _parent text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @links (depth, child, parent)
    VALUES (1 + coalesce((SELECT depth FROM @links WHERE child = _parent), 0), _child, _parent)
    ON CONFLICT (child) DO UPDATE SET depth = excluded.depth, parent = excluded.parent;
END $$;

-- Returns the first `_limit` children of `_parent` whose ids sort after `_after`. The conditions leave the
-- planner only the index by parent.
CREATE FUNCTION @linked_to(_parent text, _after text, _limit bigint) RETURNS TABLE (child text)
LANGUAGE sql STABLE AS $$
    SELECT child FROM @links WHERE parent >= _parent AND parent <= _parent AND parent <> ''
        AND (parent, child) > (_parent, _after)
    ORDER BY parent, child LIMIT _limit
$$;

-- Removes the links of those of the tasks `_ids` that have been deleted, unless they are needed, and goes on
-- upwards. Every round removes a link, so a cycle cannot keep it going.
CREATE FUNCTION @prune_links(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _free text[];
    _children text[];
    _id text;
    _parent text;
BEGIN
    LOOP
        _ids := ARRAY(SELECT child FROM @links WHERE child = ANY (_ids));
        EXIT WHEN _ids = '{}';
        PERFORM @lock_keys(ARRAY(SELECT 'link ' || i FROM unnest(_ids) i));
        -- A link is locked only if it is gaining a child, or a task.
        _free := ARRAY(
            SELECT child FROM @links l
            WHERE child = ANY (_ids) AND (SELECT true FROM @tasks WHERE id = l.child) IS NULL
            FOR UPDATE SKIP LOCKED
        );
        WITH gone AS (
            DELETE FROM @links l
            WHERE child = ANY (_free) AND (SELECT true FROM @tasks WHERE id = l.child) IS NULL
                AND (SELECT true FROM @linked_to(l.child, '', 1)) IS NULL
            RETURNING parent
        ) SELECT array_agg(parent) INTO _ids FROM gone;
        FOR _id IN SELECT child FROM @links WHERE child = ANY (_free) AND depth > {LINKED_DEPTH} LOOP
            _children := ARRAY(SELECT child FROM @linked_to(_id, '', 2));
            CONTINUE WHEN cardinality(_children) <> 1;
            PERFORM @lock_keys(ARRAY['link ' || _children[1]]);
            DELETE FROM @links WHERE child = _id RETURNING parent INTO _parent;
            UPDATE @links SET parent = _parent WHERE child = _children[1] AND parent || '' = _id;
            -- The child's link may have gone while this call had yet to lock it.
            IF NOT FOUND THEN
                _ids := _ids || _parent;
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- Returns one batch of the links to `_parents`, each as [parent, child]. Of the first parent's children, only
-- those after `_after` count.
CREATE FUNCTION @spawned(_parents text[], _after text) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(u.parent, l.child) FROM unnest(_parents) WITH ORDINALITY u(parent, n),
            @linked_to(u.parent, CASE WHEN n = 1 THEN _after ELSE '' END, {BATCH_SIZE}) l
        LIMIT {BATCH_SIZE}
    ));
END $$;

-- Returns the ids that the link of the task `_id` leads up through, as far as the first that is stored.
CREATE FUNCTION @ancestors(_id text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    _found text[] := '{}';
BEGIN
    IF (SELECT spawned_by FROM @tasks WHERE id = _id) IS NULL THEN
        RETURN _found;
    END IF;
    LOOP
        _id := (SELECT parent FROM @links WHERE child = _id);
        EXIT WHEN _id IS NULL OR _id = ANY (_found);
        _found := _found || _id;
        EXIT WHEN EXISTS (SELECT FROM @tasks WHERE id = _id);
    END LOOP;
    RETURN _found;
END $$;

-- Makes the links of the imported task `t` through its `_ancestors`, from the top down so that each has its
-- depth.
CREATE FUNCTION @load_links(t @tasks, _ancestors text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _chain text[] := t.id || coalesce(nullif(_ancestors, '{}'), array_remove(ARRAY[t.spawned_by], NULL));
BEGIN
    FOR i IN REVERSE cardinality(_chain) - 1 .. 1 LOOP
        PERFORM @add_links(ARRAY[_chain[i]], ARRAY[_chain[i + 1]], _joined => true);
    END LOOP;
    IF _chain[2] <> (SELECT parent FROM @links WHERE child = t.id) THEN
        PERFORM @lock_keys(ARRAY['link ' || t.id]), @put_link(t.id, _chain[2]);
    END IF;
END $$;
