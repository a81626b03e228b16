"""Concurrency slots and token buckets. A transaction reads each limit once, and writes it once at its end.

`waiters.py` decides who gets the room that a limit has.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from dibs.core import token_bucket
from dibs.core.records import ASKED_LATELY, LimitState, Rule
from dibs.stores.sqlite import turns, wire
from dibs.stores.sqlite.tx import Tx

FIRST_WAITERS = 2  # how many waiters the statement `limits` lists
# A row begins with this many columns: the key, and all that starts and completions change.
_USAGE = 6


class Limit(Struct, eq=False, gc=False):
    key: str
    state: LimitState
    cursors: turns.Cursors = {}
    review_at: int | None = None  # when a claim is next to review it
    delete_at: int | None = None  # when maintenance is to delete it, if it is still unused
    first_waiters: Sequence[str] = ()  # their group keys, as they were when the limit was read
    has_waiters: bool = False  # This stays set after the last has left.
    has_backlog: bool = False
    stored: tuple[Any, ...] | None = None  # its row, as it was read
    stored_review_at: int | None = None

    def has_no_slot(self) -> bool:
        return 0 < self.state.rule.concurrency <= self.state.used

    def wake(self, now: int) -> None:
        """Have the next claim review the limit, if any task waits for it."""
        if (self.has_waiters or self.has_backlog) and (self.review_at is None or self.review_at > now):
            self.review_at = now


def load(tx: Tx, keys: Sequence[str]) -> list[Limit]:
    """The limits with these keys, read together. One that is not stored has no bounds."""
    if not keys:
        return []
    if missing := {key for key in keys if key not in tx.limits}:
        for row in tx.all("limits", wire.as_json(missing)):
            key = row[0]
            tx.limits[key] = _from_row(row)
            missing.remove(key)
        for key in missing:
            tx.limits[key] = Limit(key, _unbounded(tx, key))
    return [tx.limits[key] for key in keys]


def get(tx: Tx, key: str) -> Limit:
    return tx.limits.get(key) or load(tx, [key])[0]


def write(tx: Tx) -> None:
    """Store the limits that have changed, and drop them all from memory."""
    if not tx.limits:
        return
    changed, used, deleted = [], [], []
    for key, limit in tx.limits.items():
        if _is_unused(limit.state) and limit.state == _unbounded(tx, key):
            if limit.stored:
                deleted.append((key,))
            continue
        row, stored = _row(limit), limit.stored
        if not stored or row[_USAGE:] != stored[_USAGE:]:
            changed.append(row)
        elif row != stored:
            used.append(row[:_USAGE])
        if limit.review_at is not None:
            tx.notify |= limit.stored_review_at is None or limit.review_at < limit.stored_review_at
    tx.with_rows("save_limit", changed)
    tx.many("save_usage", used)
    tx.many("delete_limit", deleted)
    tx.limits.clear()


def add_user(tx: Tx, rules: Sequence[Rule] | None, *, define: bool) -> None:
    """Count a user of each of these limits. Without `define`, the rules apply only where there are none."""
    for rule in rules or ():
        limit = get(tx, rule.key)
        state, before = limit.state, limit.state.rule
        if define or (state.declared or before) == Rule(rule.key):
            token_bucket.declare(state, rule, tx.now)
        state.users += 1
        if state.rule != before:
            limit.wake(tx.now)


def remove_users(tx: Tx, keys: Sequence[str]) -> None:
    for limit in load(tx, keys):
        limit.state.users -= 1
        forget_if_idle(tx, limit)


def occupy_slots(tx: Tx, keys: Sequence[str]) -> None:
    """Take a slot of each limit whether or not there is room, for a task that is loaded as running."""
    for limit in load(tx, keys):
        limit.state.used += 1


def free_slots(tx: Tx, keys: Sequence[str]) -> None:
    for limit in load(tx, keys):
        limit.state.used -= 1
        limit.wake(tx.now)
        forget_if_idle(tx, limit)


def hold(tx: Tx, key: str, until: int) -> None:
    limit = get(tx, key)
    limit.state.held_until = max(limit.state.held_until, until)
    forget_if_idle(tx, limit)


def set_override(tx: Tx, key: str, override: Rule | None) -> None:
    limit = get(tx, key)
    token_bucket.override(limit.state, override, tx.now)
    limit.wake(tx.now)
    forget_if_idle(tx, limit)


def rewind(tx: Tx, keys: Sequence[str]) -> None:
    for limit in load(tx, keys):
        if limit.state.at > tx.now:
            token_bucket.rewind(limit.state, tx.now)
            limit.wake(tx.now)
            forget_if_idle(tx, limit)


def wake_after_pause(tx: Tx) -> None:
    """A paused waiter may be holding others back. Any limit where it could is to wake soon anyway."""
    tx.notify |= tx.run("wake_limits_early", tx.now, tx.now + ASKED_LATELY) > 0


def delete_idle(tx: Tx, keys: Iterable[str]) -> None:
    for limit in load(tx, list(keys)):
        limit.delete_at = None
        forget_if_idle(tx, limit)


def forget_if_idle(tx: Tx, limit: Limit) -> None:
    """Forget a limit that nothing uses, as soon as it has nothing to remember."""
    if not _is_unused(limit.state):
        return
    limit.delete_at, limit.review_at = token_bucket.idle_at(limit.state, tx.now), None
    if limit.delete_at <= tx.now:
        limit.state, limit.cursors, limit.delete_at = _unbounded(tx, limit.key), {}, None


def to_state(row: tuple[Any, ...]) -> LimitState:
    key, used, tokens, at, users, _, concurrency, rate, per, burst, held_until, override, declared = row[:13]
    state = LimitState(Rule(key, concurrency, rate, per, burst), used, tokens, at, held_until, users)
    if override:
        state.override, state.declared = wire.to_rule(override), wire.to_rule(declared) if declared else None
    return state


def _from_row(row: tuple[Any, ...]) -> Limit:
    review_at, delete_at, waiters, has_backlog = row[13:]
    limit = Limit(row[0], to_state(row), turns.from_column(row[5]), review_at, delete_at)
    limit.has_backlog, limit.stored, limit.stored_review_at = bool(has_backlog), row[:15], review_at
    if waiters:
        limit.first_waiters, limit.has_waiters = wire.ids(waiters), True
    return limit


def _row(limit: Limit) -> tuple[Any, ...]:
    state, rule = limit.state, limit.state.rule
    override = wire.as_json(state.override) if state.override else ""
    declared = wire.as_json(state.declared) if state.declared else ""
    return (
        *(limit.key, state.used, state.tokens, state.at, state.users, turns.to_column(limit.cursors)),
        *(rule.concurrency, rule.rate, rule.per, rule.burst, state.held_until, override, declared),
        *(limit.review_at, limit.delete_at),
    )


def _is_unused(state: LimitState) -> bool:
    return not (state.users or state.used or state.override)


def _unbounded(tx: Tx, key: str) -> LimitState:
    return LimitState(Rule(key), at=tx.now)
