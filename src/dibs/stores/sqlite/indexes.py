"""Which row a task has in `members`, `timers` or `backlog`. `Tx.write_tasks` adds and removes these rows."""

from __future__ import annotations

from typing import Any

from dibs.core.records import Place, Record
from dibs.stores.sqlite import wire

# A table and a row of it. The row's first four values identify it: a key, the rank, the due time and the seq.
IndexRow = tuple[str, tuple[Any, ...]]


def limit_keys(task: Record) -> list[str]:
    """The keys of the limits that the task needs in order to start, and holds while it runs."""
    return [rule.key for rule in task.limits] if task.limits else []


def group_key(task: Record) -> str:
    return wire.group_key(task.fair_hash, task.queue, task.name, limit_keys(task))


def index_row(task: Record) -> IndexRow | None:
    common = -task.priority, task.run_at, task.seq, len(task.payload)
    if task.place is Place.READY:
        return "members", (group_key(task), *common, task.wake_at, repr(task.cost))
    if task.place is Place.TIMER and task.order is None:
        return "timers", (group_key(task), *common)
    if task.place is Place.BACKLOG:
        return "backlog", (task.gate, *common, task.cost)
    return None
