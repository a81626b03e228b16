-- Rows as the JSON of records.py, and back. Bytes travel as base64.

-- Returns the bytes of the base64 `_text`.
CREATE FUNCTION @bytes(_text text) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT decode(_text, 'base64')
$$;

-- Returns `_bytes` as base64, on one line.
CREATE FUNCTION @base64(_bytes bytea) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(encode(_bytes, 'base64') COLLATE "C", E'\n', '')
$$;

-- Returns the JSON `_list` as an array, or null for JSON's null.
CREATE FUNCTION @texts(_list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN _list <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text(_list)) END;
END $$;

-- Returns the task `t` as a Record, with its payload and result only if `_payloads` and `_results` say so.
-- The planner inlines this and reads single columns. Passing the row to PL/pgSQL would fetch every large
-- value.
CREATE FUNCTION @record(t @tasks, _payloads bool, _results bool) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT row_to_json(ROW(
        t.id, t.seq, t.name, t.queue, t.status, replace(t.place, 'arriving', 'blocked'), t.priority, t.run_at,
        t.created_at, CASE WHEN t.place <> 'arriving' THEN t.wake_at END, t.started_at, t.finished_at,
        t.attempts, t.max_attempts, t.claims, t.worker, t.token, t.fence, t.lease, t.keep, t.digest, t.origin,
        coalesce(t.parents, '{}'), t.runs_after_failure, t.open_edges, t.failed_edges, t.awaits, t.stopped_by,
        t.uniq, t.expires, t.limits, t.cost, t.gate, t.suspect, t.replayed, @base64(t.progress),
        @base64(t.error), @base64(t.spec), CASE WHEN _results THEN @base64(t.result) END,
        CASE WHEN _payloads THEN @base64(t.payload) ELSE '' END, t.fair, t.fair_hash, t.order_key,
        t.order_skips_dead, t.debounce, t.order_position, t.debounce_position, t.spawned_by,
        coalesce(t.labels, '[]'), t.on_failure, t.cancels_spawned, t.wait, t.wanted, coalesce(t.permits, '[]')
    )::@task_record)
$$;

-- Returns a row for each new task in the `_list` that `wire.inserts` makes. That holds runs of tasks: their
-- ids, their payloads, and then the other fields of InsertParams, which they share.
-- The table `replacements` stores such lists, so a new field goes at the end, and may be missing.
CREATE FUNCTION @inserts(_list jsonb) RETURNS TABLE (
    id text, payload bytea, name text, queue text, spec bytea, priority bigint, run_at bigint,
    max_attempts bigint, keep bigint, digest text, origin bigint, parents jsonb, runs_after_failure bool,
    uniq text, expires bigint, limits jsonb, cost float8, fair text, fair_hash bigint, order_key text,
    order_skips_dead bool, debounce text, quiet bigint, max_wait bigint, group_id bigint, spawned_by text,
    labels jsonb, on_failure jsonb
) LANGUAGE sql STABLE AS $$
    SELECT u.id, @bytes(u.payload), name, queue, spec, priority, run_at, max_attempts, keep, digest,
        origin, parents, runs_after_failure, uniq, expires, limits, cost, fair, fair_hash, order_key,
        order_skips_dead, debounce, quiet, max_wait, group_id, spawned_by, labels, on_failure
    FROM (
        SELECT r, r->>2 AS name, r->>3 AS queue, @bytes(r->>4) AS spec,
            (r->5)::bigint AS priority,
            greatest( -- as `lines.first_due`
                coalesce((r->>7)::bigint, @now() + (r->6)::bigint),
                CASE WHEN r->>22 IS NOT NULL THEN @now() + (r->23)::bigint END
            ) AS run_at,
            (r->>8)::bigint AS max_attempts, (r->>9)::bigint AS keep, r->>10 AS digest,
            (r->11)::bigint AS origin, nullif(r->12, '[]') AS parents, (r->13)::bool AS runs_after_failure,
            r->>14 AS uniq, (r->>15)::bigint AS expires, nullif(r->16, 'null') AS limits,
            (r->17)::float8 AS cost, r->>18 AS fair, (r->19)::bigint AS fair_hash, r->>20 AS order_key,
            (r->21)::bool AS order_skips_dead, r->>22 AS debounce, (r->23)::bigint AS quiet,
            (r->24)::bigint AS max_wait, @group_id(r->>18, r->16) AS group_id, r->>25 AS spawned_by,
            nullif(r->26, '[]') AS labels, nullif(r->27, 'null') AS on_failure
        FROM jsonb_array_elements(_list) r OFFSET 0 -- The offset makes it work these out once for each run.
    ) run, ROWS FROM (jsonb_array_elements_text(r->0), jsonb_array_elements_text(r->1)) u(id, payload)
$$;

-- Returns whether a new task in `_list`, which is as for `inserts`, has a debounce key.
CREATE FUNCTION @any_debounced(_list jsonb) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_path_query_array(_list, '$[*][22].type()') ? 'string'
$$;

-- Returns whether a new task in `_list`, which is as for `inserts`, has a label.
CREATE FUNCTION @any_labelled(_list jsonb) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_path_exists(_list, '$[*][26][0]')
$$;

-- Returns the step `s` as a Step.
CREATE FUNCTION @step(s @steps) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_array(
        s.name, @base64(s.value), s.at, s.aliases, @base64(s.info), coalesce(s.position, s.at)
    )
$$;

-- Returns the claimed task `t` as a Job.
CREATE FUNCTION @job(t @tasks) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_array(
        t.id, t.token, t.fence, t.name, t.queue, @base64(t.payload), @base64(t.spec), t.attempts,
        coalesce(t.max_attempts, {DEFAULT_MAX_ATTEMPTS}), coalesce(t.parents, '{}'), t.suspect,
        t.limits IS NULL, t.cost, t.may_have_steps, t.fair, t.order_key, t.debounce
    )
$$;

-- Returns the limit `lim` as a LimitState.
CREATE FUNCTION @limit_state_json(lim @limits) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'rule', json_build_array(lim.key, lim.concurrency, lim.rate, lim.per, lim.burst), 'used', lim.used,
        'tokens', lim.tokens, 'at', lim.at, 'held_until', lim.held_until, 'users', lim.users,
        'override', lim.override, 'declared', lim.declared
    )
$$;
