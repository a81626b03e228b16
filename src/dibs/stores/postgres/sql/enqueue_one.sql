-- The fast insert, for one task that `allows_fast_insert_in_group`. Such a task is ready at once.

-- Stores the task in the fewest statements. `_clock` stands in for the time in tests. `_id`, `_name`,
-- `_queue`, `_payload`, `_spec`, `_priority`, `_max_attempts`, `_keep`, `_digest` and `_origin` are its
-- InsertParams. `_extras` has the others that are not None, or is null if all of those have their defaults.
-- Returns the time, or null if it leaves the task to `enqueue`.
CREATE FUNCTION @enqueue_one(
    _clock bigint, _id text, _name text, _queue text, _payload bytea, _spec bytea, _priority bigint,
    _max_attempts bigint, _keep bigint, _digest text, _origin bigint, _extras jsonb = NULL
) RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = 100 AS $$
DECLARE
    _now bigint := coalesce(_clock, @clock());
    _seq bigint;
    _group_id bigint;
    _has_head bool;
    _done text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN NULL;
    END IF;
    INSERT INTO @tasks (
        seq, id, name, queue, status, place, priority, run_at, created_at, max_attempts, keep, digest, origin,
        runs_after_failure, spec, payload, spawned_by, labels, on_failure, limits, cost, fair, fair_hash,
        group_id
    ) VALUES (
        nextval('@seq'), _id, _name, _queue, 'queued', 'ready', _priority, _now, _now, _max_attempts, _keep,
        _digest, _origin, false, _spec, _payload, _extras->>'spawned_by', nullif(_extras->'labels', '[]'),
        _extras->'on_failure', _extras->'limits', coalesce((_extras->'cost')::float8, 1), _extras->>'fair',
        coalesce((_extras->'fair_hash')::bigint, 0),
        CASE WHEN _extras IS NULL THEN 0 ELSE @group_id(_extras->>'fair', _extras->'limits') END
    ) ON CONFLICT (id) DO NOTHING RETURNING seq, group_id INTO _seq, _group_id;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF _extras IS NOT NULL THEN
        IF @call('admit_one', _clock, 100, jsonb_build_object('task_id', _id)) <> '[null,true]' THEN
            DELETE FROM @tasks WHERE id = _id;
            RETURN NULL;
        END IF;
    END IF;
    -- One statement serves the usual case. It updates nothing if the task has a tombstone, if every row of
    -- the count is locked, or if the row that it locks has only just been written.
    UPDATE @lane_counts SET queued = @plus(queued, 1) WHERE ctid = (
        SELECT ctid FROM @lane_counts WHERE NOT unmerged AND queue = _queue AND name BETWEEN _name AND _name
        ORDER BY name DESC LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
    ) AND NOT EXISTS (SELECT FROM @receipts WHERE key = 'stored:' || _id || ':' || _origin)
    RETURNING ( -- It also locks a head that is before the task, as groups.sql requires.
        SELECT true FROM @heads h
        WHERE _group_id = 0 AND h.queue = _queue AND h.name = _name AND h.group_id = 0
            AND (h.rank + 0, h.run_at, h.seq) < (-_priority, _now, _seq)
            AND h.generation >= coalesce(
                (SELECT least_head FROM @generations ORDER BY number DESC LIMIT 1), 0
            )
        LIMIT 1 FOR UPDATE SKIP LOCKED
    ) INTO _has_head;
    IF NOT FOUND THEN
        IF @receipt('stored:' || _id || ':' || _origin) IS NOT NULL THEN
            DELETE FROM @tasks WHERE id = _id;
            RETURN NULL;
        END IF;
        PERFORM set_config('dibs.counts', '', true), @count(_queue, _name, 'queued', 1), @flush_counts();
    END IF;
    IF _has_head IS NULL AND _group_id = 0 THEN
        _done := @join_generation(_clock);
        INSERT INTO @heads (rank, fair_hash, run_at, seq, group_id, queue, name, generation)
        VALUES (-_priority, 0, _now, _seq, 0, _queue, _name, @generation());
    END IF;
    _done := @add_to_block(_seq / {SEQ_BLOCK}, _now, 1);
    _done := @send_notification(false);
    RETURN _now;
END $$;

-- Adds the link and the labels of the task `_id`, which `enqueue_one` has inserted, and has it join its
-- limits and any group but the plain one. Returns true, or refuses if it has a tombstone or needs `admit`.
CREATE FUNCTION @admit_one(_id text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _done text;
    t record;
BEGIN
    SELECT queue, name, group_id, priority, run_at, seq, fair, fair_hash, spawned_by, limits, labels,
        EXISTS (SELECT FROM @receipts WHERE key = @stored_receipt(id, origin)) AS deleted,
        (SELECT ahead FROM @lock_head(x.queue, x.name, nullif(x.group_id, 0), -priority, x.run_at))
            AS head_is_ahead
    INTO t FROM @tasks x WHERE id = _id;
    IF t.deleted OR t.spawned_by IS NOT NULL AND NOT @add_links(ARRAY[_id], ARRAY[t.spawned_by], false) THEN
        PERFORM @refuse('general');
    END IF;
    IF t.labels IS NOT NULL THEN
        _done := @add_labels(ARRAY[_id]);
    END IF;
    IF t.limits <> '[]' THEN
        _done := @wait_in_place(ARRAY[t.limits]);
    END IF;
    IF t.group_id <> 0 AND t.head_is_ahead IS NULL THEN
        INSERT INTO @heads (rank, fair_hash, run_at, seq, group_id, queue, name, fair, generation, limit_keys)
        VALUES (
            -t.priority, t.fair_hash, t.run_at, t.seq, t.group_id, t.queue, t.name, t.fair, @generation(),
            nullif(ARRAY(SELECT jsonb_array_elements(t.limits)->>0), '{}')
        );
    ELSIF NOT t.head_is_ahead THEN
        _done := @refresh_heads(ARRAY[(t.queue, t.name, t.group_id)::@group_key], -t.priority, t.run_at);
    END IF;
    IF t.limits <> '[]' THEN
        _done := @join_limits(ARRAY[t.limits], true);
    END IF;
    RETURN 'true';
END $$;
