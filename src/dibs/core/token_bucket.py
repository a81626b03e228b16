"""The arithmetic of a limit. Stores that cannot call this repeat it operation for operation."""

from __future__ import annotations

import math

from dibs.core.records import DAY, LimitState, Rule

# Forgives the rounding of a refill, so that a task is never left a hair short when its timer fires.
_SLACK = 1e-9
_LONGEST_WAIT = 36_500 * DAY


def level(limit_state: LimitState, now: int) -> float:
    rule = limit_state.rule
    return min(rule.burst, limit_state.tokens + max(0, now - limit_state.at) * rule.rate / rule.per)


def opens_at(limit_state: LimitState, cost: float, now: int) -> int | None:
    """When a task of this cost fits: `now`, later, or None until a slot is freed."""
    rule = limit_state.rule
    if rule.concurrency and limit_state.used >= rule.concurrency:
        return None
    # The limit may have shrunk below the cost since the enqueue; a full bucket then has to do.
    return max(limit_state.held_until, _refilled_at(limit_state, min(cost, rule.burst), now))


def idle_at(limit_state: LimitState, now: int) -> int:
    """When forgetting the limit would change nothing."""
    return max(limit_state.held_until, _refilled_at(limit_state, limit_state.rule.burst, now))


def spend(limit_state: LimitState, cost: float, now: int) -> None:
    limit_state.used += 1
    limit_state.tokens = level(limit_state, now) - min(cost, limit_state.rule.burst)
    limit_state.at = max(limit_state.at, now)


def redefine(limit_state: LimitState, rule: Rule, now: int) -> None:
    limit_state.tokens = min(level(limit_state, now), rule.burst) if limit_state.rule.rate else rule.burst
    limit_state.rule = rule
    limit_state.at = max(limit_state.at, now)


def rewind(limit_state: LimitState, now: int) -> None:
    """Move a limit that was last used in the future to the present, with the tokens and the hold it had."""
    limit_state.held_until = max(limit_state.held_until - (limit_state.at - now), 0)
    limit_state.at = now


def _refilled_at(limit_state: LimitState, need: float, now: int) -> int:
    short = need - level(limit_state, now)
    if not limit_state.rule.rate or short <= _SLACK:
        return now
    return now + math.ceil(min(short * limit_state.rule.per / limit_state.rule.rate, _LONGEST_WAIT))
