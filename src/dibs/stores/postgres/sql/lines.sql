-- Order lines and debounce lines. docs/internals/scheduling.md has their rules.
--
-- A line's name is also its key. A call holds that key to leave the line, to join an order line, or to find
-- that a task is not yet first in its debounce line. A call that makes a task first also locks that task, so
-- whoever holds a task's row may trust what the line says about it.

-- Returns the name of the order line of `_key`, or null.
CREATE FUNCTION @order_line(_key text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT @index_key('order ' || _key)
$$;

-- Returns the name of the debounce line of `_name` and `_key`, or null.
CREATE FUNCTION @debounce_line(_name text, _key text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT @index_key('debounce ' || length(_name)::text || ' ' || _name || _key)
$$;

-- Returns the first member of `_line`.
CREATE FUNCTION @first_in(_line text) RETURNS SETOF @lines LANGUAGE sql STABLE AS $$
    SELECT * FROM @lines WHERE line = _line ORDER BY line_position, seq LIMIT 1
$$;

-- Returns the last member of `_line`.
CREATE FUNCTION @last_in(_line text) RETURNS SETOF @lines LANGUAGE sql STABLE AS $$
    SELECT * FROM @lines WHERE line = _line ORDER BY line_position DESC, seq DESC LIMIT 1
$$;

-- Returns the member of `_line` that the task `_id` with `_seq` is, if it has a `_position` there.
CREATE FUNCTION @member(_line text, _position bigint, _seq bigint, _id text) RETURNS @line_member
LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(_position, _seq, _line, _id)::@line_member
$$;

-- Returns the first member of `_line`, unless that is the task `_id` at `_position`.
CREATE FUNCTION @ahead_in(_line text, _position bigint, _id text) RETURNS SETOF @lines
LANGUAGE sql STABLE AS $$
    SELECT f.* FROM @first_in(_line) f WHERE _position IS NOT NULL
        AND (f.line_position <> _position OR f.task <> _id)
$$;

-- Takes the `_members` out of their lines, and schedules the tasks that this makes first, together with the
-- locked tasks `_others`. Members with no position are ignored.
CREATE FUNCTION @leave_lines(_members @line_member[], _others text[] = NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _firsts text[];
BEGIN
    _members := ARRAY(SELECT m FROM unnest(_members) m WHERE m.line_position IS NOT NULL);
    IF _members <> '{}' THEN
        PERFORM @lock_keys(ARRAY(SELECT line FROM unnest(_members)));
        DELETE FROM @lines WHERE ctid = ANY (ARRAY(
            SELECT (
                SELECT ctid FROM @lines
                WHERE line = m.line AND line_position = m.line_position AND seq = m.seq
            ) FROM unnest(_members) m
        ));
        _firsts := ARRAY(
            SELECT DISTINCT f.task FROM unnest(_members) m, @first_in(m.line) f
            WHERE (f.line_position, f.seq) > (m.line_position, m.seq)
        );
    END IF;
    IF _firsts <> '{}' THEN
        PERFORM @lock_tasks(_firsts);
        _others := _others
            || ARRAY(SELECT id FROM @tasks WHERE id = ANY (_firsts) AND place || '' = 'behind');
    END IF;
    PERFORM @schedule(_others);
END $$;

-- Returns the tasks among `_mine` that may join their order lines now. `_waiting` lists, in the order in
-- which they are to join, these and the ones that other calls have in hand. None may overtake one of those.
CREATE FUNCTION @without_overtaking(_mine text[], _waiting text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN @without(_mine, ARRAY(
        SELECT id FROM (
            SELECT id, bool_and(id IN (SELECT unnest(_mine))) OVER (PARTITION BY key ORDER BY n) AS in_turn
            FROM (
                SELECT u.*, (SELECT order_key FROM @tasks WHERE id = u.id) AS key
                FROM unnest(_waiting) WITH ORDINALITY u(id, n) OFFSET 0
            ) keyed WHERE key IS NOT NULL
        ) checked WHERE NOT in_turn
    ));
END $$;

-- Gives the loaded task `t` its recorded positions. The task that it displaces as first goes behind it.
CREATE FUNCTION @restore_positions(t @tasks) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @line_member;
    _displaced text;
BEGIN
    FOREACH m IN ARRAY ARRAY[
        @member(@debounce_line(t.name, t.debounce), t.debounce_position, t.seq, t.id),
        @member(@order_line(t.order_key), t.order_position, t.seq, t.id)
    ] LOOP
        CONTINUE WHEN m.line IS NULL OR m.line_position IS NULL;
        PERFORM @lock_keys(ARRAY[m.line]);
        _displaced := (SELECT task FROM @first_in(m.line) WHERE line_position > m.line_position);
        INSERT INTO @lines (line_position, seq, line, task) VALUES (m.line_position, m.seq, m.line, m.task);
        IF (@lock_task(_displaced)).place IN ('ready', 'backlog') THEN
            PERFORM @schedule(ARRAY[_displaced]);
        END IF;
    END LOOP;
END $$;

-- Returns as an Edge the task that holds back the task `_id` in one of its lines, or null.
CREATE FUNCTION @blocker(_id text) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT (SELECT json_build_array(id, name, status) FROM @tasks WHERE id = coalesce(
            (SELECT task FROM @ahead_in(@debounce_line(t.name, t.debounce), t.debounce_position, t.id)),
            (SELECT task FROM @ahead_in(@order_line(t.order_key), t.order_position, t.id))
        )) FROM @tasks t WHERE t.id = _id AND t.place || '' = 'behind'
    );
END $$;
