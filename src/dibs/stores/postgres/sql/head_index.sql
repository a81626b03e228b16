-- A claim's copy of an index of heads: the open groups that it wants, or the waiters of one limit.
-- The claim changes its copy as it goes, and writes each head only once, at its end. The copy starts as one
-- gap, and a gap is read only when its turn comes. So the claim reads about as many heads as it uses.

-- Returns the gap that comes before every head of `_rank` and `_hash`. `_count` heads are to be read there.
CREATE FUNCTION @gap(_rank bigint, _hash bigint, _count int) RETURNS @head_entry LANGUAGE sql IMMUTABLE AS $$
    SELECT (_rank, _hash, -9223372036854775807, 0, -_count, 1)::@head_entry
$$;

-- Returns the gap that comes before every head.
CREATE FUNCTION @first_gap() RETURNS @head_entry LANGUAGE sql IMMUTABLE AS $$
    SELECT @gap(-9223372036854775807, 0, 4)
$$;

-- Returns the sorted `_entries` without `_old` and with `_new`. Either may be null.
CREATE FUNCTION @replace_entry(_entries @head_entry[], _old @head_entry, _new @head_entry)
RETURNS @head_entry[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    i int := width_bucket(_old, _entries); -- This is a binary search for the last that is no greater.
    j int := width_bucket(_new, _entries);
BEGIN
    RETURN CASE
        WHEN j IS NULL THEN CASE WHEN i IS NULL THEN _entries ELSE _entries[:i - 1] || _entries[i + 1:] END
        WHEN i IS NULL THEN _entries[:j] || _new || _entries[j + 1:]
        WHEN i <= j THEN _entries[:i - 1] || _entries[i + 1 : j] || _new || _entries[j + 1:]
        ELSE _entries[:j] || _new || _entries[j + 1 : i - 1] || _entries[i + 1:]
    END;
END $$;

-- Returns the entry of `_index` whose turn is next, or a gap that has to be read first, or null if it is
-- empty.
CREATE FUNCTION @first_in_turn(_index @head_index) RETURNS @head_entry LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _entries @head_entry[] := _index.entries;
    _first @head_entry := _entries[1];
    _cursor bigint[];
    _hash bigint;
    _wrapped bool := false;
    _turn bigint[];
    _best_turn bigint[];
    _best @head_entry;
    e @head_entry := _entries[cardinality(_entries)];
BEGIN
    IF _first.rank IS NULL OR e.fair_hash = _first.fair_hash AND e.rank = _first.rank THEN
        RETURN _first;
    END IF;
    _cursor := @cursor_at(_index.cursors, _first.rank);
    _hash := _cursor[2];
    -- Visit the keys of the best rank, from the cursor onwards and then from the lowest.
    LOOP
        e := _entries[width_bucket(@gap(_first.rank, _hash, 1000000), _entries) + 1];
        IF e.rank IS DISTINCT FROM _first.rank THEN
            EXIT WHEN _wrapped;
            e := _first;
            _wrapped := true;
        END IF;
        IF e.number < 0 THEN
            RETURN e;
        END IF;
        _turn := @next_turn(_cursor, e.fair_hash, e.weight);
        IF _turn[1] = _cursor[1] + _wrapped::int THEN
            RETURN e;
        ELSIF _best_turn IS NULL OR _turn < _best_turn THEN
            -- The key has had its turn, or has a weight below 1 and rests in this round.
            _best_turn := _turn;
            _best := e;
        END IF;
        _hash := e.fair_hash + 1;
    END LOOP;
    RETURN _best;
END $$;

-- Returns, in order, the first `_count` heads at or after `_from` of the waiters of the limit `_key`.
CREATE FUNCTION @waiters(_key text, _from @head_entry, _count int) RETURNS SETOF @heads
LANGUAGE sql STABLE AS $$
    SELECT * FROM @heads WHERE waits_at IS NOT NULL AND @index_key(waits_at) = @index_key(_key)
        AND (rank, fair_hash, run_at, seq) >= (_from.rank, _from.fair_hash, _from.run_at, _from.seq)
        AND generation >= @lower_bound('head')
    ORDER BY rank, fair_hash, run_at, seq LIMIT _count
$$;

-- Returns the groups of the `_heads` as a claim for the subscription `sub` sees them, numbered from
-- `_last_number` + 1.
CREATE FUNCTION @as_groups(sub @subscription, _heads @heads[], _last_number int) RETURNS @claim_group[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT (queue, name, group_id, limit_keys, waits_at, closed, wanted, (
            rank, fair_hash, run_at, seq, _last_number + ordinality,
            coalesce((SELECT weight FROM @shares WHERE @index_key(key) = @index_key(h.fair)), 1)
        )::@head_entry, NULL, NULL, NULL, NULL, NULL)::@claim_group
        FROM unnest(_heads) WITH ORDINALITY h, @wants(sub, queue, name)
    );
END $$;

-- Returns an index of the waiters of each of the `_limits`, and the groups that are in those, for the
-- subscription `sub`. A tenant's own limit often has one waiter, so all such waiters are read together.
CREATE FUNCTION @waiter_indexes(
    sub @subscription, _limits @limits[], OUT indexes @head_index[], OUT groups @claim_group[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _counts int[];
    _lone @heads[];
    _number int := 0;
BEGIN
    SELECT array_agg(cardinality(waiters)), array_agg(waiters[1]) FILTER (WHERE cardinality(waiters) = 1)
    INTO _counts, _lone FROM unnest(_limits) lim, LATERAL (
        SELECT ARRAY(SELECT h FROM @waiters(lim.key, @first_gap(), 2) h) AS waiters OFFSET 0
    ) waiting;
    groups := @as_groups(sub, _lone, 0);
    FOR i IN 1 .. cardinality(_limits) LOOP
        _number := _number + (_counts[i] = 1)::int;
        indexes[i] := (
            CASE _counts[i]
                WHEN 0 THEN '{}' WHEN 1 THEN ARRAY[groups[_number].entry] ELSE ARRAY[@first_gap()]
            END,
            _limits[i].cursors
        );
    END LOOP;
END $$;

-- Reads the heads at the gap `_gap` of `_index`, which holds the waiters of the limit `_key`, or if that is
-- null the open groups of the subscription `sub`. Returns the new index and the groups, which it numbers from
-- `_last_number` + 1.
CREATE FUNCTION @read_gap(
    sub @subscription, _key text, _gap @head_entry, _last_number int, INOUT _index @head_index,
    OUT _groups @claim_group[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _count int := -_gap.number;
    _heads @heads[];
    _entries @head_entry[] := _index.entries;
    _from int := width_bucket(_gap, _entries);
    _to int := cardinality(_entries);
    _read @head_entry[] := '{}';
    _last @head_entry;
    _cursor bigint[];
BEGIN
    IF _key IS NULL THEN
        _heads := @open_heads(sub, _gap, _count);
    ELSE
        _heads := ARRAY(SELECT h FROM @waiters(_key, _gap, _count) h);
    END IF;
    _groups := @as_groups(sub, _heads, _last_number);
    FOR i IN 1 .. cardinality(_groups) LOOP
        _read := _read || _groups[i].entry;
    END LOOP;
    _last := _read[_count];
    IF _last.rank IS NOT NULL THEN
        _to := greatest(_from, width_bucket(_last, _entries));
    END IF;
    IF _to > _from THEN
        _read := ARRAY(
            SELECT e FROM unnest(_entries[_from + 1 : _to] || _read) e WHERE number > 0 ORDER BY e
        );
    END IF;
    _entries := _entries[:_from - 1] || _read || _entries[_to + 1:];
    IF _last.rank IS NOT NULL THEN
        -- More heads may follow. A turn can go on to the last key's next group, to the next key, or to the
        -- key at the cursor, so each needs a gap. The more of what was read is likely to be used, the more is
        -- read next.
        _entries := @replace_entry(
            _entries, NULL,
            (_last.rank, _last.fair_hash, _last.run_at, _last.seq + 1, -least(2 * _count, 256), 1)
        );
        IF _gap.seq = 0 OR (_gap.rank, _gap.fair_hash) <> (_last.rank, _last.fair_hash) THEN
            _count := (SELECT least(2 * count(DISTINCT fair_hash) + 2, 64) FROM unnest(_read));
            _entries := @replace_entry(_entries, NULL, @gap(_last.rank, _last.fair_hash + 1, _count));
        END IF;
        _cursor := @cursor_at(_index.cursors, _last.rank);
        IF _gap.rank <> _last.rank AND _cursor[2] > _last.fair_hash THEN
            _entries := @replace_entry(_entries, NULL, @gap(_last.rank, _cursor[2], 8));
        END IF;
    END IF;
    _index.entries := _entries;
END $$;
