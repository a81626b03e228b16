-- Storing new tasks. Inserting may wait for an open transaction with the same key, so it comes first and
-- takes no lock. What touches other tasks or limits is left to `admit`.

-- For each draft, the id of the task that answers it, unless that is plain.
CREATE FUNCTION @enqueue(_list jsonb, _joined bool) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _answers text[] := '{}';
    _arriving text[] := '{}';
    _answer text;
    _stored bool;
    d record;
BEGIN
    IF _list = '[]' OR @insert_plain(_list) THEN
        RETURN array_fill(NULL::text, ARRAY[jsonb_array_length(_list)]);
    END IF;
    FOR d IN SELECT * FROM @drafts(_list) LOOP
        -- An earlier draft with this string may fail with its parent, and so give it up.
        IF NOT _joined AND @holder(d.uniq) = ANY (_arriving) THEN
            PERFORM @admit(a) FROM unnest(_arriving) a;
            _arriving := '{}';
        END IF;
        SELECT * INTO _answer, _stored FROM @insert(d);
        _answers := _answers || _answer;
        IF _stored THEN
            _arriving := _arriving || d.id;
        END IF;
    END LOOP;
    IF NOT _joined THEN
        PERFORM @admit(a) FROM unnest(_arriving) a;
    END IF;
    RETURN _answers;
END $$;

CREATE FUNCTION @stored(_answers text[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object('now', @now(), 'records', CASE
        WHEN array_remove(_answers, NULL) = '{}' THEN to_json(_answers) ELSE @records(_answers, false)
    END);
END $$;

-- Stores in one statement drafts that are all new and go straight to their lane or timer; else none.
CREATE FUNCTION @insert_plain(_list jsonb) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    c record;
BEGIN
    IF EXISTS (
        SELECT FROM @drafts(_list) WHERE parents IS NOT NULL OR uniq IS NOT NULL OR limits->0 IS NOT NULL
    ) THEN
        RETURN false;
    END IF;
    BEGIN
        FOR c IN
            WITH made AS (
                INSERT INTO @tasks (
                    seq, id, name, queue, status, place, priority, run_at, created_at, wake_at, max_attempts,
                    keep, digest, origin, tolerant, expires, limits, cost, spec, payload
                )
                SELECT nextval('@seq'), id, name, queue, 'queued',
                    CASE WHEN run_at > _now THEN 'timer' ELSE 'ready' END, priority, run_at, _now,
                    CASE WHEN run_at > _now THEN run_at ELSE run_at + expires END, max_attempts,
                    keep, digest, origin, tolerant, expires, limits, cost, spec, payload
                FROM (SELECT * FROM @drafts(_list) OFFSET 0) d RETURNING queue, name, place, id, origin
            )
            SELECT queue, name, place, count(*) AS n, array_agg('stored:' || id || ':' || origin) AS keys
            FROM made GROUP BY 1, 2, 3
        LOOP
            PERFORM @count_in(c.queue, c.name, 'queued', c.place, c.n);
            -- After the insert, which may have waited for the very deletion that left the tombstone.
            IF EXISTS (SELECT FROM @receipts WHERE key = ANY (c.keys)) THEN
                RAISE unique_violation;
            END IF;
        END LOOP;
    EXCEPTION WHEN unique_violation THEN
        RETURN false;
    END;
    PERFORM @hint();
    RETURN true;
END $$;

CREATE FUNCTION @insert(d record, OUT _answer text, OUT _arriving bool) LANGUAGE plpgsql AS $$
DECLARE
    _tombstone text := 'stored:' || d.id || ':' || d.origin;
    _parents text[] := @texts(d.parents);
    _status text := CASE WHEN _parents IS NULL THEN 'queued' ELSE 'waiting' END;
    _place text := CASE
        WHEN _parents IS NOT NULL OR d.uniq IS NOT NULL OR d.limits->0 IS NOT NULL THEN 'arriving'
        WHEN d.run_at > @now() THEN 'timer' ELSE 'ready'
    END;
    _seq bigint;
    _digest text;
    _parent text;
BEGIN
    LOOP
        IF @receipt(_tombstone) IS NOT NULL THEN
            RETURN;
        END IF;
        SELECT id, digest INTO _answer, _digest FROM @tasks WHERE id = d.id;
        IF FOUND AND _digest IS DISTINCT FROM d.digest THEN
            PERFORM @refuse('key_conflict', d.id);
        END IF;
        _answer := coalesce(_answer, @holder(d.uniq));
        IF _answer IS NOT NULL THEN
            RETURN;
        END IF;
        FOREACH _parent IN ARRAY coalesce(_parents, '{}') LOOP
            -- The weakest lock: it stops a deletion, and no claim or completion.
            PERFORM FROM @tasks WHERE id = _parent FOR KEY SHARE;
            IF NOT FOUND THEN
                PERFORM @refuse('unknown_parent', d.name, _parent);
            END IF;
        END LOOP;
        _seq := nextval('@seq');
        INSERT INTO @tasks (
            seq, id, name, queue, status, place, priority, run_at, created_at, wake_at, max_attempts, keep,
            digest, origin, parents, tolerant, uniq, expires, limits, cost, spec, payload
        ) VALUES (
            _seq, d.id, d.name, d.queue, _status, _place, d.priority, d.run_at, @now(),
            CASE _place WHEN 'arriving' THEN _seq WHEN 'timer' THEN d.run_at ELSE d.run_at + d.expires END,
            d.max_attempts, d.keep, d.digest, d.origin, _parents, d.tolerant, d.uniq, d.expires, d.limits,
            d.cost, d.spec, d.payload
        ) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    IF @receipt(_tombstone) IS NOT NULL THEN
        DELETE FROM @tasks WHERE id = d.id;
        RETURN;
    END IF;
    IF _parents IS NOT NULL THEN
        INSERT INTO @edges SELECT d.id, p, false, 'new' FROM unnest(_parents) p ON CONFLICT DO NOTHING;
        _answer := d.id;
    END IF;
    PERFORM @count_in(d.queue, d.name, _status, _place, 1), @hint();
    _arriving := _place = 'arriving';
END $$;

-- Locks the task, admitting it first if it is still arriving.
CREATE FUNCTION @admit(_id text) RETURNS @tasks LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
BEGIN
    PERFORM @lock();
    t := @task(_id);
    IF t.place IS DISTINCT FROM 'arriving' THEN
        RETURN t;
    END IF;
    PERFORM @join(t.limits, true);
    IF t.parents IS NULL THEN
        PERFORM @schedule(t);
    ELSE
        t := @link(t);
        PERFORM @judge(t, @culprit(t));
    END IF;
    RETURN @task(_id);
END $$;

-- Admits what callers' transactions have committed. True if some may be left.
CREATE FUNCTION @admit_arrivals() RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := ARRAY(
        SELECT id FROM @tasks WHERE place = 'arriving' AND wake_at IS NOT NULL ORDER BY wake_at LIMIT {STRIDE}
    );
BEGIN
    IF _ids <> '{}' THEN
        PERFORM @admit(a) FROM unnest(_ids) a;
    END IF;
    RETURN cardinality(_ids) = {STRIDE};
END $$;
