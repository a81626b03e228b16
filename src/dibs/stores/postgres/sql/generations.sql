-- Lower bounds, at which scans of an index start so as not to pass over the dead rows of earlier work.
-- Vacuum comes about once a minute, and removes nothing while an older transaction is open.
--
-- A busy namespace starts a new **generation** a few times a second. Its row has four bounds, and no live row
-- is below them:
--
--   wake   the wake time of a task, a limit or a receipt, and the review time of a limit
--   seq    the number of a mark, a replacement, a new message or an arriving task
--   head   the generation in which a head was written
--   limit  the generation in which a limit was made
--
-- A row can commit long after it was written, so the bounds hold only because of three rules:
-- 1. A call writes nothing below the number, the time and the seq at which its generation began.
-- 2. The bounds of generation N are no higher than the start of N - 2, and N begins only once all calls of
--    N - 3 have ended. So whatever is below its bounds has been committed, and would have been found.
-- 3. A call that may break the first rule **distrusts** the bounds: it adds a row with no number. Once that
--    commits, scans ignore the bounds until the next generation has looked for them afresh. `limit` still
--    holds, since a caller's transaction makes no limits, and nothing else writes an old generation's number.
--
-- So code that writes a wake time which may be before `now` must pass it to `allow_wake_at`.

-- Returns a number below every time, which still leaves room for arithmetic.
CREATE FUNCTION @no_bound() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT -4611686018427387904
$$;

-- Returns the lower bound `_which`.
CREATE FUNCTION @lower_bound(_which text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT current_setting('dibs.least_' || _which)::bigint
$$;

-- Returns the number of this call's generation.
CREATE FUNCTION @generation() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT current_setting('dibs.generation')::bigint
$$;

-- Returns the advisory lock that calls share during the present generation, or if `_offset` is 1, during the
-- one before. Two locks are used in turn, and the turn passes only to a lock that is free. So while a call
-- holds either, at most two generations can begin: one that was already under way, and one more.
CREATE FUNCTION @generation_lock(_offset int) RETURNS bigint LANGUAGE sql AS $$
    SELECT @lock_key('generation') # (coalesce(pg_sequence_last_value('@generation_turn'), 0) + _offset) % 2
$$;

-- Makes this call part of the latest generation. Returns the call's time, which in tests is `_clock`.
-- `dibs.activity` says whether the namespace is 'quiet', is 'busy', or is 'due' for another generation.
CREATE FUNCTION @join_generation(_clock bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _set text := pg_advisory_xact_lock_shared(@generation_lock(0));
    _fence bigint := pg_sequence_last_value('@fence');
    _strict bool := current_setting('transaction_isolation') <> 'read committed';
    g @generations;
BEGIN
    -- A strict caller's snapshot may show a generation that is long over, so it writes without reading. If it
    -- did both, then of any two serializable callers that overlap, one would fail.
    IF NOT _strict THEN
        SELECT * INTO g FROM @generations ORDER BY number DESC LIMIT 1; -- A row with no number sorts first.
    END IF;
    IF g.number IS NULL THEN
        g := @stand_in_generation(_distrusted => FOUND);
    END IF;
    _clock := coalesce(_clock, @clock());
    _set := set_config('dibs.generation', g.number::text, true)
        || set_config('dibs.began_at', g.began_at::text, true)
        || set_config('dibs.least_wake', g.least_wake::text, true)
        || set_config('dibs.least_seq', g.least_seq::text, true)
        || set_config('dibs.least_head', g.least_head::text, true)
        || set_config('dibs.least_limit', g.least_limit::text, true)
        || set_config('dibs.few_heads', g.few_heads::text, true)
        || set_config('dibs.activity', CASE
            WHEN coalesce(_fence, 0) >= g.due_fence AND abs(_clock - g.began_at) >= {GENERATION_TIME}
                THEN 'due'
            WHEN g.busy AND abs(_clock - g.began_at) < 5 * {SECOND} THEN 'busy' ELSE 'quiet'
        END, true);
    -- The clock may have stepped back, or the database may have been copied without its sequences.
    IF _strict OR _clock < g.began_at OR coalesce(pg_sequence_last_value('@seq'), 0) < g.first_seq THEN
        _set := @distrust_bounds();
    END IF;
    RETURN _clock;
END $$;

-- Returns generation 0, which has no row and no bounds. If the bounds are `_distrusted`, it returns the
-- latest generation without them instead, and lets the next begin however few tasks have started.
CREATE FUNCTION @stand_in_generation(_distrusted bool) RETURNS @generations LANGUAGE plpgsql AS $$
DECLARE
    g @generations;
BEGIN
    SELECT 0, @no_bound(), 0, {GENERATION_STARTS}, 0, @no_bound(), 0, @no_bound(), 0, 0, 0, false
    INTO g.number, g.began_at, g.first_seq, g.due_fence, g.last_number, g.last_began_at, g.last_first_seq,
        g.least_wake, g.least_seq, g.least_head, g.least_limit, g.few_heads;
    IF _distrusted THEN
        g := coalesce((SELECT x FROM @generations x WHERE number > 0 ORDER BY number DESC LIMIT 1), g);
        SELECT 0, @no_bound(), 0, 0, false
        INTO g.due_fence, g.least_wake, g.least_seq, g.least_head, g.few_heads;
    END IF;
    RETURN g;
END $$;

-- Lets this call write below the bounds. Returns nothing of use.
CREATE FUNCTION @distrust_bounds() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @generations (number) VALUES (NULL);
    RETURN set_config('dibs.began_at', @no_bound()::text, true)
        || set_config('dibs.least_wake', @no_bound()::text, true) || set_config('dibs.least_seq', '0', true);
END $$;

-- Lets this call write the wake time `_at`, which may be past or null. Returns nothing of use.
CREATE FUNCTION @allow_wake_at(_at bigint) RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN _at < current_setting('dibs.began_at')::bigint THEN @distrust_bounds() END
$$;

-- Begins the next generation, unless another call is doing so or an old call has yet to end.
CREATE FUNCTION @begin_generation() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _set text;
    was @generations;
    g @generations;
BEGIN
    IF NOT pg_try_advisory_xact_lock(@lock_key('begin generation')) THEN
        RETURN;
    END IF;
    was := coalesce(
        (SELECT x FROM @generations x WHERE number > 0 ORDER BY number DESC LIMIT 1),
        @stand_in_generation(false)
    );
    IF was.number <> @generation() OR NOT @is_free(@generation_lock(1)) THEN
        RETURN;
    END IF;
    PERFORM nextval('@generation_turn');
    DELETE FROM @generations WHERE number = was.number;
    DELETE FROM @generations
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM @generations WHERE number IS NULL LIMIT 20 * {BATCH_SIZE}));
    IF FOUND THEN
        SELECT @no_bound(), 0, 0 INTO was.least_wake, was.least_seq, was.least_head;
        -- One of those rows may have been this call's own, so a later write below the bounds needs another.
        _set := set_config('dibs.began_at', was.began_at::text, true);
    END IF;
    SELECT was.number + 1, @now(), coalesce(pg_sequence_last_value('@seq'), 0), fence + {GENERATION_STARTS},
        fence >= was.due_fence, was.number, was.began_at, was.first_seq
    INTO g.number, g.began_at, g.first_seq, g.due_fence, g.busy, g.last_number, g.last_began_at,
        g.last_first_seq
    FROM coalesce(pg_sequence_last_value('@fence'), 0) fence;
    PERFORM @carry_forward(was);
    INSERT INTO @generations SELECT * FROM @with_bounds(g, was);
END $$;

-- Moves a few heads and limits that are much older than the generation `was` into it. One that lasted, as the
-- head of a paused lane does, would otherwise keep its bound from rising.
CREATE FUNCTION @carry_forward(was @generations) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @heads SET generation = was.number WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @heads WHERE generation >= 0 AND generation BETWEEN was.least_head AND was.number - 3
        ORDER BY generation LIMIT 25 FOR UPDATE SKIP LOCKED
    ));
    UPDATE @limits SET generation = was.number WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @limits
        WHERE generation >= 0 AND generation BETWEEN was.least_limit AND was.number - 5
        ORDER BY generation LIMIT 25 FOR UPDATE SKIP LOCKED
    ));
END $$;

-- Returns the generation `g` with its bounds, which it looks for from those of the previous one, `was`.
CREATE FUNCTION @with_bounds(g @generations, was @generations) RETURNS @generations
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _wake bigint := least(was.last_began_at, was.began_at, g.began_at);
    _seq bigint := least(was.last_first_seq, was.first_seq, g.first_seq);
    -- With this many live heads, sorting them all costs about as much as stepping over the dead ones between
    -- them. A row takes about 128 bytes, and a table of up to 2,000 rows is quick to read either way.
    _few int := least(sqrt(greatest(pg_relation_size('@heads') / 128 - 2000, 0)), 2 * {BATCH_SIZE});
BEGIN
    g.least_wake := least(
        _wake, (SELECT min(at) FROM @next_wakes(@waking_places() || '{leased}', was.least_wake, _wake)),
        (SELECT min(wake_at) FROM @limits WHERE wake_at BETWEEN was.least_wake AND _wake),
        (SELECT min(review_at) FROM @limits WHERE review_at BETWEEN was.least_wake AND _wake),
        (SELECT min(wake_at) FROM @receipts WHERE wake_at BETWEEN was.least_wake AND _wake)
    );
    g.least_seq := least(
        _seq, (SELECT at FROM @next_wakes('{arriving}', was.least_seq, _seq)),
        (SELECT min(n) FROM @marked WHERE n >= was.least_seq),
        (SELECT min(n) FROM @replacements WHERE n >= was.least_seq),
        (SELECT min(n) FROM @new_messages WHERE n >= was.least_seq)
    );
    g.least_limit := least(
        was.last_number,
        (SELECT min(generation) FROM @limits WHERE generation >= 0 AND generation >= was.least_limit)
    );
    SELECT least(was.last_number, min(generation)), count(*) < _few INTO g.least_head, g.few_heads FROM (
        SELECT generation FROM @heads WHERE generation >= 0 AND generation >= was.least_head
        ORDER BY generation LIMIT _few + 1
    ) oldest;
    RETURN g;
END $$;

-- Returns whether there is work below the bounds, where no scan will find it. Only `dibs doctor` asks.
CREATE FUNCTION @has_hidden_work() RETURNS bool LANGUAGE plpgsql STABLE AS $$
DECLARE
    g @generations := (SELECT x FROM @generations x ORDER BY number DESC LIMIT 1);
    afresh @generations := g;
BEGIN
    IF g.number IS NULL THEN
        RETURN false;
    END IF;
    SELECT @no_bound(), 0, 0 INTO afresh.least_wake, afresh.least_seq, afresh.least_head;
    afresh := @with_bounds(g, afresh);
    RETURN afresh.least_wake < g.least_wake OR afresh.least_seq < g.least_seq
        OR afresh.least_head < g.least_head;
END $$;
