-- The arithmetic of a limit. It repeats core/token_bucket.py operation for operation, and reads no table.

-- Returns how many tokens the limit `lim` has at `_now`.
CREATE FUNCTION @level(lim @limits, _now bigint) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT least(lim.burst, lim.tokens + greatest(0, _now - lim.at) * lim.rate / lim.per)
$$;

-- Returns when the limit `lim` will have `_need` tokens and no hold, which is `_now` at the earliest.
CREATE FUNCTION @affords_at(lim @limits, _need float8, _now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(lim.held_until, CASE WHEN lim.rate = 0 OR _need - @level(lim, _now) <= 1e-9 THEN _now
        ELSE _now + ceil(least((_need - @level(lim, _now)) * lim.per / lim.rate, 36500 * {DAY}))::bigint
    END)
$$;

-- Returns whether the limit `lim` has `_slots` slots free.
CREATE FUNCTION @has_slots(lim @limits, _slots int) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT lim.concurrency = 0 OR lim.used + _slots <= lim.concurrency
$$;

-- Returns when the limit `lim` has room for a task of `_cost`: `_now`, later, or null until a slot is freed.
CREATE FUNCTION @opens_at(lim @limits, _cost float8, _now bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN @has_slots(lim, 1) THEN @affords_at(lim, least(_cost, lim.burst), _now) END
$$;

-- As `opens_at`, but returns when the limit `lim` has room for two tasks, of `_cost` and `_other_cost`. It is
-- also null if the bucket can never hold enough. `_now` is the earliest.
CREATE FUNCTION @opens_for_both_at(lim @limits, _cost float8, _other_cost float8, _now bigint) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN @has_slots(lim, 2) AND NOT @exceeds_burst(lim, _cost + _other_cost - 1e-9)
        THEN @affords_at(lim, _cost + _other_cost, _now)
    END;
END $$;

-- Returns whether `_cost` is more than the bucket of the limit `lim` can hold.
CREATE FUNCTION @exceeds_burst(lim @limits, _cost float8) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT lim.rate > 0 AND _cost > lim.burst
$$;

-- Returns the limit `lim` after a task of `_cost` has taken a slot and its tokens at `_now`.
CREATE FUNCTION @spend(lim @limits, _cost float8, _now bigint) RETURNS @limits
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    lim.used := lim.used + 1;
    lim.tokens := @level(lim, _now) - least(_cost, lim.burst);
    lim.at := greatest(lim.at, _now);
    RETURN lim;
END $$;

-- Returns the Rule that is in force at the limit `lim`.
CREATE FUNCTION @rule(lim @limits) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_array(lim.key, lim.concurrency, lim.rate, lim.per, lim.burst)
$$;

-- Returns the limit `lim` with the Rule `_rule` in force from `_now`, except for the bounds that an operator
-- has set. If that changes anything, its waiters are to be reviewed.
CREATE FUNCTION @declare(lim @limits, _rule jsonb, _now bigint) RETURNS @limits
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _rated jsonb := CASE WHEN lim.override->2 <> '0' THEN lim.override ELSE _rule END;
    _concurrency bigint := coalesce(nullif(lim.override->1, '0'), _rule->1);
    _rate float8 := _rated->2;
    _per bigint := _rated->3;
    _burst float8 := _rated->4;
BEGIN
    lim.declared := CASE WHEN lim.override IS NOT NULL THEN _rule END;
    IF (lim.concurrency, lim.rate, lim.per, lim.burst) <> (_concurrency, _rate, _per, _burst) THEN
        lim.tokens := CASE WHEN lim.rate = 0 THEN _burst ELSE least(@level(lim, _now), _burst) END;
        lim.concurrency := _concurrency;
        lim.rate := _rate;
        lim.per := _per;
        lim.burst := _burst;
        lim.at := greatest(lim.at, _now);
        lim.review_at := @review_now(lim, _now);
    END IF;
    RETURN lim;
END $$;

-- Returns the `review_at` that has the limit `lim` reviewed at `_now`, if any task waits for it.
CREATE FUNCTION @review_now(lim @limits, _now bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN lim.has_waiters OR lim.has_backlog THEN least(lim.review_at, _now) END
$$;
