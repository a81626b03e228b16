-- Moving a queue: export, import, and the sequences of a database that was copied.

-- Returns a page of at most `_limit` Bundles, of the tasks whose seq is above `_after`.
CREATE FUNCTION @dump(_after bigint, _limit bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ids text[] := ARRAY(
        SELECT x.id FROM @lane_statuses() f, LATERAL (
            SELECT id, seq FROM @tasks
            WHERE @status_hash(queue, name, status) = @status_hash(f.queue, f.name, f.status)
                AND queue = f.queue AND name = f.name AND status = f.status AND seq > 0 AND seq > _after
            ORDER BY seq LIMIT _limit
        ) x ORDER BY x.seq LIMIT _limit
    );
BEGIN
    _ids := @within(_ids, {PAGE_BYTES}, _payloads => true, _results => true, _related => true);
    RETURN to_json(ARRAY(
        SELECT json_build_object(
            'record', (SELECT @record(x, true, true) FROM @tasks x WHERE id = i), 'gathered', @gathered(i),
            'entries', e.items, 'more_entries', e.next_start, 'steps', s.items, 'more_steps', s.next_start,
            'ancestors', @ancestors(i)
        ) FROM unnest(_ids) i, @history_page(i, 0) e, @steps_page(i, '', {PAGE_ROWS}) s
    ));
END $$;

-- Returns the row for the Record `r`.
CREATE FUNCTION @from_record(r jsonb) RETURNS @tasks LANGUAGE plpgsql STABLE AS $$
DECLARE
    t @tasks := jsonb_populate_record(
        NULL::@tasks, r - '{progress,error,spec,result,payload,gate}'::text[]
    );
BEGIN
    t.uniq := r->>'unique';
    t.order_key := r->>'order';
    -- Cancelled leases are not exported, so of the final tasks only a dead letter can hold up a line.
    t.order_position := CASE WHEN t.place <> 'final' OR t.status = 'dead_letter' THEN t.order_position END;
    t.debounce_position := CASE WHEN t.place <> 'final' THEN t.debounce_position END;
    t.labels := nullif(t.labels, '[]');
    t.permits := nullif(t.permits, '[]');
    t.group_id := @group_id(t.fair, @all_limits(t.limits, t.wanted, NULL));
    t.parents := nullif(@texts(r->'after'), '{}');
    t.progress := @bytes(r->>'progress');
    t.error := @bytes(r->>'error');
    t.spec := @bytes(r->>'spec');
    t.result := @bytes(r->>'result');
    t.payload := @bytes(r->>'payload');
    RETURN t;
END $$;

-- Imports `_bundles` and `_limit_states`, and raises the fence to `_fence`. Returns a Verdict for each
-- bundle.
CREATE FUNCTION @load(_bundles jsonb, _limit_states jsonb, _fence bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _verdicts text[];
BEGIN
    PERFORM @raise_fence(_fence);
    PERFORM @lock_limits(ARRAY(SELECT DISTINCT s->'rule'->>0 FROM jsonb_array_elements(_limit_states) s));
    DELETE FROM @limits WHERE unused AND @index_key(key) = ANY (ARRAY(
        SELECT @index_key(s->'rule'->>0) FROM jsonb_array_elements(_limit_states) s
    ));
    INSERT INTO @limits (
        key, concurrency, rate, per, burst, used, tokens, at, held_until, users, override, declared,
        has_waiters, review_at, generation
    )
    SELECT r->>0, (r->1)::bigint, (r->2)::float8, (r->3)::bigint, (r->4)::float8, 0,
        (state->'tokens')::float8, (state->'at')::bigint, (state->'held_until')::bigint, 0,
        nullif(state->'override', 'null'), nullif(state->'declared', 'null'), w.has_waiters, w.review_at,
        @generation()
    FROM jsonb_array_elements(_limit_states) state, jsonb_extract_path(state, 'rule') r,
        @left_waiting(r->>0) w
    WHERE (SELECT true FROM @limits WHERE @index_key(key) = @index_key(r->>0)) IS NULL
    ON CONFLICT DO NOTHING;
    _verdicts := ARRAY(SELECT @load_one(b) FROM jsonb_array_elements(_bundles) b);
    PERFORM @admit_loaded(ARRAY(
        SELECT _bundles->(n::int - 1)->'record'->>'id'
        FROM unnest(_verdicts) WITH ORDINALITY u(verdict, n) WHERE verdict = 'ok'
    )), @settle_edges({BATCH_SIZE});
    RETURN to_json(_verdicts);
END $$;

-- Stores one `_bundle`. Returns the Verdict.
CREATE FUNCTION @load_one(_bundle jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    t @tasks := @from_record(_bundle->'record');
    _gathered text[] := @texts(_bundle->'gathered');
BEGIN
    t.seq := nextval('@seq');
    INSERT INTO @tasks (
        seq, priority, run_at, wake_at, id, name, queue, status, place, uniq, created_at, fence, lease,
        origin, cost, attempts, claims, open_edges, failed_edges, started_at, finished_at, max_attempts, keep,
        expires, runs_after_failure, suspect, replayed, worker, token, digest, awaits, stopped_by, parents,
        limits, progress, error, spec, result, payload, fair, fair_hash, order_key, order_skips_dead,
        debounce, group_id, order_position, debounce_position, may_have_steps, cancels_spawned, spawned_by,
        labels, on_failure, wait, wanted, permits
    ) VALUES (
        t.seq, t.priority, t.run_at, t.wake_at, t.id, t.name, t.queue, t.status, t.place, t.uniq,
        t.created_at, t.fence, t.lease, t.origin, t.cost, t.attempts, t.claims, t.open_edges, t.failed_edges,
        t.started_at, t.finished_at, t.max_attempts, t.keep, t.expires, t.runs_after_failure, t.suspect,
        t.replayed, t.worker, t.token, t.digest, t.awaits, t.stopped_by, t.parents, t.limits, t.progress,
        t.error, t.spec, t.result, t.payload, t.fair, t.fair_hash, t.order_key, t.order_skips_dead,
        t.debounce, t.group_id, t.order_position, t.debounce_position, _bundle->'steps' <> '[]',
        t.cancels_spawned, t.spawned_by, t.labels, t.on_failure, t.wait, t.wanted, t.permits
    ) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN CASE WHEN EXISTS (SELECT FROM @tasks WHERE id = t.id) THEN 'skipped' ELSE 'unique_taken' END;
    END IF;
    PERFORM @raise_fence(t.fence), @allow_wake_at(t.wake_at),
        @add_to_block(t.seq / {SEQ_BLOCK}, t.created_at, 1),
        @add_counts(json_build_array(@counted(t.queue, t.name, t.status, t.place, 1)));
    PERFORM @append_entry(
        t.id, (e->0)::bigint, e->>1, @bytes(e->>2), (e->3)::int, e->>4, (e->>5)::bigint, e->>6
    ) FROM jsonb_array_elements(_bundle->'entries') e;
    INSERT INTO @steps (at, task, name, aliases, value, info, position)
    SELECT (s->2)::bigint, t.id, s->>0, s->3, @bytes(s->>1), @bytes(s->>4), nullif((s->5)::bigint, 0)
    FROM jsonb_array_elements(_bundle->'steps') s;
    IF t.labels IS NOT NULL THEN
        PERFORM @add_labels(ARRAY[t.id]);
    END IF;
    IF t.status = 'dead_letter' AND t.order_position IS NOT NULL THEN
        INSERT INTO @labels (seq, label, task) VALUES (t.seq, {BLOCKING}, t.id);
    END IF;
    PERFORM @restore_positions(t), @load_links(t, @texts(_bundle->'ancestors'));
    IF t.status <> 'completed' AND (t.parents || _gathered <> '{}' OR t.open_edges + t.failed_edges > 0) THEN
        PERFORM @note_open_parents(@rebuild_edges(t, _gathered));
    END IF;
    RETURN 'ok';
END $$;

-- Returns the highest fence that has been given out.
CREATE FUNCTION @last_fence() RETURNS bigint LANGUAGE sql AS $$
    SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM @fence
$$;

-- Makes every later fence higher than `_fence`.
CREATE FUNCTION @raise_fence(_fence bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _fence > @last_fence() THEN
        -- This shuts out claims, which could pass the new fence between reading it and setting it.
        PERFORM pg_advisory_xact_lock(@lock_key('fence'));
        PERFORM setval('@fence', _fence) WHERE _fence > @last_fence();
    END IF;
END $$;

-- Logical replication copies rows but not sequences. This moves them ahead if they are behind the rows, and
-- returns whether they were. Each claim has used a fence, and each task a seq.
CREATE FUNCTION @repair_sequences() RETURNS bool LANGUAGE plpgsql SET lock_timeout = '5s' AS $$
BEGIN
    PERFORM FROM (
        SELECT (SELECT sum(total_started) FROM @lane_counts) AS claims, sum(n) AS tasks FROM @lane_statuses()
    ) total, (
        SELECT max(fence) AS fence, max(seq) AS seq FROM unnest('{leased,timer,final}'::text[]) p, LATERAL (
            SELECT fence, seq FROM @tasks WHERE place = p AND wake_at IS NOT NULL
            ORDER BY wake_at DESC LIMIT 20
        ) sample
    ) latest
    WHERE coalesce(pg_sequence_last_value('@fence'), 0) < greatest(total.claims, latest.fence)
        OR coalesce(pg_sequence_last_value('@seq'), 0) < greatest(total.tasks, latest.seq);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- The task with the highest number may have been deleted, but neither sequence grows as fast as the
    -- clock. The lock shuts out claims. A seq is also a page's cursor, which has at most 15 digits.
    PERFORM pg_advisory_xact_lock(@lock_key('fence'));
    PERFORM @raise_fence(@clock()), setval('@seq', greatest(@clock() / 10, nextval('@seq')));
    RETURN true;
END $$;
