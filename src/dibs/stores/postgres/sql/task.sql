-- One task: its token, its unique string and its history. Also receipts.

-- Returns the id of the unfinished task that has the unique string `_uniq`, or null.
CREATE FUNCTION @holder(_uniq text) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT id FROM @tasks
        WHERE uniq IS NOT NULL AND @index_key(uniq) = @index_key(_uniq) AND place <> 'final'
    );
END $$;

-- Returns the Verdict on whether `_token` proves the current claim on the task `t`.
CREATE FUNCTION @token_verdict(t @tasks, _token text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF t.id IS NULL THEN
        RETURN 'missing';
    ELSIF t.place = 'leased' AND t.token = _token THEN
        RETURN 'ok';
    END IF;
    RETURN CASE
        WHEN (SELECT token FROM @cancelled_leases WHERE task = t.id) = _token THEN 'cancelled' ELSE 'stale'
    END;
END $$;

-- Returns `token_verdict` of `t` and `_token`, and tallies a stale token.
CREATE FUNCTION @check_token(t @tasks, _token text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _verdict text := @token_verdict(t, _token);
BEGIN
    IF _verdict = 'stale' THEN
        PERFORM @tally(t, 'stale');
    END IF;
    RETURN _verdict;
END $$;

-- Adds an Entry of `_at`, `_kind`, `_data`, `_attempt`, `_worker`, `_started_at` and `_token` to the history
-- of the task `_id`, and drops the oldest if the history is full.
CREATE FUNCTION @append_entry(
    _id text, _at bigint, _kind text, _data bytea,
    _attempt int = 0, _worker text = NULL, _started_at bigint = NULL, _token text = NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _n bigint := coalesce((SELECT n FROM @entries WHERE task = _id ORDER BY n DESC LIMIT 1), 0) + 1;
BEGIN
    INSERT INTO @entries (n, at, started_at, attempt, task, kind, worker, token, data)
    VALUES (_n, _at, _started_at, _attempt, _id, _kind, _worker, _token, _data);
    IF _n > {MAX_ENTRIES} THEN
        DELETE FROM @entries WHERE task = _id AND n = _n - {MAX_ENTRIES};
    END IF;
END $$;

-- Adds an entry of `_kind` and `_data` to the history of the task `_id`, with its attempt if it is running.
CREATE FUNCTION @add_entry(_id text, _kind text, _data bytea = NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM CASE
        WHEN place = 'leased'
            THEN @append_entry(id, @now(), _kind, _data, attempts, worker, started_at, token)
        ELSE @append_entry(id, @now(), _kind, _data)
    END FROM @tasks WHERE id = _id;
END $$;

-- Returns the value of the receipt `_key`, or null.
CREATE FUNCTION @receipt(_key text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT value FROM @receipts WHERE key = _key);
END $$;

-- Keeps `_value` as the receipt `_key`, for as long as a client may resend.
CREATE FUNCTION @put_receipt(_key text, _value text = '') RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @receipts (wake_at, key, value) VALUES (@now() + {RESEND_WINDOW}, _key, _value)
    ON CONFLICT (key) DO UPDATE SET wake_at = excluded.wake_at, value = excluded.value;
END $$;

-- Returns the value of the latest receipt in the series `_series`, or null.
CREATE FUNCTION @latest_receipt(_series text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT value FROM @receipts WHERE key BETWEEN _series AND _series || ' ~' ORDER BY key DESC LIMIT 1
    );
END $$;

-- Returns the key of the receipt for the request `_number` of `_series`. Each request would leave a dead
-- version that the next has to pass over, so the key changes now and then.
CREATE FUNCTION @receipt_in(_series text, _number bigint) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT _series || ' ' || lpad(to_hex(_number / 32), 16, '0')
$$;

-- Returns the key of the receipt for the enqueue of `_id` from `_origin`. Its value is the task that took its
-- payload, or '' if it was stored and has been deleted.
CREATE FUNCTION @stored_receipt(_id text, _origin bigint) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'stored:' || _id || ':' || _origin::text
$$;
