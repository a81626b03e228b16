-- Slots, token buckets and the backlogs behind them, all under the namespace's lock.
-- The arithmetic repeats buckets.py operation for operation.

CREATE FUNCTION @tokens_now(g @limits) RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT least(g.burst, g.tokens + greatest(0, @now() - g.at) * g.rate / g.per)
$$;

CREATE FUNCTION @refilled_at(g @limits, _need float8) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _short float8 := _need - @tokens_now(g);
BEGIN
    IF g.rate = 0 OR _short <= 1e-9 THEN
        RETURN @now();
    END IF;
    RETURN @now() + ceil(least(_short * g.per / g.rate, 36500 * {DAY}))::bigint;
END $$;

-- When a task of this cost fits: now, later, or null until a slot is freed.
CREATE FUNCTION @opens_at(g @limits, _cost float8) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF g.concurrency > 0 AND g.used >= g.concurrency THEN
        RETURN NULL;
    END IF;
    RETURN greatest(g.held_until, @refilled_at(g, least(_cost, g.burst)));
END $$;

CREATE FUNCTION @wake_limit_by(g @limits, _at bigint) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    IF g.wake_at <= _at THEN
        RETURN false;
    END IF;
    g.wake_at := _at;
    PERFORM @save_limit_state(g);
    RETURN true;
END $$;

CREATE FUNCTION @adjust_limit(_key text, _users int, _used int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    g @limits := @limit_state(_key);
BEGIN
    g.users := g.users + _users;
    g.used := g.used + _used;
    PERFORM @save_limit_state(g);
END $$;

-- Counts tasks as users of their limits. With `_define`, these rules replace theirs.
CREATE FUNCTION @add_users(_rules jsonb, _define bool, _tasks bigint = 1) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    g @limits;
    r record;
    _changed bool;
BEGIN
    FOR r IN
        SELECT e->>0 AS key, (e->1)::bigint AS concurrency, (e->2)::float8 AS rate, (e->3)::bigint AS per,
            (e->4)::float8 AS burst
        FROM jsonb_array_elements(_rules) e
    LOOP
        g := @limit_state(r.key);
        _changed := (g.concurrency, g.rate, g.per, g.burst) <> (r.concurrency, r.rate, r.per, r.burst)
            AND (_define OR (g.concurrency, g.rate, g.per, g.burst) = (0, 0, {SECOND}, 0));
        IF _changed THEN
            g.tokens := CASE WHEN g.rate = 0 THEN r.burst ELSE least(@tokens_now(g), r.burst) END;
            g.concurrency := r.concurrency;
            g.rate := r.rate;
            g.per := r.per;
            g.burst := r.burst;
            g.at := greatest(g.at, @now());
        END IF;
        g.users := g.users + _tasks;
        PERFORM @save_limit_state(g);
        IF _changed THEN
            PERFORM @reopen(g.key);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION @remove_user(_rules jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        PERFORM @adjust_limit(_rules->i->>0, -1, 0), @delete_if_idle(_rules->i->>0);
    END LOOP;
END $$;

-- Takes from all of the task's limits, or returns the key of the first that has no room.
CREATE FUNCTION @spend(_rules jsonb, _cost float8) RETURNS text LANGUAGE plpgsql STRICT AS $$
DECLARE
    g @limits;
BEGIN
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        IF @opens_at(@limit_state(_rules->i->>0), _cost) IS DISTINCT FROM @now() THEN
            RETURN _rules->i->>0;
        END IF;
    END LOOP;
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        g := @limit_state(_rules->i->>0);
        g.used := g.used + 1;
        g.tokens := @tokens_now(g) - least(_cost, g.burst);
        g.at := greatest(g.at, @now());
        PERFORM @save_limit_state(g);
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION @free_slots(_rules jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        PERFORM @adjust_limit(_rules->i->>0, 0, -1), @reopen(_rules->i->>0), @delete_if_idle(_rules->i->>0);
    END LOOP;
END $$;

CREATE FUNCTION @hold(_key text, _until bigint) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    g @limits := @limit_state(_key);
BEGIN
    g.held_until := greatest(g.held_until, _until);
    PERFORM @save_limit_state(g), @delete_if_idle(_key);
END $$;

-- Deletes a limit that nothing uses, as soon as it has nothing to remember.
CREATE FUNCTION @delete_if_idle(_key text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    g @limits := @limit_state(_key);
    _idle_at bigint;
BEGIN
    IF g.users = 0 AND g.used = 0 THEN
        _idle_at := greatest(g.held_until, @refilled_at(g, g.burst));
        IF _idle_at <= @now() THEN
            PERFORM @save_limit_state(g, _gone => true);
        ELSE
            PERFORM @wake_limit_by(g, _idle_at);
        END IF;
    END IF;
END $$;

-- The subquery keeps the planner off the ready index.
CREATE FUNCTION @best_gated(_key text, _queue text, _name text, _place text)
RETURNS TABLE (id text, priority bigint, run_at bigint, seq bigint, cost float8) LANGUAGE sql STABLE AS $$
    SELECT x.id, x.priority, x.run_at, x.seq, x.cost FROM @tasks x
    WHERE x.gate IS NOT NULL AND @index_key(x.gate) = @index_key(_key)
        AND x.queue = _queue AND x.name = _name AND x.place = (SELECT _place)
    ORDER BY -x.priority, x.run_at, x.seq LIMIT 1
$$;

-- Lets the best task behind this limit into its lane if there is room, and no other.
CREATE FUNCTION @refresh_head(_key text, _queue text, _name text) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    head record;
    best record;
    _opens_at bigint;
    _admitted text;
BEGIN
    SELECT * INTO head FROM @best_gated(_key, _queue, _name, 'ready');
    SELECT * INTO best FROM @best_gated(_key, _queue, _name, 'backlog');
    IF best.id IS NULL
        OR (-head.priority, head.run_at, head.seq) < (-best.priority, best.run_at, best.seq)
    THEN
        best := head;
    END IF;
    IF best.id IS NULL THEN
        RETURN;
    END IF;
    _opens_at := @opens_at(@limit_state(_key), best.cost);
    _admitted := CASE WHEN _opens_at = @now() THEN best.id END;
    IF head.id IS DISTINCT FROM _admitted THEN
        IF head.id IS NOT NULL THEN
            UPDATE @tasks SET place = 'backlog' WHERE id = head.id;
        END IF;
        UPDATE @tasks SET place = 'ready' WHERE id = _admitted;
        IF FOUND THEN
            PERFORM @notify();
        END IF;
    END IF;
    IF _opens_at > @now() THEN
        PERFORM @notify() WHERE @wake_limit_by(@limit_state(_key), _opens_at);
    END IF;
END $$;

CREATE FUNCTION @reopen(_key text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _queue text := '';
    _name text := '';
BEGIN
    LOOP
        SELECT queue, name INTO _queue, _name FROM @tasks
        WHERE gate IS NOT NULL AND @index_key(gate) = @index_key(_key) AND (queue, name) > (_queue, _name)
        ORDER BY queue, name LIMIT 1;
        EXIT WHEN NOT FOUND;
        PERFORM @refresh_head(_key, _queue, _name);
    END LOOP;
END $$;
