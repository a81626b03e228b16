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

-- Returns a row for each run of new tasks in the `_list` that `wire.inserts` makes. A run has their ids,
-- their payloads, and then the other fields of InsertParams, which they share.
-- The table `replacements` stores such lists, so a new field goes at the end, and may be missing.
CREATE FUNCTION @insert_runs(_list jsonb) RETURNS TABLE (
    ids jsonb, payloads jsonb, name text, queue text, spec bytea, priority bigint, run_at bigint,
    max_attempts bigint, keep bigint, digest text, origin bigint, parents jsonb, runs_after_failure bool,
    uniq text, expires bigint, limits jsonb, cost float8, fair text, fair_hash bigint, order_key text,
    order_skips_dead bool, debounce text, quiet bigint, max_wait bigint, group_id bigint, spawned_by text,
    labels jsonb, on_failure jsonb
) LANGUAGE sql STABLE AS $$
    SELECT r->0, r->1, r->>2, r->>3, @bytes(r->>4), (r->5)::bigint,
        greatest( -- as `lines.first_due`
            coalesce((r->>7)::bigint, @now() + (r->6)::bigint),
            CASE WHEN r->>22 IS NOT NULL THEN @now() + (r->23)::bigint END
        ),
        (r->>8)::bigint, (r->>9)::bigint, r->>10, (r->11)::bigint, nullif(r->12, '[]'), (r->13)::bool, r->>14,
        (r->>15)::bigint, nullif(r->16, 'null'), (r->17)::float8, r->>18, (r->19)::bigint, r->>20,
        (r->21)::bool, r->>22, (r->23)::bigint, (r->24)::bigint,
        CASE WHEN r->>18 IS NULL AND r->>16 IS NULL THEN 0 ELSE @group_id(r->>18, r->16) END, r->>25,
        nullif(r->26, '[]'), nullif(r->27, 'null')
    FROM jsonb_array_elements(_list) r OFFSET 0 -- The offset makes it work these out once for each run.
$$;

-- Returns a row for each new task in `_list`, which is as for `insert_runs`.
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
    FROM @insert_runs(_list),
        ROWS FROM (jsonb_array_elements_text(ids), jsonb_array_elements_text(payloads)) u(id, payload)
$$;

-- Returns each new task in `_list`, which is as for `inserts`, as a run of its own.
CREATE FUNCTION @single_runs(_list jsonb) RETURNS TABLE (run jsonb) LANGUAGE sql STABLE AS $$
    SELECT to_jsonb(ARRAY[[id], [payload]]) || shared
    FROM (SELECT r, r - 0 - 0 AS shared FROM jsonb_array_elements(_list) r OFFSET 0) runs,
        ROWS FROM (jsonb_array_elements(r->0), jsonb_array_elements(r->1)) u(id, payload)
$$;

-- Returns whether a new task in `_list`, which is as for `inserts`, has a debounce key.
CREATE FUNCTION @any_debounced(_list jsonb) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_path_query_array(_list, '$[*][22].type()') ? 'string'
$$;

-- Returns the step `s` as a Step.
CREATE FUNCTION @step(s @steps) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_array(
        s.name, @base64(s.value), s.at, s.aliases, @base64(s.info), coalesce(s.position, s.at)
    )
$$;

-- Returns the claimed task `t` as the JSON of a Job, without the last fields if they all have their defaults.
-- It is put together as text, as is the reply around it. The functions for JSON would go through the payload
-- one character at a time, although base64 needs no escaping.
CREATE FUNCTION @job(t @tasks) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat(
        '[', to_json(t.id), ',', to_json(t.token), ',', t.fence, ',', to_json(t.name), ',', to_json(t.queue),
        ',"', @base64(t.payload), '","', @base64(t.spec), '",', t.attempts, ',',
        coalesce(t.max_attempts, {DEFAULT_MAX_ATTEMPTS}), CASE
            WHEN num_nonnulls(t.parents, t.limits, t.fair, t.order_key, t.debounce) = 0 AND t.cost = 1
                AND NOT (t.suspect OR t.may_have_steps) THEN ']'
            ELSE ',' || substr(json_build_array(
                coalesce(t.parents, '{}'), t.suspect, t.limits IS NULL, t.cost, t.may_have_steps, t.fair,
                t.order_key, t.debounce
            )::text, 2)
        END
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
