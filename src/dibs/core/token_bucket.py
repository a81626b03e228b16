"""The arithmetic of a limit. Stores that cannot call this repeat it operation for operation."""

from __future__ import annotations

import math

from dibs.core.records import DAY, Gauge, Rule

# Forgives the rounding of a refill, so that a task is never left a hair short when its timer fires.
_SLACK = 1e-9
_LONGEST_WAIT = 36_500 * DAY


def level(gauge: Gauge, now: int) -> float:
    rule = gauge.rule
    return min(rule.burst, gauge.tokens + max(0, now - gauge.at) * rule.rate / rule.per)


def opens_at(gauge: Gauge, cost: float, now: int) -> int | None:
    """When a task of this cost fits: `now`, later, or None until a slot is freed."""
    rule = gauge.rule
    if rule.concurrency and gauge.used >= rule.concurrency:
        return None
    # The limit may have shrunk below the cost since the enqueue; a full bucket then has to do.
    return max(gauge.held_until, _refilled_at(gauge, min(cost, rule.burst), now))


def idle_at(gauge: Gauge, now: int) -> int:
    """When forgetting the limit would change nothing."""
    return max(gauge.held_until, _refilled_at(gauge, gauge.rule.burst, now))


def spend(gauge: Gauge, cost: float, now: int) -> None:
    gauge.used += 1
    gauge.tokens = level(gauge, now) - min(cost, gauge.rule.burst)
    gauge.at = max(gauge.at, now)


def redefine(gauge: Gauge, rule: Rule, now: int) -> None:
    gauge.tokens = min(level(gauge, now), rule.burst) if gauge.rule.rate else rule.burst
    gauge.rule = rule
    gauge.at = max(gauge.at, now)


def rewind(gauge: Gauge, now: int) -> None:
    """Move a limit that was last used in the future to the present, with the tokens and the hold it had."""
    gauge.held_until = max(gauge.held_until - (gauge.at - now), 0)
    gauge.at = now


def _refilled_at(gauge: Gauge, need: float, now: int) -> int:
    short = need - level(gauge, now)
    if not gauge.rule.rate or short <= _SLACK:
        return now
    return now + math.ceil(min(short * gauge.rule.per / gauge.rule.rate, _LONGEST_WAIT))
