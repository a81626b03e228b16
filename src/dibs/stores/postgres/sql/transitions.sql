-- One task: its row, its history, its receipts, and the transitions that every operation is made of.

-- Writes the changes to the locked task `t`, and updates the counts.
CREATE FUNCTION @save(t @tasks) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    was record;
BEGIN
    SELECT ctid AS address, status, place INTO STRICT was FROM @tasks WHERE id = t.id;
    UPDATE @tasks SET
        status = t.status, place = t.place, run_at = t.run_at, wake_at = t.wake_at,
        started_at = t.started_at, finished_at = t.finished_at, attempts = t.attempts, claims = t.claims,
        worker = t.worker, token = t.token, open_edges = t.open_edges, failed_edges = t.failed_edges,
        awaits = t.awaits, stopped_by = t.stopped_by, limits = t.limits, gate = t.gate, suspect = t.suspect,
        replayed = t.replayed, progress = t.progress, error = t.error, result = t.result,
        plain = plain AND t.limits->0 IS NULL, group_id = @group_id(fair, t.limits)
    WHERE ctid = was.address;
    IF was.status <> t.status OR (was.place = 'timer') <> (t.place = 'timer') THEN
        PERFORM @count_in(t.queue, t.name, was.status, was.place, -1),
            @count_in(t.queue, t.name, t.status, t.place, 1);
    END IF;
END $$;

-- Returns the id of the unfinished task that has the unique string `_uniq`, or null.
CREATE FUNCTION @holder(_uniq text) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT id FROM @tasks
        WHERE uniq IS NOT NULL AND @index_key(uniq) = @index_key(_uniq) AND place <> 'final'
    );
END $$;

-- Returns whether a task with the unique string `_uniq` was cancelled and may still be running.
CREATE FUNCTION @unique_is_leased(_uniq text) RETURNS bool LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM @cancelled_leases WHERE uniq IS NOT NULL AND @index_key(uniq) = @index_key(_uniq)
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

-- Adds an entry of `_kind` and `_data` to the history of the task `t`, with its attempt if it is running.
CREATE FUNCTION @add_entry(t @tasks, _kind text, _data bytea = NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF t.place = 'leased' THEN
        PERFORM @append_entry(t.id, @now(), _kind, _data, t.attempts, t.worker, t.started_at, t.token);
    ELSE
        PERFORM @append_entry(t.id, @now(), _kind, _data);
    END IF;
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

-- Saves the queued or retrying task `t` in the place that its due time, limits and any cancelled lease give
-- it.
CREATE FUNCTION @schedule(t @tasks) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    t.gate := NULL;
    IF t.run_at > @now() THEN
        t.place := 'timer';
        t.wake_at := t.run_at;
    ELSE
        t.wake_at := CASE WHEN t.claims = 0 THEN t.run_at + t.expires END;
        t.gate := t.limits->0->>0;
        t.place := CASE WHEN t.gate IS NULL THEN 'ready' ELSE 'backlog' END;
        IF t.uniq IS NOT NULL OR t.replayed THEN
            IF EXISTS (SELECT FROM @cancelled_leases WHERE task = t.id) OR @unique_is_leased(t.uniq) THEN
                t.place := 'parked';
                t.gate := NULL;
            END IF;
        END IF;
    END IF;
    PERFORM @save(t), @notify();
    PERFORM @refresh_head(t.gate, t.queue, t.name);
END $$;

-- Saves the task `t` as waiting, until the time `_until` if that is given.
CREATE FUNCTION @block(t @tasks, _until bigint = NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    t.status := 'waiting';
    t.place := 'blocked';
    t.wake_at := _until;
    PERFORM @save(t);
    IF _until IS NOT NULL THEN
        PERFORM @notify();
    END IF;
END $$;

-- Queues the waiting task `t`.
CREATE FUNCTION @unblock(t @tasks) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    t.status := 'queued';
    t.awaits := NULL;
    t.run_at := greatest(t.run_at, @now());
    PERFORM @schedule(t);
END $$;

-- Gives the task `t` the final `_status`. If it was running, the caller frees its slots.
CREATE FUNCTION @finish(t @tasks, _status text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _gate text := t.gate;
BEGIN
    t.status := _status;
    t.place := 'final';
    t.finished_at := @now();
    t.gate := NULL;
    t.awaits := NULL;
    IF _status = 'completed' THEN
        t.wake_at := @now() + coalesce(t.keep, {KEEP_COMPLETED});
        DELETE FROM @edges WHERE child = t.id;
        t.open_edges := 0;
        t.failed_edges := 0;
    ELSE
        t.wake_at := @now() + coalesce(t.keep, {KEEP_FAILED});
        t.token := NULL;
    END IF;
    IF _status = 'dead_letter' THEN
        PERFORM @tally(t, 'dead_letter');
    END IF;
    PERFORM @save(t), @mark(t.id);
    PERFORM @refresh_head(_gate, t.queue, t.name), @remove_user(t.limits);
END $$;

-- Cancels the task `t` with `_error` and an entry of `_kind`. If it is running, its lease lives on.
CREATE FUNCTION @cancel(t @tasks, _kind text, _error bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @add_entry(t, _kind, _error);
    IF t.place = 'leased' THEN
        INSERT INTO @cancelled_leases (lease, wake_at, task, token, uniq, limits)
        VALUES (t.lease, t.wake_at, t.id, t.token, t.uniq, t.limits);
        PERFORM @notify();
    END IF;
    t.error := _error;
    PERFORM @finish(t, 'cancelled');
END $$;

-- Ends the cancelled lease of the task `_id`, frees its slots, and schedules the tasks parked behind it.
CREATE FUNCTION @end_cancelled_lease(_id text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended @cancelled_leases;
    t @tasks;
    _parked text;
BEGIN
    DELETE FROM @cancelled_leases WHERE task = _id RETURNING * INTO ended;
    PERFORM @free_slots(ended.limits);
    FOREACH _parked IN ARRAY ARRAY[_id, @holder(ended.uniq)] LOOP
        t := @lock_task(_parked);
        IF t.place = 'parked' THEN
            PERFORM @schedule(t);
        END IF;
    END LOOP;
END $$;
