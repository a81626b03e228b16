-- What a running handler writes: lines, progress and steps.

-- Adds the line `_data` to the task `_id`, once for each `_request`, under `_token` if given. Returns the
-- Verdict.
CREATE FUNCTION @log(_id text, _token text, _request text, _data bytea) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    t @tasks := @lock_task(_id);
    _verdict text;
BEGIN
    IF @receipt('log:' || _request) IS NOT NULL THEN
        RETURN 'ok';
    END IF;
    _verdict := CASE WHEN _token IS NULL AND t.id IS NOT NULL THEN 'ok' ELSE @check_token(t, _token) END;
    IF _verdict = 'ok' THEN
        PERFORM @append_entry(_id, @now(), 'line', _data), @put_receipt('log:' || _request);
    END IF;
    RETURN _verdict;
END $$;

-- Sets the progress of the task `_id` to `_data`, under `_token`. Returns the Verdict.
CREATE FUNCTION @progress(_id text, _token text, _data bytea) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _verdict text := @check_token(@lock_task(_id), _token);
BEGIN
    IF _verdict = 'ok' THEN
        UPDATE @tasks SET progress = _data WHERE id = _id;
    END IF;
    RETURN _verdict;
END $$;

-- Checks `_token` and looks for the step `_name` of the task `_id`, without locking the task. Returns null if
-- the step may be saved, and otherwise the reply of `save_step`.
CREATE FUNCTION @check_step(_id text, _token text, _name text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _verdict text;
BEGIN
    SELECT * INTO t FROM @tasks WHERE id = _id;
    _verdict := @check_token(t, _token);
    IF _verdict <> 'ok' THEN
        RETURN json_build_array(_verdict, NULL, false);
    END IF;
    RETURN (
        SELECT json_build_array('ok', json_build_array(name, @base64(value), at, aliases), false)
        FROM @steps WHERE task = _id AND name = _name
    );
END $$;

-- Under `_token`, saves `_value` as the step `_name` of the task `_id`, and enqueues `_inserts`. With
-- `_atomic` the handler's own writes are in this transaction, so it refuses unless the step is new. Returns
-- [Verdict, Step, whether it was just written]; a step that was just written comes without its value.
-- The task is locked last, so that its renewal never waits behind an insert that is itself waiting.
CREATE FUNCTION @save_step(_id text, _token text, _name text, _value bytea, _inserts jsonb, _atomic bool)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _answer json := @check_step(_id, _token, _name);
    _answers text[];
    _aliases jsonb;
BEGIN
    IF _answer IS NULL THEN
        _answers := @enqueue(_inserts, _atomic);
        IF @wait_for_claim(_id, _token) THEN
            INSERT INTO @steps (at, task, name, aliases, value)
            SELECT @now(), _id, _name, coalesce(jsonb_object_agg(asked, answer), '{}'), _value
            FROM unnest(ARRAY(SELECT id FROM @inserts(_inserts)), _answers) u(asked, answer)
            WHERE answer <> asked
            ON CONFLICT DO NOTHING RETURNING aliases INTO _aliases;
            IF FOUND THEN
                RETURN json_build_array('ok', json_build_array(_name, '', @now(), _aliases), true);
            END IF;
        END IF;
    END IF;
    IF _atomic THEN
        PERFORM @refuse('superseded');
    ELSIF _answer IS NULL THEN
        PERFORM @retry();
    END IF;
    RETURN _answer;
END $$;

-- Saves the step of a handler's transaction. Returns what `call` does for `_clock`, `_lock_timeout` and
-- `_args`, but raises on a refusal, so that the COMMIT sent along with it is skipped.
CREATE FUNCTION @end_atomic(_clock bigint, _lock_timeout int, _args jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _reply json := @call('end_atomic', _clock, _lock_timeout, _args);
BEGIN
    IF _reply->>0 IS NOT NULL THEN
        RAISE SQLSTATE 'DB002' USING MESSAGE = 'the step was refused', DETAIL = _reply::text;
    END IF;
    RETURN _reply;
END $$;

-- Never returns. `begin_atomic` in statements.sql has it run if a handler commits by itself.
CREATE FUNCTION @forbid_commit() RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB004' USING MESSAGE = 'ctx.atomic commits for you, together with the step';
END $$;
