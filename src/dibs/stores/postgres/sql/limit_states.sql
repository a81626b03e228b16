-- A limit's row, under the namespace's lock. A transaction must walk past every version that it has written
-- of a row, so changes wait in a setting, one line for each key, and are written together.
-- Whatever reads the table itself must flush first.

CREATE FUNCTION @limit_state_label(_key text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT E'\n' || to_json(_key)::text || E'\t'
$$;

-- The row without its key, 'gone' if it is to be deleted, or '' if the table is up to date.
CREATE FUNCTION @unwritten(_key text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT split_part(split_part(current_setting('dibs.limit_states') COLLATE "C", @limit_state_label(_key), 2), E'\n', 1)
$$;

CREATE FUNCTION @limit_state(_key text) RETURNS @limits LANGUAGE plpgsql STABLE AS $$
DECLARE
    _row text := @unwritten(_key);
    g @limits;
BEGIN
    IF _row = '' THEN
        SELECT * INTO g FROM @limits WHERE @index_key(key) = @index_key(_key);
    ELSIF _row <> 'gone' THEN
        g := _row::@limits;
    END IF;
    IF g.per IS NULL THEN
        SELECT 0, 0, {SECOND}, 0, 0, 0, @now(), 0, 0
        INTO g.concurrency, g.rate, g.per, g.burst, g.used, g.tokens, g.at, g.held_until, g.users;
    END IF;
    g.key := _key;
    RETURN g;
END $$;

CREATE FUNCTION @save_limit_state(g @limits, _gone bool = false) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _label text := @limit_state_label(g.key);
    _others text := replace(current_setting('dibs.limit_states') COLLATE "C", _label || @unwritten(g.key), '');
BEGIN
    g.key := NULL;
    IF octet_length(set_config('dibs.limit_states',
        _label || CASE WHEN _gone THEN 'gone' ELSE g::text END || _others, true)) > 8000
    THEN
        PERFORM @flush_limit_states();
    END IF;
END $$;

CREATE FUNCTION @flush_limit_states() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _lines text := current_setting('dibs.limit_states');
BEGIN
    IF _lines = '' THEN
        RETURN;
    END IF;
    WITH changed AS MATERIALIZED (
        SELECT split_part(line, E'\t', 1)::json #>> '{}' AS key,
            nullif(split_part(line, E'\t', 2), 'gone')::@limits AS g
        FROM unnest(string_to_array(substr(_lines, 2), E'\n')) line
    ), gone AS (
        DELETE FROM @limits
        WHERE @index_key(key) = ANY (ARRAY(SELECT @index_key(key) FROM changed WHERE (g).per IS NULL))
    )
    INSERT INTO @limits (concurrency, rate, per, burst, used, tokens, at, held_until, users, wake_at, key)
    SELECT (g).concurrency, (g).rate, (g).per, (g).burst, (g).used, (g).tokens, (g).at, (g).held_until,
        (g).users, (g).wake_at, key
    FROM changed WHERE (g).per IS NOT NULL
    ON CONFLICT (@index_key(key) COLLATE "C") DO UPDATE SET
        concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per, burst = excluded.burst,
        used = excluded.used, tokens = excluded.tokens, at = excluded.at, held_until = excluded.held_until,
        users = excluded.users, wake_at = excluded.wake_at;
    _lines := set_config('dibs.limit_states', '', true);
END $$;
