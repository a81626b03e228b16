-- Key-value entries. A call holds an entry's key to write it. `wake_at` is when the entry expires, and a
-- condition on `wake_at + 0` keeps the planner off the index of those times.

-- Returns the key that guards the entry of `_kind` and `_name`.
CREATE FUNCTION @entry_key(_kind text, _name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'key_value ' || _kind || ' ' || _name
$$;

-- Returns the entry of `_kind` and `_name`, unless it is absent or has expired.
CREATE FUNCTION @key_value(_kind text, _name text) RETURNS SETOF @key_values LANGUAGE sql STABLE AS $$
    SELECT * FROM @key_values WHERE kind = _kind AND name = _name AND wake_at + 0 > @now() LIMIT 1
$$;

-- Returns the KeyValuePage for the KeyValueQuery `_query`.
CREATE FUNCTION @read_key_values(_query jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now bigint := @now();
    _kind text := _query->>'kind';
    _limit bigint := least((_query->'limit')::bigint, {PAGE_ROWS});
    _names text[] := @texts(_query->'names');
    _next_due bigint;
BEGIN
    IF (_query->'due')::bool THEN
        _names := ARRAY(
            SELECT name FROM @key_values WHERE kind = _kind AND due_at <= _now AND wake_at + 0 > _now
            ORDER BY due_at, name LIMIT _limit + 1
        );
        _next_due := (
            SELECT due_at FROM @key_values WHERE kind = _kind AND due_at > _now ORDER BY due_at LIMIT 1
        );
    ELSIF _names IS NULL THEN
        _names := ARRAY(
            SELECT name FROM @key_values
            WHERE kind = _kind AND name > _query->>'after' AND wake_at + 0 > _now
            ORDER BY name LIMIT _limit + 1
        );
    END IF;
    RETURN (
        SELECT json_build_object(
            'now', _now, 'next_due', _next_due, 'more', coalesce(bool_or(NOT fits), false),
            'entries', coalesce(json_agg(json_build_object(
                'name', name, 'value', @base64(value), 'version', version, 'at', at, 'due_at', due_at
            )) FILTER (WHERE fits), '[]')
        ) FROM (
            SELECT e.*, row_number() OVER w <= _limit AND sum(size) OVER w - size < {PAGE_BYTES} AS fits
            FROM unnest(_names) n, @key_value(_kind, n) e, octet_length(e.value) size
            WINDOW w AS (ROWS UNBOUNDED PRECEDING) LIMIT _limit + 1
        ) sized
    );
END $$;

-- Applies the KeyValueWrites in `_writes`, whose `inserts` are as for `enqueue`. Returns for each whether it
-- was made, by this call or an earlier try.
CREATE FUNCTION @write_key_values(_writes jsonb) RETURNS bool[] LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _made bool[];
    _new jsonb;
    _inserts jsonb;
BEGIN
    PERFORM @lock_keys(ARRAY(SELECT @entry_key(w->>'kind', w->>'name') FROM jsonb_array_elements(_writes) w));
    SELECT coalesce(array_agg(coalesce(receipt = 'made', resent OR expected)), '{}'),
        jsonb_agg(w) FILTER (WHERE expected AND NOT resent AND receipt IS NULL)
    INTO _made, _new FROM (
        SELECT w, coalesce(e.version = (w->'version')::bigint, false) AS resent,
            (SELECT value FROM @receipts WHERE key = 'key_value:' || (w->>'request')) AS receipt,
            coalesce(coalesce(e.version, 0) = (w->>'expect')::bigint, true) AS expected
        FROM jsonb_array_elements(_writes) w LEFT JOIN @key_value(w->>'kind', w->>'name') e ON true
    ) judged;
    PERFORM @put_receipt('key_value:' || (w->>'request'), CASE WHEN _made[n] THEN 'made' ELSE 'refused' END)
    FROM jsonb_array_elements(_writes) WITH ORDINALITY asked(w, n) WHERE w->>'request' IS NOT NULL;
    _inserts := jsonb_path_query_array(_new, 'strict $[*].inserts[*]');
    IF _inserts <> '[]' THEN
        PERFORM @enqueue(_inserts, false);
    END IF;
    WITH writes AS MATERIALIZED (
        SELECT * FROM jsonb_to_recordset(_new)
            w(kind text, name text, value text, version bigint, ttl bigint, due_at bigint)
    ), deleted AS (
        DELETE FROM @key_values WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM @key_values WHERE kind = w.kind AND name = w.name)
            FROM writes w WHERE value IS NULL
        ))
    )
    INSERT INTO @key_values (version, at, wake_at, kind, name, value, due_at)
    SELECT version, _now, coalesce(_now + ttl, 9223372036854775807), kind, name, @bytes(value), due_at
    FROM writes WHERE value IS NOT NULL
    ON CONFLICT (kind, name) DO UPDATE SET
        version = excluded.version, at = excluded.at, wake_at = excluded.wake_at, value = excluded.value,
        due_at = excluded.due_at;
    RETURN _made;
END $$;
