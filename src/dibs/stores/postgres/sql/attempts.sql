-- What a running handler writes: lines, progress and steps.

CREATE FUNCTION @log(_id text, _token text, _request text, _data bytea) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    t @tasks := @task(_id);
    _verdict text;
BEGIN
    IF @receipt('log:' || _request) IS NOT NULL THEN
        RETURN 'ok';
    END IF;
    _verdict := CASE WHEN _token IS NULL AND t.id IS NOT NULL THEN 'ok' ELSE @check(t, _token) END;
    IF _verdict = 'ok' THEN
        PERFORM @append(_id, @now(), 'line', _data), @put_receipt('log:' || _request);
    END IF;
    RETURN _verdict;
END $$;

CREATE FUNCTION @progress(_id text, _token text, _data bytea) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _verdict text := @check(@task(_id), _token);
BEGIN
    IF _verdict = 'ok' THEN
        UPDATE @tasks SET progress = _data WHERE id = _id;
    END IF;
    RETURN _verdict;
END $$;

-- [verdict, the step if it exists], without locking the task; or null if the step may be saved.
CREATE FUNCTION @check_step(_id text, _token text, _name text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _verdict text;
BEGIN
    SELECT * INTO t FROM @tasks WHERE id = _id;
    _verdict := @check(t, _token);
    IF _verdict <> 'ok' THEN
        RETURN json_build_array(_verdict, NULL);
    END IF;
    RETURN (SELECT json_build_array('ok', @step_json(s)) FROM @steps s WHERE task = _id AND name = _name);
END $$;

-- The task is locked last, so that its renewal never waits behind an insert that is itself waiting.
-- With `_atomic`, the handler's own writes are in this transaction, and any answer but a new step refuses.
CREATE FUNCTION @save_step(_id text, _token text, _name text, _value bytea, _inserts jsonb, _atomic bool)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _answer json := @check_step(_id, _token, _name);
    _answers text[];
    t @tasks;
    s @steps;
BEGIN
    IF _answer IS NULL THEN
        _answers := @enqueue(_inserts, _atomic);
        t := @task(_id);
        IF @guard(t, _token) = 'ok' THEN
            INSERT INTO @steps
            SELECT @now(), _id, _name, coalesce(jsonb_object_agg(asked, answer), '{}'), _value
            FROM unnest(ARRAY(SELECT id FROM @inserts(_inserts)), _answers) u(asked, answer)
            WHERE answer <> asked
            ON CONFLICT DO NOTHING RETURNING * INTO s;
            IF FOUND THEN
                RETURN json_build_array('ok', @step_json(s));
            END IF;
        END IF;
        PERFORM @start_again();
    ELSIF _atomic THEN
        PERFORM @refuse('superseded');
    END IF;
    RETURN _answer;
END $$;

-- Raises on a refusal, so that the COMMIT sent along with it is skipped.
CREATE FUNCTION @end_atomic(_clock bigint, _patience int, _args jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _reply json := @call('end_atomic', _clock, _patience, _args);
BEGIN
    IF _reply->>0 IS NOT NULL THEN
        RAISE SQLSTATE 'DB002' USING MESSAGE = 'the step was refused', DETAIL = _reply::text;
    END IF;
    RETURN _reply;
END $$;

CREATE FUNCTION @forbid_commit() RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB004' USING MESSAGE = 'ctx.atomic commits for you, together with the step';
END $$;
