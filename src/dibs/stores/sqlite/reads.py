"""Queries, each of which costs the same however many tasks are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import msgspec

from dibs.core.queries import Detail, Edge, Lane, Query, QueueCounts
from dibs.core.records import Entry, Place, Record, Status, Step
from dibs.errors import Unsupported
from dibs.stores.batching import fitting
from dibs.stores.contract import BACKLOG_HEADS, BACKLOG_WINDOW, PAGE_BYTES, PAGE_ROWS
from dibs.stores.sqlite import insert_buffer, labels, limits, lines, wire
from dibs.stores.sqlite.indexes import group_key, limit_keys
from dibs.stores.sqlite.tx import Tx

T = TypeVar("T")

_NO_BOUND = 2**62
_MAX_RELATIVES = 100
_MAX_AHEAD = 1_000
# Each row that is fetched gives up the GIL, which is slow to get back in a busy worker. So steps of under
# this many bytes are fetched as one row, although that doubles their size.
_SMALL_STEP = 4_096


def page(items: Iterable[T], size: Callable[[T], int]) -> list[T]:
    """The items up to the one that fills a page. The rest are never taken from the iterable."""
    taken, room = [], PAGE_BYTES
    for item in items:
        taken.append(item)
        room -= size(item)
        if room <= 0:
            break
    return taken


def record(tx: Tx, task_id: str, *, slim: bool = False, results: bool = False) -> Record | None:
    if row := tx.one("read_task", results or not slim, not slim, task_id):
        return wire.to_record(row)
    if tx.buffered and (row := tx.one("buffered_task", task_id)):
        return wire.from_buffer((*row[:-1], b"") if slim else row)
    return None


def get(tx: Tx, ids: Iterable[str], *, slim: bool, results: bool = False) -> list[Record | None]:
    return page((record(tx, task_id, slim=slim, results=results) for task_id in ids), wire.size)


def statuses(tx: Tx, ids: Sequence[str]) -> list[Status | None]:
    found = {edge.id: edge.status for edge in _edges(tx.all("names_and_statuses", wire.as_json(list(ids))))}
    return [found.get(task_id) for task_id in ids]


def answers(tx: Tx, ids: list[str | None], newest: int, room: int) -> list[Record | str | None]:
    """The tasks that answer an enqueue, and past `room` bytes only their ids."""
    found: list[Record | str | None] = []
    for task_id in ids:
        task = tx.task(task_id) if task_id and room > 0 else None
        # A task that this transaction stored is in memory already.
        if task and task.seq <= newest:
            room -= wire.size(task)
        found.append(task or task_id)
    return found


def steps(tx: Tx, task_id: str, start: str = "", limit: int = PAGE_ROWS) -> tuple[list[Step], str | None]:
    position, _, name = start.partition(":")
    after, limit = (int(position) if start else -_NO_BOUND, name), min(limit, PAGE_ROWS)
    sizes = msgspec.json.decode(tx.value("step_sizes", task_id, *after, limit + 1))
    count = fitting(sizes[:limit], PAGE_BYTES)
    if sum(sizes[:count]) < count * _SMALL_STEP:
        found = wire.to_steps(tx.value("small_steps", task_id, *after, count))
    else:
        found = [wire.to_step(row) for row in (tx.all("steps", task_id, *after, count) if count else ())]
    return found, found[-1].cursor if 0 < count < len(sizes) else None


def history(tx: Tx, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
    first = int(start or 0)
    count, rest = _cut(tx.all("entry_sizes", task_id, first, PAGE_ROWS + 1))
    return [wire.to_entry(row) for row in (tx.all("entries", task_id, first, count) if count else ())], rest


def _cut(sizes: list[tuple[object, int]]) -> tuple[int, str | None]:
    """Given the keys and sizes of rows: how many fit on a page, and the key of the first that does not."""
    count = len(page(sizes[:PAGE_ROWS], lambda row: row[1]))
    return count, str(sizes[count][0]) if count < len(sizes) else None


def find(tx: Tx, query: Query) -> list[Record]:
    before = _NO_BOUND if query.before is None else query.before
    wanted = set(Status) if query.status is None else {query.status}
    found = [
        (task.seq, task.id)
        for task in insert_buffer.tasks(tx)
        if task.status in wanted and task.seq < before and _matches(query, task.queue, task.name)
    ]
    unfiltered = query.status is None and query.queue is None and query.name is None
    if query.label is not None:
        if not unfiltered:
            raise Unsupported("a label cannot be combined with a status, a queue or a name")
        # No task in the insert buffer has a label.
        found, seqs = [], labels.newest(tx, query.label, before, query.limit)
    elif unfiltered:
        seqs = tx.column("newest", before, query.limit)
    else:
        seqs = []
        for lane in _lanes(tx):
            if _matches(query, lane.queue, lane.name):
                for status in lane.counts.keys() & wanted - {Status.RUNNING}:
                    seqs += tx.column("newest_in", lane.queue, lane.name, status, before, query.limit)
        if Status.RUNNING in wanted:
            seqs += tx.column("newest_running", query.queue, query.name, before, query.limit)
    found += tx.all("ids_by_seq", wire.as_json(sorted(seqs, reverse=True)[: query.limit]))
    ids = [task_id for _, task_id in sorted(found, reverse=True)[: query.limit]]
    return [task for task in get(tx, ids, slim=query.slim) if task]


def detail(tx: Tx, task_id: str, *, slim: bool, with_history: bool) -> Detail | None:
    task = record(tx, task_id, slim=slim)
    if task is None:
        return None
    entries, more_entries = history(tx, task_id) if with_history else ([], None)
    first_steps, more_steps = ([], None) if slim else steps(tx, task_id)
    parents = _edges(
        tx.all("names_and_statuses", wire.as_json([*task.after, *tx.column("gathered", task.seq)]))
    )
    parents.sort(key=lambda edge: 2 if edge.status is Status.COMPLETED else 0 if edge.status.final else 1)
    blocker = lines.blocker(tx, task) if task.place is Place.BEHIND else None
    return Detail(
        now=tx.now,
        record=task,
        entries=entries,
        steps=first_steps,
        parents=parents[:_MAX_RELATIVES],
        dependents=_edges(tx.all("dependents", task_id, _MAX_RELATIVES)),
        limit_states=[limit.state for limit in limits.load(tx, limit_keys(task)) if limit.stored],
        paused=bool(tx.all("paused", task.queue, task.name)),
        ahead=_ahead(tx, task) if task.place is Place.READY else 0,
        more_entries=more_entries,
        more_steps=more_steps,
        blocker=_edges(tx.all("task_at_seq", blocker[2]))[0] if blocker else None,
        waits_at=tx.value("waits_at", group_key(task)) if task.place is Place.READY else None,
    )


def queue_counts(tx: Tx) -> QueueCounts:
    lanes = {(lane.queue, lane.name): lane for lane in _lanes(tx)}
    for new in insert_buffer.tasks(tx):
        lane = lanes.setdefault((new.queue, new.name), Lane(new.queue, new.name, {}, 0, None, {}))
        lane.counts["queued"] = lane.counts.get("queued", 0) + 1
        _note_due(lane, new.run_at)
    # A timer that ran out while no worker was running is no longer delayed.
    for queue, name, n, due in tx.all("overdue_timers", tx.now):
        lanes[queue, name].delayed -= n
        _note_due(lanes[queue, name], due)
    heads = list(islice(_heads(tx), BACKLOG_HEADS))
    for queue, name, due in heads:
        _note_due(lanes[queue, name], due)
    if len(heads) == BACKLOG_HEADS:
        for lane in lanes.values():
            _note_due(lane, tx.value("oldest_in_window", lane.queue, lane.name, BACKLOG_WINDOW))
    return QueueCounts(tx.now, list(lanes.values()), tx.all("pauses"), tx.fence)


def _note_due(lane: Lane, due: int | None) -> None:
    if due is not None and (lane.oldest is None or due < lane.oldest):
        lane.oldest = due


def _lanes(tx: Tx) -> list[Lane]:
    lanes = []
    for queue, name, *amounts in tx.all("lanes"):
        lane = Lane(queue, name, {}, 0, None, {})
        for counter, amount in zip(wire.COUNTERS, amounts, strict=True):
            if counter == "timers":
                lane.delayed = amount
            elif amount and counter.startswith("total_"):
                lane.tallies[counter.removeprefix("total_")] = amount
            elif amount:
                lane.counts[counter] = amount
        lanes.append(lane)
    return lanes


def _heads(tx: Tx) -> Iterator[tuple[str, str, int]]:
    """The lane and due time of each group's first task at each priority, and of the tasks in backlogs."""
    key, rank = "", 0
    while head := tx.one("next_priority", key, rank):
        key, rank, due = head
        _, queue, name, _ = wire.split_group_key(key)
        yield queue, name, due
    yield from tx.all("first_in_backlogs", BACKLOG_HEADS)


def _edges(found: list[tuple[str, str, str]]) -> list[Edge]:
    return [Edge(task_id, name, Status(status)) for task_id, name, status in found]


def _matches(query: Query, queue: str, name: str) -> bool:
    return query.queue in (None, queue) and query.name in (None, name)


def _ahead(tx: Tx, task: Record) -> int:
    rank = -task.priority

    def bound(fair_hash: int) -> tuple[int, int, int]:
        """Tasks of another fair key count only if they have a higher priority."""
        return (rank, task.run_at, task.seq) if fair_hash == task.fair_hash else (rank, -_NO_BOUND, 0)

    ahead = sum(
        new.queue == task.queue and (-new.priority, new.run_at, new.seq) < bound(0)
        for new in insert_buffer.tasks(tx)
    )
    position = rank, task.fair_hash, task.run_at, task.seq
    for key, fair_hash in tx.all("groups_ahead", task.queue, *position, BACKLOG_HEADS):
        ahead += tx.value("members_before", key, *bound(fair_hash), _MAX_AHEAD - ahead)
    return ahead
