"""Concurrency slots, token buckets, and the backlogs behind them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import astuple

from dibs.core import token_bucket
from dibs.core.records import LimitState, Place, Record, Rule
from dibs.stores.sqlite import wire
from dibs.stores.sqlite.tx import Tx

# Columns of the statement `best_gated`.
_ID, _COST = 3, 4


def find(tx: Tx, key: str) -> LimitState | None:
    row = tx.one("limit_state", key)
    return wire.to_limit_state(row) if row else None


def save(tx: Tx, limit_state: LimitState) -> None:
    rules = (rule and wire.pack(rule) for rule in (limit_state.override, limit_state.declared))
    tx.run("save_limit_state", *astuple(limit_state.rule), *astuple(limit_state)[1:6], *rules)


def set_override(tx: Tx, key: str, override: Rule | None) -> None:
    limit_state = _get(tx, key)
    token_bucket.override(limit_state, override, tx.now)
    save(tx, limit_state)
    wake(tx, key)


def _get(tx: Tx, key: str) -> LimitState:
    return find(tx, key) or LimitState(Rule(key), at=tx.now)


def add_user(tx: Tx, task: Record, *, define: bool) -> None:
    """Count the task as a user of its limits. With `define`, its rules replace theirs."""
    for rule in task.limits or ():
        limit_state = _get(tx, rule.key)
        before = limit_state.rule
        if define or (limit_state.declared or before) == Rule(rule.key):
            token_bucket.declare(limit_state, rule, tx.now)
        changed = limit_state.rule != before
        limit_state.users += 1
        save(tx, limit_state)
        if changed:
            _refresh_lanes(tx, limit_state)


def remove_user(tx: Tx, task: Record) -> None:
    for rule in task.limits or ():
        limit_state = _get(tx, rule.key)
        limit_state.users -= 1
        save(tx, limit_state)
        delete_if_idle(tx, limit_state)


def take(tx: Tx, task: Record) -> str | None:
    """Take from all of the task's limits, or return the key of the first that has no room."""
    limit_states = [_get(tx, rule.key) for rule in task.limits or ()]
    for limit_state in limit_states:
        if token_bucket.opens_at(limit_state, task.cost, tx.now) != tx.now:
            return limit_state.rule.key
    for limit_state in limit_states:
        token_bucket.spend(limit_state, task.cost, tx.now)
        save(tx, limit_state)
    return None


def occupy(tx: Tx, task: Record) -> None:
    """Take a slot of each limit whether or not there is room, for a task that is loaded as running."""
    for rule in task.limits or ():
        limit_state = _get(tx, rule.key)
        limit_state.used += 1
        save(tx, limit_state)


def free(tx: Tx, keys: Iterable[str]) -> None:
    for key in keys:
        limit_state = _get(tx, key)
        limit_state.used -= 1
        save(tx, limit_state)
        _refresh_lanes(tx, limit_state)
        delete_if_idle(tx, limit_state)


def hold(tx: Tx, key: str, until: int) -> None:
    limit_state = _get(tx, key)
    limit_state.held_until = max(limit_state.held_until, until)
    save(tx, limit_state)
    delete_if_idle(tx, limit_state)


def wake(tx: Tx, key: str) -> None:
    tx.run("clear_limit_wake", key)
    limit_state = _get(tx, key)
    _refresh_lanes(tx, limit_state)
    delete_if_idle(tx, limit_state)


def rewind(tx: Tx, key: str) -> None:
    if (limit_state := find(tx, key)) and limit_state.at > tx.now:
        token_bucket.rewind(limit_state, tx.now)
        save(tx, limit_state)
        wake(tx, key)


def refresh(tx: Tx, key: str, queue: str, name: str) -> None:
    """Let the best task behind this limit into its lane if there is room, and no other."""
    head = tx.one("best_gated", key, queue, name, "ready")
    best = tx.one("best_gated", key, queue, name, "backlog")
    if head and (not best or head < best):
        best = head
    if not best:
        return
    opens_at = token_bucket.opens_at(_get(tx, key), best[_COST], tx.now)
    admitted = best if opens_at == tx.now else None
    if head and head is not admitted:
        _move(tx, head[_ID], Place.BACKLOG)
    if admitted and admitted is not head:
        tx.admitted.append(_move(tx, admitted[_ID], Place.READY))
        tx.notify = True
    if opens_at is not None and not admitted and tx.run("wake_limit_by", opens_at, key):
        tx.notify = True


def delete_if_idle(tx: Tx, limit_state: LimitState) -> None:
    """Delete a limit that nothing uses, as soon as it has nothing to remember."""
    if limit_state.users or limit_state.used or limit_state.override:
        return
    idle_at = token_bucket.idle_at(limit_state, tx.now)
    if idle_at <= tx.now:
        tx.run("delete_limit_state", limit_state.rule.key)
    else:
        tx.run("wake_limit_by", idle_at, limit_state.rule.key)


def _move(tx: Tx, task_id: str, place: Place) -> Record:
    task = tx.task(task_id)
    task.place = place
    tx.save(task)
    return task


def _refresh_lanes(tx: Tx, limit_state: LimitState) -> None:
    """Refresh each lane that has tasks behind this limit."""
    lane = ("", "")
    while lane := tx.one("next_gated_lane", limit_state.rule.key, *lane):
        refresh(tx, limit_state.rule.key, *lane)
