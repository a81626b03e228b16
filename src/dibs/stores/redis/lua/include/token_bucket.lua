-- The arithmetic of a limit's state. It repeats core/token_bucket.py, operation for operation, so that all
-- stores round alike.
--#include on_demand
--#include prelude

local bucket = on_demand({}, function(bucket)
  -- The tokens in the bucket now.
  function bucket.level(state)
    local rule = state.rule
    return min(rule[$RULE_BURST], state.tokens + max(0, now - state.at) * rule[$RULE_RATE] / rule[$RULE_PER])
  end

  function bucket.refilled_at(state, need)
    local rule = state.rule
    local short = rule[$RULE_RATE] == 0 and 0 or need - bucket.level(state)
    if short <= 1e-9 then
      return now
    end
    return now + math.ceil(min(short * rule[$RULE_PER] / rule[$RULE_RATE], 36500 * $DAY))
  end

  function bucket.has_slot(state)
    return state.rule[$RULE_CONCURRENCY] == 0 or state.used < state.rule[$RULE_CONCURRENCY]
  end

  -- The time from which a task of this cost fits, or NONE if it must wait for a slot.
  function bucket.opens_at(state, cost)
    local rule = state.rule
    if not bucket.has_slot(state) then
      return NONE
    end
    local at = rule[$RULE_RATE] == 0 and now or bucket.refilled_at(state, min(cost, rule[$RULE_BURST]))
    return at > state.held_until and at or state.held_until
  end

  function bucket.exceeds_burst(state, cost)
    return state.rule[$RULE_RATE] ~= 0 and cost > state.rule[$RULE_BURST]
  end

  function bucket.spend(state, cost)
    state.used = state.used + 1
    state.tokens = bucket.level(state) - min(cost, state.rule[$RULE_BURST])
    state.at = state.at > now and state.at or now
  end

  -- A copy of the state, as it would be after a start.
  function bucket.after(state, cost)
    local copy = {
      rule = state.rule, used = state.used, tokens = state.tokens, at = state.at, held_until = state.held_until,
    }
    bucket.spend(copy, cost)
    return copy
  end

  function bucket.same(a, b)
    return a[$RULE_CONCURRENCY] == b[$RULE_CONCURRENCY] and a[$RULE_RATE] == b[$RULE_RATE]
      and a[$RULE_PER] == b[$RULE_PER] and a[$RULE_BURST] == b[$RULE_BURST]
  end

  -- Applies a task's rule, except for the bounds that an operator has set. Returns whether that changed it.
  function bucket.declare(state, rule)
    local override = state.override
    if override then
      local rated = override[$RULE_RATE] ~= 0 and override or rule
      local slots = override[$RULE_CONCURRENCY] ~= 0 and override or rule
      state.declared = rule
      rule = { rule[$RULE_KEY], slots[$RULE_CONCURRENCY], rated[$RULE_RATE], rated[$RULE_PER], rated[$RULE_BURST] }
    end
    if bucket.same(state.rule, rule) then
      return false
    end
    state.tokens = state.rule[$RULE_RATE] ~= 0 and min(bucket.level(state), rule[$RULE_BURST]) or rule[$RULE_BURST]
    state.rule, state.at = rule, max(state.at, now)
    return true
  end
end)
