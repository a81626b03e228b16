-- Failure hooks: the task that is enqueued in the transaction that makes a dead letter.

-- Returns the Hook that a worker has stored for the handler `_name`, or null.
CREATE FUNCTION @handlers_hook(_name text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    _entry bytea := (SELECT value FROM @key_value({HOOKS}, _name));
    _hook jsonb;
BEGIN
    IF _entry IS NULL THEN
        RETURN NULL;
    END IF;
    BEGIN
        _hook := convert_from(_entry, 'UTF8');
        IF jsonb_typeof(_hook) = 'array' AND jsonb_typeof(_hook->0) = 'string' THEN
            RETURN jsonb_build_array(
                _hook->0, coalesce(_hook->>1, 'default'), coalesce((_hook->2)::bigint, 0)
            );
        END IF;
    EXCEPTION WHEN data_exception THEN
        NULL;
    END;
    -- Raising would keep this outcome, and all that are sent with it, from ever being recorded.
    RAISE WARNING 'dibs: the failure hook that is stored for % cannot be read, so none is enqueued', _name;
    RETURN NULL;
END $$;

-- Enqueues the hooks of the tasks `_ids`, which have just become dead letters. The payload repeats
-- core/hooks.py. An id starts with the time, as those that clients make do.
CREATE FUNCTION @enqueue_hooks(_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now bigint := @now();
    _counts json;
    _groups @group_key[];
    _seqs bigint[];
BEGIN
    WITH inserted AS (
        INSERT INTO @tasks (
            seq, id, name, queue, priority, status, place, run_at, created_at, origin, cost,
            runs_after_failure, fair, fair_hash, group_id, spec, payload
        )
        SELECT nextval('@seq'),
            lpad(to_hex(_now / 1000), 12, '0')
                || left(encode(sha256(uuid_send(gen_random_uuid())), 'hex'), 20),
            hook->>0, hook->>1, (hook->2)::bigint, 'queued', 'ready', _now, _now, 0, 1, false, fair,
            fair_hash, @group_id(fair, NULL), '',
            convert_to(
                '{"failure":{"task_id":' || to_json(id) || ',"name":' || to_json(name) || ',"payload":',
                'UTF8'
            ) || payload || ',"error":' || coalesce(nullif(error, {LOST}), {LOST_AS_JSON}) || '}}'
        FROM unnest(_ids) i, LATERAL (
            SELECT id, name, fair, fair_hash, payload, error,
                coalesce(on_failure, @handlers_hook(name)) AS hook
            FROM @tasks WHERE id = i OFFSET 0
        ) dead WHERE hook IS NOT NULL
        RETURNING queue, name, group_id, seq
    )
    SELECT json_agg(@counted(queue, name, 'queued', 'ready', 1)),
        array_agg((queue, name, group_id)::@group_key), array_agg(seq)
    INTO _counts, _groups, _seqs FROM inserted;
    IF _groups IS NOT NULL THEN
        PERFORM @add_counts(_counts), @refresh_heads(_groups), @add_to_blocks(_seqs), @notify();
    END IF;
END $$;
