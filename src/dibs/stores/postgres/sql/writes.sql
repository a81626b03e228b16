-- What running handlers write. A batch is applied one kind of write at a time, for all of its tasks together.
-- A Write is a JSON object that has only the fields that are set. docs/internals/runs.md has the rules.

-- Applies the WriteBatch `_batch`, unless it is a resend. Returns [now, a Written for each Write]. The
-- receipt holds the batch's number and, by task, the verdicts and permits other than a plain 'ok'.
CREATE FUNCTION @write(_batch jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _key text := 'write:' || (_batch->>'writer');
    -- A resend may overtake the first try.
    _done text := pg_advisory_xact_lock(@lock_key(_key));
    _receipt jsonb := @latest_receipt(_key);
    _writes jsonb := _batch->'writes';
    _verdicts jsonb;
    _permits jsonb;
    _existing jsonb;
    checked record;
    applied record;
BEGIN
    IF _receipt IS NULL OR _receipt->0 < _batch->'number' THEN
        checked := @check_writes(_writes);
        applied := @apply_writes(checked.accepted, '{}');
        _verdicts := checked.verdicts;
        _permits := applied.permits;
        _existing := applied.existing;
        _done := @put_receipt(
            @receipt_in(_key, (_batch->'number')::bigint),
            jsonb_build_array(_batch->'number', _verdicts, _permits)::text
        );
    ELSIF _receipt->0 = _batch->'number' THEN
        _verdicts := _receipt->1;
        _permits := _receipt->2;
        _existing := @existing_steps(ARRAY(
            SELECT w FROM jsonb_array_elements(_writes) w WHERE NOT _verdicts ? (w->>'task_id')
        ));
    ELSE
        SELECT jsonb_object_agg(w->>'task_id', 'stale') INTO _verdicts FROM jsonb_array_elements(_writes) w;
    END IF;
    IF _verdicts = '{}' AND _permits = '{}' AND _existing = '{}' THEN
        RETURN json_build_array(@now(), array_fill('["ok"]'::json, ARRAY[jsonb_array_length(_writes)]));
    END IF;
    RETURN json_build_array(@now(), ARRAY(
        SELECT json_build_array(
            coalesce(_verdicts->>id, 'ok'), coalesce(_existing->id, '[]'), coalesce(_permits->id, '[]')
        ) FROM jsonb_array_elements(_writes) w, jsonb_extract_path_text(w, 'task_id') id
    ));
END $$;

-- Locks the tasks of the `_writes` and checks their tokens. Returns the writes that may go ahead, and the
-- Verdicts on the others by task.
CREATE FUNCTION @check_writes(_writes jsonb, OUT accepted jsonb, OUT verdicts jsonb) LANGUAGE plpgsql AS $$
DECLARE
    _others jsonb[] := ARRAY(
        SELECT w FROM (SELECT jsonb_array_elements(_writes) AS w) writes WHERE (
            SELECT true FROM @tasks
            WHERE id = w->>'task_id' AND token = w->>'token' AND place || '' = 'leased'
            FOR NO KEY UPDATE SKIP LOCKED
        ) IS NULL
    );
    _write jsonb;
    _verdict text;
    t @tasks;
BEGIN
    verdicts := '{}';
    FOREACH _write IN ARRAY _others LOOP
        t := @lock_task(_write->>'task_id');
        IF _write->>'token' IS NOT NULL OR t.id IS NULL THEN
            _verdict := @check_token(t, _write->>'token');
        ELSIF _write ?| '{acquire,release}' OR _write ? 'steps' AND t.fence > 0 THEN
            _verdict := 'wrong_state';
        ELSE
            _verdict := 'ok';
            UPDATE @tasks SET may_have_steps = true
            WHERE id = t.id AND _write ? 'steps' AND NOT may_have_steps;
        END IF;
        IF _verdict <> 'ok' THEN
            verdicts := verdicts || jsonb_build_object(_write->>'task_id', _verdict);
        END IF;
    END LOOP;
    accepted := _writes;
    IF verdicts <> '{}' THEN
        SELECT jsonb_agg(w) INTO accepted FROM jsonb_array_elements(_writes) w
        WHERE NOT verdicts ? (w->>'task_id');
    END IF;
END $$;

-- Applies the list `_writes`, whose tasks are locked. Their steps get the `_aliases`. Returns, by task, the
-- Steps that existed already and the answers to requests for permits.
CREATE FUNCTION @apply_writes(_writes jsonb, _aliases jsonb, OUT existing jsonb, OUT permits jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    _done text;
BEGIN
    IF jsonb_path_exists(_writes, '$[*].lines') THEN
        _done := @add_lines(_writes);
    END IF;
    IF jsonb_path_exists(_writes, '$[*].progress') THEN
        UPDATE @tasks SET progress = @bytes(w->>'progress') FROM jsonb_array_elements(_writes) w
        WHERE w ? 'progress' AND id = w->>'task_id';
    END IF;
    IF jsonb_path_exists(_writes, '$[*].appends') THEN
        PERFORM @append(array_agg(id), array_agg(e->>0), array_agg(@bytes(e->>1))) FROM (
            SELECT w->>'task_id' AS id, jsonb_array_elements(w->'appends') AS e
            FROM jsonb_array_elements(_writes) w
        ) appends;
    END IF;
    IF jsonb_path_exists(_writes, '$[*].forget') THEN
        DELETE FROM @steps WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM @steps WHERE task = w->>'task_id' AND name = forgotten)
            FROM jsonb_array_elements(_writes) w, jsonb_array_elements_text(w->'forget') forgotten
        ));
    END IF;
    existing := CASE
        WHEN jsonb_path_exists(_writes, '$[*].steps') THEN @add_steps(_writes, _aliases) ELSE '{}'
    END;
    IF jsonb_path_exists(_writes, '$[*].unwatch') THEN
        PERFORM @unwatch(array_agg(w->>'task_id'), array_agg(parent))
        FROM jsonb_array_elements(_writes) w, jsonb_array_elements_text(w->'unwatch') parent;
    END IF;
    permits := '{}';
    IF jsonb_path_exists(_writes, '$[*].corrections') OR jsonb_path_exists(_writes, '$[*].release')
        OR jsonb_path_exists(_writes, '$[*].acquire')
    THEN
        permits := coalesce(@apply_permits(ARRAY(
            SELECT w FROM jsonb_array_elements(_writes) w WHERE w ?| '{corrections,release,acquire}'
        )), '{}');
    END IF;
END $$;

-- Adds the lines of the `_writes` to their tasks' histories, and drops the oldest entries of a full one.
CREATE FUNCTION @add_lines(_writes jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
BEGIN
    WITH histories AS MATERIALIZED (
        SELECT w->>'task_id' AS id, w->'lines' AS lines, last,
            last + jsonb_array_length(w->'lines') - {MAX_ENTRIES} AS dropped
        FROM jsonb_array_elements(_writes) w, LATERAL (
            SELECT coalesce(max(n), 0) AS last FROM @entries WHERE task = w->>'task_id'
        ) latest WHERE w ? 'lines'
    ), trimmed AS (
        DELETE FROM @entries WHERE ctid = ANY (ARRAY(
            SELECT e.ctid FROM histories h, LATERAL (
                SELECT ctid FROM @entries WHERE task = h.id AND n <= h.dropped OFFSET 0
            ) e WHERE h.dropped > 0
        ))
    )
    INSERT INTO @entries (n, at, attempt, task, kind, data)
    SELECT last + i, _now, 0, id, 'line', @bytes(line)
    FROM histories, jsonb_array_elements_text(lines) WITH ORDINALITY u(line, i) WHERE last + i > dropped;
END $$;

-- Returns whether the task `_id` has a step. Each claim that says so costs its worker a call to read them.
CREATE FUNCTION @has_steps(_id text) RETURNS bool LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @steps WHERE task = _id);
END $$;

-- Returns the position for the next step of the locked task `_id`.
CREATE FUNCTION @next_position(_id text) RETURNS TABLE ("position" bigint) LANGUAGE sql STABLE AS $$
    SELECT greatest(@now(), max(coalesce(s.position, s.at)) + 1) FROM @steps s WHERE task = _id
$$;

-- Returns, by task, those steps of the `_writes` that are stored.
CREATE FUNCTION @existing_steps(_writes jsonb[]) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT jsonb_object_agg(w->>'task_id', found.steps) FROM unnest(_writes) w, LATERAL (
            SELECT json_agg(step ORDER BY first) AS steps FROM (
                SELECT e->>0 AS name, min(i) AS first
                FROM jsonb_array_elements(w->'steps') WITH ORDINALITY u(e, i) GROUP BY 1
            ) named, LATERAL (
                SELECT @step(s) AS step FROM @steps s WHERE task = w->>'task_id' AND name = named.name LIMIT 1
            ) stored
        ) found WHERE found.steps IS NOT NULL
    ), '{}');
END $$;

-- Stores those steps of the `_writes` that do not exist, with `_aliases`. Returns the others, by task.
CREATE FUNCTION @add_steps(_writes jsonb, _aliases jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _existing jsonb;
BEGIN
    WITH asked AS MATERIALIZED (
        SELECT DISTINCT ON (n, (e->>0) COLLATE "C") n, i, w->>'task_id' AS id, e, next.position,
            (SELECT @step(s) FROM @steps s WHERE task = w->>'task_id' AND name = e->>0) AS stored
        FROM jsonb_array_elements(_writes) WITH ORDINALITY writes(w, n), @next_position(w->>'task_id') next,
            jsonb_array_elements(w->'steps') WITH ORDINALITY steps(e, i)
        WHERE w ? 'steps' ORDER BY n, (e->>0) COLLATE "C", i
    ), added AS (
        INSERT INTO @steps (at, position, task, name, aliases, value, info)
        SELECT coalesce(nullif((e->3)::bigint, 0), _now),
            position + row_number() OVER (PARTITION BY n ORDER BY i) - 1, id, e->>0, _aliases, @bytes(e->>1),
            @bytes(e->>2)
        FROM asked WHERE stored IS NULL
    )
    SELECT jsonb_object_agg(id, steps) INTO _existing FROM (
        SELECT id, json_agg(stored ORDER BY i) AS steps FROM asked WHERE stored IS NOT NULL GROUP BY id
    ) found;
    RETURN coalesce(_existing, '{}');
END $$;

-- Checks `_token` and looks for the step `_name` of the task `_id`, without locking the task. Returns null if
-- the step may be saved, and otherwise the reply of `save_step`. A null token is an operator's.
CREATE FUNCTION @check_step(_id text, _token text, _name text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    t @tasks;
    _verdict text;
BEGIN
    SELECT * INTO t FROM @tasks WHERE id = _id;
    _verdict := CASE
        WHEN _token IS NOT NULL OR t.id IS NULL THEN @check_token(t, _token)
        WHEN t.fence > 0 THEN 'wrong_state' ELSE 'ok'
    END;
    IF _verdict <> 'ok' THEN
        RETURN json_build_array(_verdict, NULL, false);
    END IF;
    RETURN (SELECT json_build_array('ok', @step(s), false) FROM @steps s WHERE task = _id AND name = _name);
END $$;

-- Applies `_write`, which has one step, enqueues `_inserts` and publishes `_messages`. With `_atomic` the
-- handler's own writes are in this transaction, so it refuses unless the step is new. Returns [Verdict, Step,
-- whether it was just written]; a step that was just written comes without its value.
-- The task is locked last, so that its renewal never waits behind an insert that is itself waiting.
CREATE FUNCTION @save_step(_write jsonb, _inserts jsonb, _messages jsonb, _atomic bool) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _id text := _write->>'task_id';
    _token text := _write->>'token';
    _name text := _write->'steps'->0->>0;
    _answer json := @check_step(_id, _token, _name);
    _answers text[];
    _aliases jsonb;
    _held bool;
BEGIN
    IF _answer IS NULL THEN
        _answers := @enqueue(_inserts, _atomic);
        IF _messages <> '[]' THEN
            PERFORM @publish(_messages, _atomic);
        END IF;
        IF _atomic AND _write ?| '{corrections,release,acquire}' THEN
            -- Starting again would lose the handler's work, so wait for the limits here.
            PERFORM @wait_for_limits(@permit_keys(ARRAY[_write]));
        END IF;
        _held := CASE WHEN _token IS NULL THEN (@check_writes(jsonb_build_array(_write))).accepted IS NOT NULL
            ELSE @wait_for_claim(_id, _token)
        END;
        IF _held AND NOT EXISTS (SELECT FROM @steps WHERE task = _id AND name = _name) THEN
            SELECT coalesce(jsonb_object_agg(asked, answer), '{}') INTO _aliases
            FROM unnest(ARRAY(SELECT id FROM @inserts(_inserts)), _answers) u(asked, answer)
            WHERE answer <> asked;
            PERFORM @apply_writes(jsonb_build_array(_write), _aliases);
            RETURN (
                SELECT json_build_array(
                    'ok', json_build_array(name, '', at, aliases, @base64(info), position), true
                ) FROM @steps WHERE task = _id AND name = _name
            );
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
CREATE FUNCTION @end_atomic(_clock bigint, _lock_timeout int, _args jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _reply text := @call('end_atomic', _clock, _lock_timeout, _args);
BEGIN
    IF _reply::json->>0 IS NOT NULL THEN
        RAISE SQLSTATE 'DB002' USING MESSAGE = 'the step was refused', DETAIL = _reply;
    END IF;
    RETURN _reply;
END $$;

-- Never returns. `begin_atomic` in statements.sql has it run if a handler commits by itself.
CREATE FUNCTION @forbid_commit() RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'DB004' USING MESSAGE = 'ctx.atomic commits for you, together with the step';
END $$;
