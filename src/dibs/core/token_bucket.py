"""The token bucket arithmetic of a limit. The stores' Lua and SQL repeat it, operation for operation."""

from __future__ import annotations

import math

from dibs.core.records import DAY, LimitState, Rule

# A refill is rounded, so without this allowance a task could be just short of tokens when its timer fires.
_ROUNDING_ERROR = 1e-9
_LONGEST_WAIT = 36_500 * DAY


def level(limit_state: LimitState, now: int) -> float:
    """Return how many tokens the bucket holds at `now`."""
    rule = limit_state.rule
    return min(rule.burst, limit_state.tokens + max(0, now - limit_state.at) * rule.rate / rule.per)


def opens_at(limit_state: LimitState, cost: float, now: int) -> int | None:
    """Return when a task of this cost may start, or None if it has to wait for a running task to end."""
    rule = limit_state.rule
    if rule.concurrency and limit_state.used >= rule.concurrency:
        return None
    if not rule.rate:
        return limit_state.held_until if limit_state.held_until > now else now
    # The burst may have been lowered below the cost since the enqueue. A full bucket is then enough.
    return max(limit_state.held_until, _refilled_at(limit_state, min(cost, rule.burst), now))


def idle_at(limit_state: LimitState, now: int) -> int:
    """Return when the limit is back in its initial state, so that a store can delete it."""
    return max(limit_state.held_until, _refilled_at(limit_state, limit_state.rule.burst, now))


def spend(limit_state: LimitState, cost: float, now: int) -> None:
    """Take a slot and the tokens for a task that starts."""
    limit_state.used += 1
    limit_state.tokens = level(limit_state, now) - min(cost, limit_state.rule.burst)
    limit_state.at = max(limit_state.at, now)


def declare(limit_state: LimitState, rule: Rule, now: int) -> None:
    """Apply the definition that a task brings, except for the bounds that an operator has set."""
    if limit_state.override:
        limit_state.declared, rule = rule, _overridden(rule, limit_state.override)
    if rule != limit_state.rule:
        redefine(limit_state, rule, now)


def override(limit_state: LimitState, rule: Rule | None, now: int) -> None:
    """Apply the bounds that an operator sets, in place of any earlier ones. None restores the declared."""
    declared = limit_state.declared or limit_state.rule
    limit_state.override, limit_state.declared = rule, None
    declare(limit_state, declared, now)


def _overridden(declared: Rule, override: Rule) -> Rule:
    """Raising a rate must not lift a bound on concurrency, so a bound that is not set stays as declared."""
    rated = override if override.rate else declared
    return Rule(
        declared.key, override.concurrency or declared.concurrency, rated.rate, rated.per, rated.burst
    )


def redefine(limit_state: LimitState, rule: Rule, now: int) -> None:
    """Put a new rule in force, keeping the tokens that the limit has up to the new burst."""
    limit_state.tokens = min(level(limit_state, now), rule.burst) if limit_state.rule.rate else rule.burst
    limit_state.rule = rule
    limit_state.at = max(limit_state.at, now)


def rewind(limit_state: LimitState, now: int) -> None:
    """Move a limit that was last used in the future to the present, with the tokens and the hold it had."""
    limit_state.held_until = max(limit_state.held_until - (limit_state.at - now), 0)
    limit_state.at = now


def _refilled_at(limit_state: LimitState, need: float, now: int) -> int:
    shortfall = need - level(limit_state, now)
    if not limit_state.rule.rate or shortfall <= _ROUNDING_ERROR:
        return now
    return now + math.ceil(min(shortfall * limit_state.rule.per / limit_state.rule.rate, _LONGEST_WAIT))
