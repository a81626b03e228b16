-- Slots, token buckets and the backlogs behind them, all under the namespace's lock.
-- The arithmetic repeats core/token_bucket.py operation for operation.

-- Returns how many tokens the limit `lim` has now.
CREATE FUNCTION @tokens_now(lim @limits) RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT least(lim.burst, lim.tokens + greatest(0, @now() - lim.at) * lim.rate / lim.per)
$$;

-- Returns when the limit `lim` will have `_need` tokens.
CREATE FUNCTION @refilled_at(lim @limits, _need float8) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _short float8 := _need - @tokens_now(lim);
BEGIN
    IF lim.rate = 0 OR _short <= 1e-9 THEN
        RETURN @now();
    END IF;
    RETURN @now() + ceil(least(_short * lim.per / lim.rate, 36500 * {DAY}))::bigint;
END $$;

-- Returns when the limit `lim` has room for a task of `_cost`: now, later, or null until a slot is freed.
CREATE FUNCTION @opens_at(lim @limits, _cost float8) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF lim.concurrency > 0 AND lim.used >= lim.concurrency THEN
        RETURN NULL;
    END IF;
    RETURN greatest(lim.held_until, @refilled_at(lim, least(_cost, lim.burst)));
END $$;

-- Has maintenance look at the limit `lim` no later than `_at`. Returns whether that is sooner than before.
CREATE FUNCTION @wake_limit_by(lim @limits, _at bigint) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    IF lim.wake_at <= _at THEN
        RETURN false;
    END IF;
    lim.wake_at := _at;
    PERFORM @save_limit_state(lim);
    RETURN true;
END $$;

-- Adds `_users` users and `_used` slots in use to the limit `_key`.
CREATE FUNCTION @adjust_limit(_key text, _users int, _used int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lim @limits := @limit_state(_key);
BEGIN
    lim.users := lim.users + _users;
    lim.used := lim.used + _used;
    PERFORM @save_limit_state(lim);
END $$;

-- Counts `_tasks` more users of the limits in `_rules`. With `_define`, these rules replace the stored ones.
CREATE FUNCTION @add_users(_rules jsonb, _define bool, _tasks bigint = 1) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    lim @limits;
    r record;
    _changed bool;
BEGIN
    FOR r IN
        SELECT e->>0 AS key, (e->1)::bigint AS concurrency, (e->2)::float8 AS rate, (e->3)::bigint AS per,
            (e->4)::float8 AS burst
        FROM jsonb_array_elements(_rules) e
    LOOP
        lim := @limit_state(r.key);
        _changed := (lim.concurrency, lim.rate, lim.per, lim.burst) <> (r.concurrency, r.rate, r.per, r.burst)
            AND (_define OR (lim.concurrency, lim.rate, lim.per, lim.burst) = (0, 0, {SECOND}, 0));
        IF _changed THEN
            lim.tokens := CASE WHEN lim.rate = 0 THEN r.burst ELSE least(@tokens_now(lim), r.burst) END;
            lim.concurrency := r.concurrency;
            lim.rate := r.rate;
            lim.per := r.per;
            lim.burst := r.burst;
            lim.at := greatest(lim.at, @now());
        END IF;
        lim.users := lim.users + _tasks;
        PERFORM @save_limit_state(lim);
        IF _changed THEN
            PERFORM @reopen(lim.key);
        END IF;
    END LOOP;
END $$;

-- Counts one user fewer of each limit in `_rules`.
CREATE FUNCTION @remove_user(_rules jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        PERFORM @adjust_limit(_rules->i->>0, -1, 0), @delete_if_idle(_rules->i->>0);
    END LOOP;
END $$;

-- Takes a slot and `_cost` tokens from all the limits in `_rules`, or from none. Returns the key of the first
-- that has no room, or null.
CREATE FUNCTION @spend(_rules jsonb, _cost float8) RETURNS text LANGUAGE plpgsql STRICT AS $$
DECLARE
    lim @limits;
BEGIN
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        IF @opens_at(@limit_state(_rules->i->>0), _cost) IS DISTINCT FROM @now() THEN
            RETURN _rules->i->>0;
        END IF;
    END LOOP;
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        lim := @limit_state(_rules->i->>0);
        lim.used := lim.used + 1;
        lim.tokens := @tokens_now(lim) - least(_cost, lim.burst);
        lim.at := greatest(lim.at, @now());
        PERFORM @save_limit_state(lim);
    END LOOP;
    RETURN NULL;
END $$;

-- Gives back one slot of each limit in `_rules`.
CREATE FUNCTION @free_slots(_rules jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    FOR i IN 0 .. jsonb_array_length(_rules) - 1 LOOP
        PERFORM @adjust_limit(_rules->i->>0, 0, -1), @reopen(_rules->i->>0), @delete_if_idle(_rules->i->>0);
    END LOOP;
END $$;

-- Lets no task start under the limit `_key` before `_until`.
CREATE FUNCTION @hold(_key text, _until bigint) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    lim @limits := @limit_state(_key);
BEGIN
    lim.held_until := greatest(lim.held_until, _until);
    PERFORM @save_limit_state(lim), @delete_if_idle(_key);
END $$;

-- Deletes the limit `_key` if nothing uses it, as soon as its bucket is full and its hold is over.
CREATE FUNCTION @delete_if_idle(_key text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lim @limits := @limit_state(_key);
    _idle_at bigint;
BEGIN
    IF lim.users = 0 AND lim.used = 0 THEN
        _idle_at := greatest(lim.held_until, @refilled_at(lim, lim.burst));
        IF _idle_at <= @now() THEN
            PERFORM @save_limit_state(lim, _gone => true);
        ELSE
            PERFORM @wake_limit_by(lim, _idle_at);
        END IF;
    END IF;
END $$;

-- Returns the best task in `_place` behind the limit `_key`, in the lane of `_queue` and `_name`. The
-- subquery keeps the planner off the ready index.
CREATE FUNCTION @best_gated(_key text, _queue text, _name text, _place text)
RETURNS TABLE (id text, priority bigint, run_at bigint, seq bigint, cost float8) LANGUAGE sql STABLE AS $$
    SELECT x.id, x.priority, x.run_at, x.seq, x.cost FROM @tasks x
    WHERE x.gate IS NOT NULL AND @index_key(x.gate) = @index_key(_key)
        AND x.queue = _queue AND x.name = _name AND x.place = (SELECT _place)
    ORDER BY -x.priority, x.run_at, x.seq LIMIT 1
$$;

-- Lets the best task behind the limit `_key` into the lane of `_queue` and `_name` if there is room, and no
-- other.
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

-- Does `refresh_head` in every lane that has tasks behind the limit `_key`.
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
