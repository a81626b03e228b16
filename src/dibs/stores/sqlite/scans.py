"""Reads that look through all ids or all groups, a bounded number in each call."""

from __future__ import annotations

from collections import defaultdict

from dibs.core.queries import Group
from dibs.core.records import GROUP_COUNT, Record
from dibs.stores.batching import fitting
from dibs.stores.contract import PAGE_BYTES
from dibs.stores.sqlite import insert_buffer, wire
from dibs.stores.sqlite.indexes import group_key
from dibs.stores.sqlite.tx import Tx

_PAGE_IDS = 20_000
_PAGE_GROUPS = 200


def ids_ending(tx: Tx, suffix: str, start: str) -> tuple[list[str], str | None]:
    looked_at, last, found = tx.one("ids_ending", suffix, start, _PAGE_IDS)
    # The buffer comes first, since a flush could move its tasks to where the scan has already been.
    buffered = [] if start else [task.id for task in insert_buffer.tasks(tx) if task.id.endswith(suffix)]
    return [*buffered, *wire.ids(found)], last if looked_at == _PAGE_IDS else None


def groups(tx: Tx, start: str) -> tuple[list[Group], str | None]:
    rows = tx.all("groups_after", start, GROUP_COUNT, _PAGE_GROUPS + 1)
    # Only a head's row has the fair key, and SQLite has to pass its payload to get there.
    count = fitting((size for *_, size in rows[:_PAGE_GROUPS]), PAGE_BYTES)
    end = rows[count - 1][0] if count < len(rows) else None
    buffered: defaultdict[str, list[Record]] = defaultdict(list)
    for task in insert_buffer.tasks(tx):
        if start < (key := group_key(task)) and (end is None or key <= end):
            buffered[key].append(task)
    found = []
    for key, queue, name, waits_at, rank, run_at, seq, ready, _ in rows[:count]:
        new = buffered.pop(key, [])
        _, run_at = min([(rank, run_at), *map(_rank_and_due_time, new)])
        ready = min(ready + len(new), GROUP_COUNT)
        found.append(Group(queue, name, tx.value("fair_key", seq), ready, run_at, waits_at))
    for new in buffered.values():
        head = min(new, key=_rank_and_due_time)
        found.append(Group(head.queue, head.name, None, len(new), head.run_at, None))
    return found, end


def _rank_and_due_time(task: Record) -> tuple[int, int]:
    return -task.priority, task.run_at
