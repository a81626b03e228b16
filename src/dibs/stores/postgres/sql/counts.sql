-- Counts. A call gathers its changes in a setting, and writes them at its end to rows that nobody else holds.

-- Adds `_n` to the count `_what` of the lane of `_queue` and `_name`.
CREATE FUNCTION @count(_queue text, _name text, _what text, _n bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF octet_length(set_config('dibs.counts',
        current_setting('dibs.counts') || ',' || json_build_array(_queue, _name, _what, _n), true)) > 8000
    THEN
        PERFORM @flush_counts();
    END IF;
END $$;

-- Adds one to the tally `_what` of the lane of the task `t`.
CREATE FUNCTION @tally(t @tasks, _what text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @count(t.queue, t.name, '+' || _what, 1);
END $$;

-- Counts `_n` more tasks in `_status` and `_place` in the lane of `_queue` and `_name`.
CREATE FUNCTION @count_in(_queue text, _name text, _status text, _place text, _n bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @count(_queue, _name, _status, _n);
    IF _place = 'timer' THEN
        PERFORM @count(_queue, _name, 'timer', _n);
    END IF;
END $$;

-- Returns the histogram's bucket for a run that `_took` this long.
CREATE FUNCTION @run_bucket(_took bigint) RETURNS int LANGUAGE sql IMMUTABLE AS $$
    SELECT width_bucket(_took - 1, {RUN_BUCKETS})
$$;

-- Tallies for the lane of `_queue` and `_name` `_n` completions in `_bucket`, which together `_took` this
-- long.
CREATE FUNCTION @tally_runs(_queue text, _name text, _bucket int, _n bigint, _took bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @count(_queue, _name, '+completed', _n), @count(_queue, _name, '+run_time', _took),
        @count(_queue, _name, '+run_le_' || _bucket, _n);
END $$;

-- Writes the changes that `count` has gathered.
CREATE FUNCTION @flush_counts() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _gathered text := current_setting('dibs.counts');
    -- At a stricter isolation level, updating a shared row would fail the caller's transaction.
    _unmerged bool := current_setting('transaction_isolation') <> 'read committed';
    _rows tid[];
    _sums bigint[];
    c record;
BEGIN
    IF _gathered = '' THEN
        RETURN;
    END IF;
    _gathered := '[' || substr(_gathered, 2) || ']' || set_config('dibs.counts', '', true);
    FOR c IN
        SELECT s.*, (
            SELECT ctid FROM @counts x
            WHERE NOT _unmerged AND NOT x.unmerged
                AND x.queue = s.queue AND x.name = s.name AND x.what = s.what
            LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
        ) AS address FROM (
            SELECT e->>0 AS queue, e->>1 AS name, e->>2 AS what, sum((e->3)::bigint)::bigint AS n
            FROM jsonb_array_elements(_gathered::jsonb) e GROUP BY 1, 2, 3
        ) s WHERE s.n <> 0
    LOOP
        IF c.address IS NULL THEN
            INSERT INTO @counts (n, unmerged, queue, name, what)
            VALUES (c.n, _unmerged, c.queue, c.name, c.what);
            INSERT INTO @lanes (queue, name) SELECT c.queue, c.name
            WHERE NOT EXISTS (SELECT FROM @lanes l WHERE l.queue = c.queue AND l.name = c.name);
        ELSE
            _rows := _rows || c.address;
            _sums := _sums || c.n;
        END IF;
    END LOOP;
    -- Only a later statement is sure to see the versions that were locked.
    UPDATE @counts SET n = n + _sums[array_position(_rows, ctid)] WHERE ctid = ANY (_rows);
END $$;

-- Adds one batch of the unmerged rows to the shared ones.
CREATE FUNCTION @merge_counts() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    IF NOT EXISTS (SELECT FROM @counts WHERE unmerged) THEN
        RETURN;
    END IF;
    FOR c IN
        WITH gone AS (
            DELETE FROM @counts WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM @counts WHERE unmerged LIMIT 4 * {BATCH_SIZE} FOR UPDATE SKIP LOCKED
            )) RETURNING queue, name, what, n
        ) SELECT queue, name, what, sum(n)::bigint AS n FROM gone GROUP BY 1, 2, 3
    LOOP
        PERFORM @count(c.queue, c.name, c.what, c.n);
    END LOOP;
    PERFORM @flush_counts();
END $$;
