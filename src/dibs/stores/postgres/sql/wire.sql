-- Rows as the JSON of records.py, and back. Bytes travel as base64.

CREATE FUNCTION @bytes(_text text) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT decode(_text, 'base64')
$$;

CREATE FUNCTION @base64(_bytes bytea) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(encode(_bytes, 'base64') COLLATE "C", E'\n', '')
$$;

CREATE FUNCTION @texts(_list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN _list <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text(_list)) END;
END $$;

CREATE FUNCTION @record(t @tasks, _slim bool) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF t.id IS NULL THEN
        RETURN NULL;
    ELSIF t.place = 'arriving' THEN
        t.place := 'blocked';
        t.wake_at := NULL;
    END IF;
    RETURN json_build_object(
        'id', t.id, 'seq', t.seq, 'name', t.name, 'queue', t.queue, 'status', t.status, 'place', t.place,
        'priority', t.priority, 'run_at', t.run_at, 'created_at', t.created_at, 'wake_at', t.wake_at,
        'started_at', t.started_at, 'finished_at', t.finished_at, 'attempts', t.attempts,
        'max_attempts', t.max_attempts, 'claims', t.claims, 'worker', t.worker, 'token', t.token,
        'fence', t.fence, 'lease', t.lease, 'keep', t.keep, 'digest', t.digest, 'origin', t.origin,
        'after', coalesce(t.parents, '{}'), 'runs_after_failure', t.runs_after_failure, 'open_edges', t.open_edges,
        'failed_edges', t.failed_edges, 'awaits', t.awaits, 'stopped_by', t.stopped_by, 'unique', t.uniq,
        'expires', t.expires, 'limits', t.limits, 'cost', t.cost, 'gate', t.gate, 'suspect', t.suspect,
        'replayed', t.replayed, 'progress', @base64(t.progress), 'error', @base64(t.error),
        'spec', @base64(t.spec), 'result', CASE WHEN NOT _slim THEN @base64(t.result) END,
        'payload', CASE WHEN _slim THEN '' ELSE @base64(t.payload) END
    );
END $$;

CREATE FUNCTION @from_record(r jsonb) RETURNS @tasks LANGUAGE plpgsql STABLE AS $$
DECLARE
    t @tasks := jsonb_populate_record(
        NULL::@tasks, r - '{progress,error,spec,result,payload,gate}'::text[]
    );
BEGIN
    t.uniq := r->>'unique';
    t.parents := nullif(@texts(r->'after'), '{}');
    t.progress := @bytes(r->>'progress');
    t.error := @bytes(r->>'error');
    t.spec := @bytes(r->>'spec');
    t.result := @bytes(r->>'result');
    t.payload := @bytes(r->>'payload');
    RETURN t;
END $$;

-- Drafts come in runs: their ids, their payloads, and then the other fields, which they share.
CREATE FUNCTION @inserts(_list jsonb) RETURNS TABLE (
    id text, name text, queue text, payload bytea, spec bytea, priority bigint, run_at bigint,
    max_attempts bigint, keep bigint, digest text, origin bigint, parents jsonb, runs_after_failure bool, uniq text,
    expires bigint, limits jsonb, cost float8
) LANGUAGE sql STABLE AS $$
    SELECT u.id, name, queue, @bytes(u.payload), spec, priority, run_at, max_attempts, keep, digest, origin,
        parents, runs_after_failure, uniq, expires, limits, cost
    FROM (
        SELECT d, d->>2 AS name, d->>3 AS queue, @bytes(d->>4) AS spec, (d->5)::bigint AS priority,
            coalesce((d->>7)::bigint, @now() + (d->6)::bigint) AS run_at, (d->>8)::bigint AS max_attempts,
            (d->>9)::bigint AS keep, d->>10 AS digest, (d->11)::bigint AS origin,
            nullif(d->12, '[]') AS parents, (d->13)::bool AS runs_after_failure, d->>14 AS uniq,
            (d->>15)::bigint AS expires, nullif(d->16, 'null') AS limits, (d->17)::float8 AS cost
        FROM jsonb_array_elements(_list) d OFFSET 0 -- so that these are worked out once for a run
    ) run, ROWS FROM (jsonb_array_elements_text(d->0), jsonb_array_elements_text(d->1)) u(id, payload)
$$;

CREATE FUNCTION @job(t @tasks) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_array(
        t.id, t.token, t.fence, t.name, t.queue, @base64(t.payload), @base64(t.spec), t.attempts,
        coalesce(t.max_attempts, {DEFAULT_MAX_ATTEMPTS}), coalesce(t.parents, '{}'), t.suspect,
        t.limits IS NULL, t.cost
    )
$$;

CREATE FUNCTION @step_json(s @steps) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_array(s.name, @base64(s.value), s.at, s.aliases)
$$;

CREATE FUNCTION @limit_state_json(g @limits) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'rule', json_build_array(g.key, g.concurrency, g.rate, g.per, g.burst), 'used', g.used,
        'tokens', g.tokens, 'at', g.at, 'held_until', g.held_until, 'users', g.users
    )
$$;
