-- Giving a new payload to the pending task of a debounce line.
--
-- Whoever adds to a debounce line holds its **enqueue key** until the commit. That may be a caller's open
-- transaction, so no worker waits for this key. An enqueue that finds a pending task records a
-- **replacement**, which is applied in the same call, or else after the caller's commit. A claim starts a
-- pending task only if it can take the enqueue key and no replacement is waiting.

-- Returns the enqueue key of the debounce line `_line`.
CREATE FUNCTION @enqueue_key(_line text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'enqueue ' || _line
$$;

-- Returns the last task in the debounce line `_line`, if it has yet to start, and whether it was replayed.
CREATE FUNCTION @unstarted_in(_line text) RETURNS TABLE (id text, replayed bool) LANGUAGE sql STABLE AS $$
    SELECT x.* FROM @last_in(_line) m, LATERAL (
        SELECT id, replayed FROM @tasks
        WHERE id = m.task AND debounce_position = m.line_position AND claims = 0 OFFSET 0
    ) x
$$;

-- Adds the task `_id` with `_seq` to the back of the debounce line `_line`. Returns its position. That is no
-- less than a new seq, because a caller's snapshot may be too old to show the last member.
CREATE FUNCTION @join_debounce_line(_line text, _seq bigint, _id text) RETURNS bigint
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _position bigint := greatest(nextval('@seq'), (SELECT line_position + 1 FROM @last_in(_line)));
BEGIN
    INSERT INTO @lines (line_position, seq, line, task) VALUES (_position, _seq, _line, _id);
    RETURN _position;
END $$;

-- Returns whether a new task can join each of the debounce lines `_lines`, with its seq as its position: no
-- line is named twice, has a pending task, or has a higher position from an import.
CREATE FUNCTION @may_all_join(_lines text[]) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM unnest(_lines) l GROUP BY l HAVING count(*) > 1 OR (SELECT true FROM @unstarted_in(l))
            OR (SELECT line_position FROM @last_in(l)) > pg_sequence_last_value('@seq')
    );
END $$;

-- Records that the pending task of `_line` is to take the payload of `params`, which is the row of `inserts`
-- for `_list`. `_joined` is as for `enqueue`. Returns the id of that task, or null if there is none.
CREATE FUNCTION @record_replacement(_line text, params record, _list jsonb, _joined bool) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _pending text;
BEGIN
    IF NOT _joined THEN
        PERFORM @lock_tasks(ARRAY[id]) FROM @unstarted_in(_line);
    END IF;
    _pending := (SELECT id FROM @unstarted_in(_line) WHERE NOT replayed);
    IF _pending IS NOT NULL THEN
        INSERT INTO @replacements (n, at, due, max_wait, line, task, inserts)
        VALUES (nextval('@seq'), @now(), params.run_at, params.max_wait, _line, _pending, _list);
        PERFORM @put_receipt(@stored_receipt(params.id, params.origin), _pending), @notify();
    END IF;
    RETURN _pending;
END $$;

-- Does `enqueue` with `_list` and `_joined` as a set, if nothing but their debounce lines `_lines` can answer
-- the tasks. The first for a line with no pending task is stored, and the others become replacements. Returns
-- the same as `enqueue`, or null if it has done nothing.
CREATE FUNCTION @debounce_together(_list jsonb, _lines text[], _joined bool) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    c record;
BEGIN
    IF NOT _joined THEN
        PERFORM @lock_tasks(ARRAY(SELECT DISTINCT id FROM unnest(_lines) l, @unstarted_in(l)));
    END IF;
    SELECT array_agg(nullif(task, id) ORDER BY n) AS answers,
        array_agg(line) FILTER (WHERE task = id) AS new_lines,
        jsonb_agg(run ORDER BY n) FILTER (WHERE task = id) AS new,
        bool_and(suited) AND count(DISTINCT id) = count(*) AS suited
    INTO c FROM (
        SELECT n, id, line, run, coalesce(
            (SELECT u.id FROM @unstarted_in(line) u WHERE NOT u.replayed),
            first_value(id) OVER (PARTITION BY line ORDER BY n)
        ) AS task, line IS NOT NULL AND num_nonnulls(
            uniq, parents, spawned_by, (SELECT true FROM @tasks WHERE id = asked.id),
            (SELECT true FROM @receipts WHERE key = @stored_receipt(asked.id, asked.origin))
        ) = 0 AS suited
        FROM (
            SELECT ordinality AS n, id COLLATE "C", origin, uniq, parents, spawned_by, run,
                @debounce_line(name, debounce) AS line
            FROM ROWS FROM (@inserts(_list), @single_runs(_list)) WITH ORDINALITY OFFSET 0
        ) asked
    ) judged;
    IF NOT c.suited THEN
        RETURN NULL;
    ELSIF c.new IS NOT NULL THEN
        IF NOT @may_all_join(c.new_lines) OR @insert_new(c.new, _joined) IS NULL THEN
            RETURN NULL;
        END IF;
    END IF;
    WITH replacing AS MATERIALIZED (
        SELECT id, origin, run_at, max_wait, @debounce_line(name, debounce) AS line, run, unnest AS task
        FROM ROWS FROM (@inserts(_list), @single_runs(_list), unnest(c.answers)) WHERE unnest IS NOT NULL
    ), recorded AS (
        INSERT INTO @replacements (n, at, due, max_wait, line, task, inserts)
        SELECT nextval('@seq'), _now, run_at, max_wait, line, task, jsonb_build_array(run) FROM replacing
    )
    INSERT INTO @receipts (wake_at, key, value)
    SELECT _now + {RESEND_WINDOW}, @stored_receipt(id, origin), task FROM replacing
    ON CONFLICT (key) DO UPDATE SET wake_at = excluded.wake_at, value = excluded.value;
    PERFORM @notify(), CASE WHEN NOT _joined THEN @apply_replacements(_lines) END;
    RETURN c.answers;
END $$;

-- Applies the replacements that wait in `_lines`, and writes each pending task once.
CREATE FUNCTION @apply_replacements(_lines text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := '{}';
    _due bigint[];
    _postponed bool[];
    _latest bigint[]; -- the replacement whose payload each task takes
    _orphans bigint[]; -- the last of each line, if its task has ended or started
    _applied bigint[];
    _members @line_member[];
    _moved text[];
    _wanted bigint;
    i int := 0;
    r record;
BEGIN
    _lines := ARRAY(
        SELECT DISTINCT l FROM unnest(_lines) l WHERE (SELECT true FROM @replacements WHERE line = l LIMIT 1)
    );
    IF _lines = '{}' THEN
        RETURN;
    END IF;
    PERFORM @lock_keys(_lines);
    SELECT array_agg(n), array_agg(DISTINCT task) INTO _applied, _moved
    FROM @replacements WHERE line = ANY (_lines);
    PERFORM @lock_tasks(_moved);
    FOR r IN
        SELECT p.n, p.at, p.due, p.max_wait, p.task, x.*, p.n = max(p.n) OVER (PARTITION BY p.line) AS is_last
        FROM unnest(_applied) a, LATERAL (SELECT * FROM @replacements WHERE n = a OFFSET 0) p
        LEFT JOIN LATERAL (
            SELECT run_at, created_at FROM @tasks
            WHERE id = p.task AND (SELECT u.id FROM @unstarted_in(p.line) u WHERE NOT u.replayed) = p.task
            OFFSET 0
        ) x ON true ORDER BY p.task, p.n
    LOOP
        IF r.run_at IS NULL THEN
            _orphans := _orphans || CASE WHEN r.is_last THEN ARRAY[r.n] END;
            CONTINUE;
        ELSIF _ids[i] IS DISTINCT FROM r.task THEN
            i := i + 1;
            _ids[i] := r.task;
            _due[i] := r.run_at;
            _postponed[i] := false;
        END IF;
        -- This repeats `lines.postponed`.
        _wanted := least(r.due, greatest(r.created_at + r.max_wait, _due[i]));
        _due[i] := CASE WHEN greatest(_wanted, _due[i]) <= r.at THEN _due[i] ELSE _wanted END;
        _postponed[i] := _postponed[i] OR _wanted > r.at;
        _latest[i] := r.n;
    END LOOP;
    WITH was AS MATERIALIZED (
        SELECT u.*, x.* FROM unnest(_ids, _due, _postponed, _latest) u(id, due, postponed, latest), LATERAL (
            SELECT ctid AS address, place, run_at,
                @member(@order_line(order_key), order_position, seq, id) AS member
            FROM @tasks WHERE id = u.id OFFSET 0
        ) x
    ), replaced AS (
        UPDATE @tasks x SET
            payload = (SELECT t.payload FROM @replacements p, @inserts(p.inserts) t WHERE p.n = was.latest),
            run_at = was.due, order_position = CASE WHEN NOT was.postponed THEN x.order_position END
        FROM was WHERE x.ctid = was.address
    )
    SELECT array_agg(member) FILTER (WHERE postponed),
        -- A task may have become ready since its replacement was made, and now be due before its head.
        array_agg(id) FILTER (
            WHERE place = 'timer' OR postponed AND place <> 'arriving' OR place = 'ready' AND due < run_at
        )
    INTO _members, _moved FROM was;
    PERFORM @leave_lines(_members, _moved);
    DELETE FROM @replacements WHERE n = ANY (ARRAY(SELECT unnest(_applied) EXCEPT SELECT unnest(_orphans)));
    PERFORM @enqueue_orphan(n) FROM unnest(_orphans) n;
END $$;

-- Stores the replacement `_n` as a task of its own, because the task that it was meant for has ended or
-- started. That is left for later if an open transaction has the line, and dropped if a newer task has
-- joined.
CREATE FUNCTION @enqueue_orphan(_n bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    r @replacements := (SELECT p FROM @replacements p WHERE n = _n);
BEGIN
    IF @try_lock_keys(ARRAY[@enqueue_key(r.line)]) THEN
        DELETE FROM @replacements WHERE n = _n;
        IF NOT EXISTS (SELECT FROM @lines WHERE line = r.line AND seq > _n)
            AND NOT EXISTS (SELECT FROM @replacements WHERE line = r.line AND n > _n)
        THEN
            DELETE FROM @receipts WHERE key = (SELECT @stored_receipt(id, origin) FROM @inserts(r.inserts));
            PERFORM @enqueue(r.inserts, false);
        END IF;
    END IF;
END $$;

-- Returns those of the locked tasks `_ids` whose payloads someone has replaced or may be replacing. The
-- others keep theirs until the commit. `_claims` is 1 if this call has just claimed them, and otherwise 0.
CREATE FUNCTION @being_replaced(_ids text[], _claims int) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _lines text[];
    _all_free bool;
BEGIN
    SELECT array_agg(id), array_agg(@debounce_line(name, debounce)) INTO _ids, _lines FROM @tasks
    WHERE id = ANY (_ids) AND debounce_position IS NOT NULL AND NOT replayed AND claims = _claims;
    IF _ids IS NULL THEN
        RETURN '{}';
    END IF;
    _all_free := @try_lock_keys(ARRAY(SELECT @enqueue_key(l) FROM unnest(_lines) l));
    _lines := ARRAY(
        SELECT CASE WHEN _all_free OR @try_lock_keys(ARRAY[@enqueue_key(l)]) THEN l END FROM unnest(_lines) l
    );
    RETURN ARRAY(
        SELECT u.id FROM unnest(_ids, _lines) u(id, line)
        WHERE u.line IS NULL OR (SELECT true FROM @replacements WHERE line = u.line LIMIT 1)
    );
END $$;

-- Puts off those of the pending tasks `_ids` that are still being replaced, so that claims and order lines go
-- on without them. A replacement that commits ends the delay. Otherwise it is as long as they are overdue,
-- but between 1 s and 30 s.
CREATE FUNCTION @hold_back(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _members @line_member[];
    _overdue bigint;
BEGIN
    PERFORM @lock_tasks(_ids);
    _ids := @being_replaced(_ids, 0);
    SELECT array_agg(id), array_agg(@member(@order_line(order_key), order_position, seq, id)),
        @now() - max(run_at)
    INTO _ids, _members, _overdue FROM @tasks WHERE id = ANY (_ids);
    UPDATE @tasks SET order_position = NULL WHERE id = ANY (_ids) AND order_position IS NOT NULL;
    PERFORM @schedule(_ids, _not_before => @now() + least(greatest(_overdue, {SECOND}), 30 * {SECOND}));
    PERFORM @leave_lines(_members);
END $$;
