-- Whose turn it is. The arithmetic repeats core/rotation.py.
--
-- A cursor is the array {round, fair hash, starts taken}. The cursors of a subscription or a limit are one
-- array, with a rank and then its cursor for each, the most recently moved first.

-- Returns how many starts a key with `_weight` and `_hash` has in `_round`.
CREATE FUNCTION @starts(_weight float8, _round bigint, _hash bigint) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$
    SELECT floor((_round + _hash % 1000 + 1) * _weight) - floor((_round + _hash % 1000) * _weight)
$$;

-- Returns `_cursor` as it would be after the next start of the key with `_hash` and `_weight`.
CREATE FUNCTION @next_turn(_cursor bigint[], _hash bigint, _weight float8) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _round bigint := _cursor[1] + (_hash <= _cursor[2])::int;
BEGIN
    IF _hash = _cursor[2] AND _cursor[3] < @starts(_weight, _cursor[1], _hash) THEN
        RETURN ARRAY[_cursor[1], _hash, _cursor[3] + 1];
    END IF;
    WHILE @starts(_weight, _round, _hash) = 0 LOOP
        _round := _round + 1;
    END LOOP;
    RETURN ARRAY[_round, _hash, 1];
END $$;

-- Returns the cursor for `_rank` among the `_cursors`.
CREATE FUNCTION @cursor_at(_cursors bigint[], _rank bigint) RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR i IN 1 .. cardinality(_cursors) BY 4 LOOP
        IF _cursors[i] = _rank THEN
            RETURN _cursors[i + 1 : i + 3];
        END IF;
    END LOOP;
    RETURN '{0, 0, 1}';
END $$;

-- Returns the `_cursors` after a start of the task at `e`.
CREATE FUNCTION @after_start(_cursors bigint[], e @head_entry) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _cursor bigint[] := '{0, 0, 1}';
    _others bigint[] := _cursors;
BEGIN
    FOR i IN 1 .. cardinality(_cursors) BY 4 LOOP
        IF _cursors[i] = e.rank THEN
            _cursor := _cursors[i + 1 : i + 3];
            _others := _cursors[:i - 1] || _cursors[i + 4:];
        END IF;
    END LOOP;
    RETURN CASE WHEN e.fair_hash = 0 AND _cursor[2] = 0 THEN _cursors
        ELSE e.rank || @next_turn(_cursor, e.fair_hash, e.weight) || _others[:4 * ({MAX_CURSORS} - 1)]
    END;
END $$;

-- Returns whether, by these `_cursors`, the task at `a` goes before the task at `b`.
CREATE FUNCTION @goes_before(_cursors bigint[], a @head_entry, b @head_entry) RETURNS bool
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _cursor bigint[];
BEGIN
    IF a.rank <> b.rank OR a.fair_hash = b.fair_hash THEN
        RETURN (a.rank, a.run_at, a.seq) < (b.rank, b.run_at, b.seq);
    END IF;
    _cursor := @cursor_at(_cursors, a.rank);
    RETURN @next_turn(_cursor, a.fair_hash, a.weight) < @next_turn(_cursor, b.fair_hash, b.weight);
END $$;

-- Locks a set of cursors of the subscription `sub` that no other claim is using. Returns the cursors and the
-- address of their row, which is null if there is none to be had.
CREATE FUNCTION @lock_cursors(sub @subscription, OUT cursors bigint[], OUT address tid) LANGUAGE plpgsql AS $$
BEGIN
    IF sub.has_cursors THEN
        SELECT c.cursors, c.ctid INTO cursors, address FROM @cursors c WHERE subscription = sub.id
        ORDER BY n DESC LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    cursors := coalesce(cursors, '{}');
END $$;

-- Keeps `_cursors` for the subscription `sub`, in the row at `_address` or else in a new one.
CREATE FUNCTION @save_cursors(sub @subscription, _cursors bigint[], _address tid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _address IS NOT NULL THEN
        UPDATE @cursors SET cursors = _cursors WHERE ctid = _address AND cursors <> _cursors;
    ELSIF _cursors <> '{}' THEN
        INSERT INTO @cursors (n, subscription, cursors) VALUES (-@clock(), sub.id, _cursors);
    END IF;
END $$;

-- Moves the cursors of the subscription `sub` for the start of the tasks at `_addresses`, which have no key.
CREATE FUNCTION @pass_turn_to_no_key(sub @subscription, _addresses tid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _turns record := @lock_cursors(sub);
    _cursors bigint[] := _turns.cursors;
    _rank bigint;
BEGIN
    FOR _rank IN SELECT DISTINCT -priority FROM @tasks WHERE ctid = ANY (_addresses) ORDER BY 1 LOOP
        _cursors := @after_start(_cursors, @gap(_rank, 0, 0));
    END LOOP;
    PERFORM @save_cursors(sub, _cursors, _turns.address);
END $$;

-- Sets the weight of the fair key `_key` to `_weight`, or forgets it if that is null, once per `_request`.
-- Returns nothing of use.
CREATE FUNCTION @set_share(_request text, _key text, _weight float8) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @lock_keys(ARRAY['request ' || _request, 'share ' || _key]);
    IF @receipt('share:' || _request) IS NULL THEN
        DELETE FROM @shares WHERE @index_key(key) = @index_key(_key);
        INSERT INTO @shares (weight, key) SELECT _weight, _key WHERE _weight IS NOT NULL;
        PERFORM @put_receipt('share:' || _request);
    END IF;
    RETURN 'true';
END $$;
