-- A limit's row, under the namespace's lock. Each update of a row makes the next one in the same transaction
-- slower, so changes wait in a setting, one line for each key, and are written together.
-- Whatever reads the table itself must flush first.

-- Returns how the line for the limit `_key` starts.
CREATE FUNCTION @limit_state_label(_key text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT E'\n' || to_json(_key)::text || E'\t'
$$;

-- Returns the line for the limit `_key`: its row without the key, 'gone', or '' if the table is up to date.
CREATE FUNCTION @unwritten(_key text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT split_part(
        split_part(current_setting('dibs.limit_states') COLLATE "C", @limit_state_label(_key), 2), E'\n', 1
    )
$$;

-- Returns the current row of the limit `_key`, or that of an unbounded limit if there is none.
CREATE FUNCTION @limit_state(_key text) RETURNS @limits LANGUAGE plpgsql STABLE AS $$
DECLARE
    _row text := @unwritten(_key);
    lim @limits;
BEGIN
    IF _row = '' THEN
        SELECT * INTO lim FROM @limits WHERE @index_key(key) = @index_key(_key);
    ELSIF _row <> 'gone' THEN
        lim := _row::@limits;
    END IF;
    IF lim.per IS NULL THEN
        SELECT 0, 0, {SECOND}, 0, 0, 0, @now(), 0, 0
        INTO lim.concurrency, lim.rate, lim.per, lim.burst, lim.used, lim.tokens, lim.at, lim.held_until,
            lim.users;
    END IF;
    lim.key := _key;
    RETURN lim;
END $$;

-- Notes the new row `lim` of a limit, or with `_gone` that it is to be deleted.
CREATE FUNCTION @save_limit_state(lim @limits, _gone bool = false) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _label text := @limit_state_label(lim.key);
    _others text :=
        replace(current_setting('dibs.limit_states') COLLATE "C", _label || @unwritten(lim.key), '');
BEGIN
    lim.key := NULL;
    IF octet_length(set_config('dibs.limit_states',
        _label || CASE WHEN _gone THEN 'gone' ELSE lim::text END || _others, true)) > 8000
    THEN
        PERFORM @flush_limit_states();
    END IF;
END $$;

-- Writes the changes that `save_limit_state` has noted.
CREATE FUNCTION @flush_limit_states() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _lines text := current_setting('dibs.limit_states');
BEGIN
    IF _lines = '' THEN
        RETURN;
    END IF;
    WITH changed AS MATERIALIZED (
        SELECT split_part(line, E'\t', 1)::json #>> '{}' AS key,
            nullif(split_part(line, E'\t', 2), 'gone')::@limits AS lim
        FROM unnest(string_to_array(substr(_lines, 2), E'\n')) line
    ), gone AS (
        DELETE FROM @limits
        WHERE @index_key(key) = ANY (ARRAY(SELECT @index_key(key) FROM changed WHERE (lim).per IS NULL))
    )
    INSERT INTO @limits (concurrency, rate, per, burst, used, tokens, at, held_until, users, wake_at, key)
    SELECT (lim).concurrency, (lim).rate, (lim).per, (lim).burst, (lim).used, (lim).tokens, (lim).at,
        (lim).held_until, (lim).users, (lim).wake_at, key
    FROM changed WHERE (lim).per IS NOT NULL
    ON CONFLICT (@index_key(key) COLLATE "C") DO UPDATE SET
        concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per, burst = excluded.burst,
        used = excluded.used, tokens = excluded.tokens, at = excluded.at, held_until = excluded.held_until,
        users = excluded.users, wake_at = excluded.wake_at;
    _lines := set_config('dibs.limit_states', '', true);
END $$;
