"""Which rows a task has in the tables that index tasks by place. `Tx.write_tasks` adds and removes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dibs.core.records import BLOCKING, Permit, Place, Record, Wait
from dibs.stores.sqlite import wire

# A table and a row of it. The row's first four values identify it: a key, the rank, the due time and the seq.
# A row of `labels` has only two.
IndexRow = tuple[str, tuple[Any, ...]]


def permit_keys(permits: Iterable[Permit]) -> list[str]:
    return [rule.key for permit in permits for rule in permit.limits]


def own_keys(task: Record) -> list[str]:
    return [rule.key for rule in task.limits] if task.limits else []


def limit_keys(task: Record) -> list[str]:
    """The keys of the limits that the task uses, once for each use. A running task holds a slot for each."""
    return own_keys(task) + permit_keys((task.wanted,) if task.wanted else task.permits)


def group_key(task: Record) -> str:
    return wire.group_key(task.fair_hash, task.queue, task.name, limit_keys(task))


def index_row(task: Record) -> IndexRow | None:
    common = -task.priority, task.run_at, task.seq, len(task.payload)
    costs = {rule.key: task.wanted.cost for rule in task.wanted.limits} if task.wanted else {}
    if task.place is Place.READY:
        permit_costs = wire.as_json(costs) if costs else None
        return "members", (group_key(task), *common, task.wake_at, repr(task.cost), permit_costs)
    if task.place is Place.TIMER and task.order is None:
        return "timers", (group_key(task), *common)
    if task.place is Place.BACKLOG:
        return "backlog", (task.gate, *common, costs.get(task.gate or "", task.cost))
    if task.place is Place.FINAL and task.order_position is not None:
        return "labels", (BLOCKING, task.seq)
    return None


def channel_rows(seq: int, wait: Wait | None) -> list[tuple[str, int, int]]:
    """A waiting task's rows in `channel_waiters`."""
    return [(channel, position, seq) for channel, position in wait.channels.items()] if wait else []
