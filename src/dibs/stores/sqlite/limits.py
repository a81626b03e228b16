"""Concurrency slots, token buckets, and the backlogs behind them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import astuple

from dibs.core import token_bucket
from dibs.core.records import Gauge, Place, Record, Rule
from dibs.stores.sqlite import rows
from dibs.stores.sqlite.tx import Tx


def find(tx: Tx, key: str) -> Gauge | None:
    row = tx.one("gauge", key)
    return rows.to_gauge(row) if row else None


def save(tx: Tx, gauge: Gauge) -> None:
    tx.run("save_gauge", *astuple(gauge.rule), *astuple(gauge)[1:])


def _get(tx: Tx, key: str) -> Gauge:
    return find(tx, key) or Gauge(Rule(key), at=tx.now)


def join(tx: Tx, task: Record, *, define: bool) -> None:
    """Count the task as a user of its limits. With `define`, its rules replace theirs."""
    for rule in task.limits or ():
        gauge = _get(tx, rule.key)
        changed = gauge.rule != rule and (define or gauge.rule == Rule(rule.key))
        if changed:
            token_bucket.redefine(gauge, rule, tx.now)
        gauge.users += 1
        save(tx, gauge)
        if changed:
            _reopen(tx, gauge)


def leave(tx: Tx, task: Record) -> None:
    for rule in task.limits or ():
        gauge = _get(tx, rule.key)
        gauge.users -= 1
        save(tx, gauge)
        retire(tx, gauge)


def take(tx: Tx, task: Record) -> str | None:
    """Take from all of the task's limits, or return the key of the first that has no room."""
    gauges = [_get(tx, rule.key) for rule in task.limits or ()]
    for gauge in gauges:
        if token_bucket.opens_at(gauge, task.cost, tx.now) != tx.now:
            return gauge.rule.key
    for gauge in gauges:
        token_bucket.spend(gauge, task.cost, tx.now)
        save(tx, gauge)
    return None


def occupy(tx: Tx, task: Record) -> None:
    for rule in task.limits or ():
        gauge = _get(tx, rule.key)
        gauge.used += 1
        save(tx, gauge)


def free(tx: Tx, keys: Iterable[str]) -> None:
    for key in keys:
        gauge = _get(tx, key)
        gauge.used -= 1
        save(tx, gauge)
        _reopen(tx, gauge)
        retire(tx, gauge)


def hold(tx: Tx, key: str, until: int) -> None:
    gauge = _get(tx, key)
    gauge.held_until = max(gauge.held_until, until)
    save(tx, gauge)
    retire(tx, gauge)


def wake(tx: Tx, key: str) -> None:
    tx.run("clear_limit_wake", key)
    gauge = _get(tx, key)
    _reopen(tx, gauge)
    retire(tx, gauge)


def rewind(tx: Tx, key: str) -> None:
    if (gauge := find(tx, key)) and gauge.at > tx.now:
        token_bucket.rewind(gauge, tx.now)
        save(tx, gauge)
        wake(tx, key)


def refresh(tx: Tx, key: str, queue: str, name: str) -> None:
    """Let the best task behind this limit into its lane if there is room, and no other."""
    head = tx.one("best_gated", key, queue, name, "ready")
    best = tx.one("best_gated", key, queue, name, "backlog")
    if head and (not best or head < best):
        best = head
    if not best:
        return
    opens_at = token_bucket.opens_at(_get(tx, key), best[4], tx.now)
    admitted = best if opens_at == tx.now else None
    if head and head is not admitted:
        _move(tx, head[3], Place.BACKLOG)
    if admitted and admitted is not head:
        tx.raised.append(_move(tx, admitted[3], Place.READY))
        tx.hint = True
    if opens_at is not None and not admitted and tx.run("wake_limit_by", opens_at, key):
        tx.hint = True


def retire(tx: Tx, gauge: Gauge) -> None:
    """Delete a limit that nothing uses, as soon as it has nothing to remember."""
    if gauge.users or gauge.used:
        return
    idle_at = token_bucket.idle_at(gauge, tx.now)
    if idle_at <= tx.now:
        tx.run("delete_gauge", gauge.rule.key)
    else:
        tx.run("wake_limit_by", idle_at, gauge.rule.key)


def _move(tx: Tx, task_id: str, place: Place) -> Record:
    task = tx.task(task_id)
    task.place = place
    tx.save(task)
    return task


def _reopen(tx: Tx, gauge: Gauge) -> None:
    lane = ("", "")
    while lane := tx.one("next_gated_lane", gauge.rule.key, *lane):
        refresh(tx, gauge.rule.key, *lane)
