-- What an operator does: cancel, replay, delete, signal, pause and import. Also cells.

CREATE FUNCTION @change(_change jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _key text := 'change:' || (_change->>'request');
    _ids text[] := @texts(_change->'ids');
    _verdicts json;
    _cancelled_leases bigint;
BEGIN
    PERFORM @lock();
    _verdicts := @receipt(_key);
    IF _verdicts IS NULL THEN
        PERFORM @admit_arrivals();
        _cancelled_leases := (SELECT count(*) FROM @cancelled_leases WHERE task = ANY (_ids));
        _verdicts := to_json(ARRAY(SELECT @change_one(_change, @admit(id)) FROM unnest(_ids) id));
        _cancelled_leases := (SELECT count(*) FROM @cancelled_leases WHERE task = ANY (_ids)) - _cancelled_leases;
        UPDATE @meta SET cancels = cancels + _cancelled_leases WHERE _cancelled_leases > 0;
        PERFORM @put_receipt(_key, _verdicts::text), @settle_edges({BATCH_SIZE});
    END IF;
    RETURN _verdicts;
END $$;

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
    ELSIF (t.place = 'final') = (_action = 'cancel') THEN
        RETURN 'wrong_state';
    ELSIF _action = 'cancel' THEN
        PERFORM @cancel(t, 'cancelled', @bytes(_change->>'error'));
        RETURN 'ok';
    ELSIF _action = 'delete' THEN
        RETURN CASE WHEN @delete(t.id) IS NULL THEN 'needed' ELSE 'ok' END;
    ELSIF t.status = 'completed' AND EXISTS (
        SELECT FROM @children(t.id) c WHERE (SELECT place FROM @tasks WHERE id = c.child) <> 'final'
    ) THEN
        RETURN 'needed';
    END IF;
    RETURN @restart(t, 'replayed', _action = 'replay_fresh' OR t.status = 'completed');
END $$;

CREATE FUNCTION @signal(_id text, _name text, _value bytea) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    t @tasks := @admit(_id);
    _kept bytea := (SELECT value FROM @steps WHERE task = _id AND name = _name);
BEGIN
    IF t.id IS NULL THEN
        RETURN 'missing';
    ELSIF _kept IS NOT NULL THEN
        RETURN CASE WHEN _kept = _value THEN 'ok' ELSE 'conflict' END;
    ELSIF t.place = 'final' THEN
        RETURN 'wrong_state';
    END IF;
    INSERT INTO @steps VALUES (@now(), _id, _name, '{}', _value);
    IF t.place = 'blocked' AND t.awaits = _name THEN
        PERFORM @unblock(t);
    END IF;
    RETURN 'ok';
END $$;

CREATE FUNCTION @pause(_queue text, _name text, _paused bool) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    IF _paused THEN
        INSERT INTO @pauses VALUES (_queue, _name) ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM @pauses WHERE queue = _queue AND name = _name;
        PERFORM @notify();
    END IF;
    RETURN to_json(_paused);
END $$;

CREATE FUNCTION @put_key_value(_kind text, _name text, _value bytea, _ttl bigint, _expect bigint, _inserts jsonb)
RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    _version bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(@lock_key('key_value ' || _kind || ' ' || _name));
    _version := coalesce((
        SELECT CASE WHEN wake_at > @now() THEN version END FROM @key_values WHERE kind = _kind AND name = _name
    ), 0);
    IF _expect <> _version THEN
        RETURN false;
    END IF;
    PERFORM @enqueue(_inserts, false);
    INSERT INTO @key_values VALUES (_version + 1, @now(), @now() + _ttl, _kind, _name, _value)
    ON CONFLICT (kind, name) DO UPDATE SET
        version = excluded.version, at = excluded.at, wake_at = excluded.wake_at, value = excluded.value;
    RETURN true;
END $$;

CREATE FUNCTION @load(_bundles jsonb, _limit_states jsonb, _fence bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _verdicts text[];
BEGIN
    -- Shuts out claims, which could pass the new fence between reading it and setting it.
    PERFORM pg_advisory_xact_lock(@lock_key('fence')), @lock(), @give_way(), @raise_fence(_fence);
    INSERT INTO @limits
    SELECT (r->1)::bigint, (r->2)::float8, (r->3)::bigint, (r->4)::float8, 0, (g->'tokens')::float8,
        (g->'at')::bigint, (g->'held_until')::bigint, 0, NULL, r->>0
    FROM jsonb_array_elements(_limit_states) g, jsonb_extract_path(g, 'rule') r ON CONFLICT DO NOTHING;
    _verdicts := ARRAY(SELECT @load_one(b) FROM jsonb_array_elements(_bundles) b);
    PERFORM @settle_edges({BATCH_SIZE});
    RETURN to_json(_verdicts);
END $$;

CREATE FUNCTION @last_fence() RETURNS bigint LANGUAGE sql AS $$
    SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM @fence
$$;

CREATE FUNCTION @raise_fence(_fence bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval('@fence', _fence) WHERE _fence > @last_fence();
END $$;

CREATE FUNCTION @load_one(_bundle jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    t @tasks := @from_record(_bundle->'record');
BEGIN
    t.seq := nextval('@seq');
    INSERT INTO @tasks SELECT t.* ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN CASE WHEN EXISTS (SELECT FROM @tasks WHERE id = t.id) THEN 'skipped' ELSE 'unique_taken' END;
    END IF;
    PERFORM @raise_fence(t.fence), @count_in(t.queue, t.name, t.status, t.place, 1);
    PERFORM @append(t.id, (e->0)::bigint, e->>1, @bytes(e->>2), (e->3)::int, e->>4, (e->>5)::bigint, e->>6)
    FROM jsonb_array_elements(_bundle->'entries') e;
    INSERT INTO @steps SELECT (s->2)::bigint, t.id, s->>0, s->3, @bytes(s->>1)
    FROM jsonb_array_elements(_bundle->'steps') s;
    IF t.place <> 'final' THEN
        PERFORM @join(t.limits, false);
    END IF;
    IF t.status <> 'completed' THEN
        t := @link(t, @texts(_bundle->'gathered'));
    END IF;
    IF t.status IN ('queued', 'retry_scheduled') THEN
        PERFORM @schedule(t);
    ELSIF t.status = 'waiting' AND NOT @awaits_signal(t) THEN
        PERFORM @judge(t, @culprit(t));
    ELSE
        PERFORM @save(t);
        IF t.status = 'running' THEN
            PERFORM @adjust(r->>0, 0, 1) FROM jsonb_array_elements(t.limits) r;
        END IF;
    END IF;
    PERFORM @mark(t.id);
    RETURN 'ok';
END $$;
