-- What an operator does: cancel, replay, delete, signal and pause.

-- Applies `_change` to as many of its tasks as one call may. Returns their Verdicts, and the same to a
-- resend.
CREATE FUNCTION @change(_change jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _key text := 'change:' || (_change->>'request');
    _action text := _change->>'action';
    _ids text[] := @texts(_change->'ids');
    _verdicts text[] := '{}';
    _changed text[];
    _id text;
    t @tasks;
BEGIN
    -- A resend may overtake the first try.
    PERFORM @lock_keys(ARRAY['request ' || (_change->>'request')]);
    IF @receipt(_key) IS NOT NULL THEN
        RETURN @receipt(_key);
    END IF;
    PERFORM @admit_arrivals(true);
    _ids := @within_change(_ids, _related => _action <> 'cancel');
    PERFORM @lock_tasks(_ids);
    IF _action = 'cancel' THEN
        PERFORM @admit(array_agg(id)) FROM @tasks WHERE id = ANY (_ids) AND place || '' = 'arriving';
    END IF;
    FOREACH _id IN ARRAY _ids LOOP
        t := @lock_task(_id);
        -- It was committed after the others were admitted, and its limits have yet to count it.
        IF _action = 'cancel' AND t.place = 'arriving' THEN
            PERFORM @retry();
        END IF;
        -- Tasks are cancelled together at the end, so one that is named twice has not ended yet.
        IF _action = 'cancel' AND _id = ANY (_changed) THEN
            SELECT 'cancelled', 'final', @now() INTO t.status, t.place, t.finished_at;
        END IF;
        _verdicts := _verdicts || @change_one(_change, t);
        IF _verdicts[cardinality(_verdicts)] = 'ok' THEN
            _changed := _changed || _id;
        END IF;
    END LOOP;
    IF _action = 'cancel' THEN
        PERFORM @cancel_all(_changed, 'cancelled', @bytes(_change->>'error'));
    ELSIF _action <> 'delete' THEN
        PERFORM @resume(_changed);
    END IF;
    PERFORM @put_receipt(_key, to_json(_verdicts)::text), @settle_edges({BATCH_SIZE});
    IF (_change->'descendants')::bool THEN
        PERFORM pg_advisory_xact_lock(@lock_key('spawning')); -- See `lock_spawners`.
    END IF;
    RETURN to_json(_verdicts);
END $$;

-- Returns the Verdict on `_change` for the locked task `t`. If that is 'ok', it has deleted or reset the
-- task, or the caller is to cancel it.
CREATE FUNCTION @change_one(_change jsonb, t @tasks) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _action text := _change->>'action';
    _older_than bigint := _change->>'older_than';
BEGIN
    IF t.id IS NULL THEN
        RETURN 'missing';
    ELSIF t.status <> _change->>'status'
        OR coalesce(@now() - t.finished_at, _older_than - 1) < _older_than
    THEN
        RETURN 'skipped';
    END IF;
    IF _action = 'cancel' AND (_change->'descendants')::bool THEN
        UPDATE @tasks SET cancels_spawned = true WHERE id = t.id AND NOT cancels_spawned;
    END IF;
    IF (t.place = 'final') = (_action = 'cancel') THEN
        RETURN 'wrong_state';
    ELSIF _action = 'cancel' THEN
        RETURN 'ok';
    ELSIF _action = 'delete' THEN
        RETURN CASE WHEN @delete(t.id) IS NULL THEN 'needed' ELSE 'ok' END;
    ELSIF t.status = 'completed' AND EXISTS (
        SELECT FROM @children(t.id) c WHERE (SELECT place FROM @tasks WHERE id = c.child) <> 'final'
    ) THEN
        RETURN 'needed';
    END IF;
    RETURN @reset(t, 'replayed', _action = 'replay_fresh' OR t.status = 'completed');
END $$;

-- Keeps `_value` as the step `_name` of the task `_id`, and wakes the task if it awaits it. Returns the
-- Verdict, which stays 'ok' for a `_request` that got that once.
CREATE FUNCTION @signal(_id text, _name text, _value bytea, _request text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _kept bytea;
BEGIN
    -- A task that is arriving may be about to fail with its parent.
    PERFORM @admit_arrivals(true) FROM @tasks WHERE id = _id AND place || '' = 'arriving';
    t := @lock_task(_id);
    IF @receipt('signal:' || _request) IS NOT NULL THEN
        RETURN 'ok';
    END IF;
    _kept := (SELECT value FROM @steps WHERE task = _id AND name = _name);
    IF t.id IS NULL THEN
        RETURN 'missing';
    ELSIF _kept IS NOT NULL THEN
        PERFORM @put_receipt('signal:' || _request) WHERE _kept = _value AND _request IS NOT NULL;
        RETURN CASE WHEN _kept = _value THEN 'ok' WHEN _kept = '' THEN 'timed_out' ELSE 'conflict' END;
    ELSIF t.place = 'final' THEN
        RETURN 'wrong_state';
    END IF;
    INSERT INTO @steps (at, position, task, name, aliases, value)
    SELECT @now(), position, _id, _name, '{}', _value FROM @next_position(_id);
    PERFORM @put_receipt('signal:' || _request) WHERE _request IS NOT NULL;
    IF t.place = 'blocked' AND coalesce(t.wait->0 ? _name, t.awaits = _name) THEN
        PERFORM @schedule(ARRAY[_id]);
    END IF;
    RETURN 'ok';
END $$;

-- Adds the pause of `_queue` and `_name` if `_paused`, and otherwise removes it, once for each `_request`.
-- Returns `_paused`.
CREATE FUNCTION @pause(_queue text, _name text, _paused bool, _request text) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    IF _request IS NOT NULL THEN
        PERFORM @lock_keys(ARRAY['request ' || _request]);
        IF @receipt('pause:' || _request) IS NOT NULL THEN
            RETURN to_json(_paused);
        END IF;
        PERFORM @put_receipt('pause:' || _request);
    END IF;
    IF _paused THEN
        INSERT INTO @pauses (queue, name) VALUES (_queue, _name) ON CONFLICT DO NOTHING;
        PERFORM @wake_for_pause();
    ELSE
        DELETE FROM @pauses WHERE queue = _queue AND name = _name;
        PERFORM @notify();
    END IF;
    RETURN to_json(_paused);
END $$;
