"""Queries, each of which costs the same however many tasks are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import TypeVar

from dibs.core.records import Detail, Edge, Entry, Lane, Place, Query, QueueCounts, Record, Status, Step
from dibs.stores.contract import BACKLOG_HEADS, BACKLOG_WINDOW, PAGE_BYTES, PAGE_ROWS
from dibs.stores.sqlite import insert_buffer, limits, wire
from dibs.stores.sqlite.tx import Tx

T = TypeVar("T")

_NO_BOUND = 2**62
_MAX_RELATIVES = 100
_MAX_AHEAD = 1_000
_PRIORITIES = 16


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


def steps(tx: Tx, task_id: str, start: str = "") -> tuple[list[Step], str | None]:
    count, rest = _cut(tx.all("step_sizes", task_id, start, PAGE_ROWS + 1))
    found = map(wire.to_step, tx.all("steps", task_id, start, count) if count else ())
    return sorted(found, key=attrgetter("at", "name")), rest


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
    if query.status is None and query.queue is None and query.name is None:
        seqs = tx.column("newest", before, query.limit)
    else:
        seqs = []
        for queue, name, counter, _ in tx.all("counts"):
            if counter in wanted and counter != Status.RUNNING and _matches(query, queue, name):
                seqs += tx.column("newest_in", queue, name, counter, before, query.limit)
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
        tx.all("names_and_statuses", wire.as_json([*task.after, *tx.column("gathered", task_id)]))
    )
    parents.sort(key=lambda edge: 2 if edge.status is Status.COMPLETED else 0 if edge.status.final else 1)
    limit_states = [limits.find(tx, rule.key) for rule in task.limits or ()]
    return Detail(
        now=tx.now,
        record=task,
        entries=entries,
        steps=first_steps,
        parents=parents[:_MAX_RELATIVES],
        dependents=_edges(tx.all("dependents", task_id, _MAX_RELATIVES)),
        limit_states=[limit_state for limit_state in limit_states if limit_state],
        paused=bool(tx.all("paused", task.queue, task.name)),
        ahead=_ahead(tx, task) if task.place is Place.READY else 0,
        more_entries=more_entries,
        more_steps=more_steps,
    )


def queue_counts(tx: Tx) -> QueueCounts:
    buffered: dict[tuple[str, str], list[Record]] = {key: [] for key in tx.all("lanes")}
    for new in insert_buffer.tasks(tx):
        buffered.setdefault((new.queue, new.name), []).append(new)
    lanes = {key: Lane(*key, {}, 0, _oldest(tx, *key, members), {}) for key, members in buffered.items()}
    for queue, name, counter, n in tx.all("counts"):
        lane = lanes[queue, name]
        if counter == "timer":
            lane.delayed = n
        elif counter.startswith("+"):
            lane.tallies[counter[1:]] = n
        else:
            lane.counts[counter] = n
    for key, members in buffered.items():
        if members:
            lanes[key].counts["queued"] = lanes[key].counts.get("queued", 0) + len(members)
    # A timer that ran out while no worker was running is no longer delayed.
    for queue, name, n, due in tx.all("overdue_timers", tx.now):
        lanes[queue, name].delayed -= n
        _note_due(lanes[queue, name], due)
    heads = list(islice(_backlog_heads(tx), BACKLOG_HEADS))
    for queue, name, due in heads:
        _note_due(lanes[queue, name], due)
    if len(heads) == BACKLOG_HEADS:
        for lane in lanes.values():
            _note_due(lane, tx.value("oldest_in_window", lane.queue, lane.name, BACKLOG_WINDOW))
    return QueueCounts(tx.now, list(lanes.values()), tx.all("pauses"), tx.fence)


def _note_due(lane: Lane, due: int | None) -> None:
    if due is not None and (lane.oldest is None or due < lane.oldest):
        lane.oldest = due


def _backlog_heads(tx: Tx) -> Iterator[tuple[str, str, int | None]]:
    """The lane and due time of the first task behind each limit, at each priority. One index probe each."""
    gate = ""
    while gate := tx.value("next_gate", gate):
        lane = ("", "")
        while lane := tx.one("next_gated_lane", gate, *lane):
            below, due = tx.one("backlog_head_below", gate, *lane, _NO_BOUND) or (None, None)
            # Yield even if there is no backlog, so that the caller can bound the probes.
            yield lane[0], lane[1], due
            while below is not None and (head := tx.one("backlog_head_below", gate, *lane, below)):
                below, due = head
                yield lane[0], lane[1], due


def _edges(found: list[tuple[str, str, str]]) -> list[Edge]:
    return [Edge(task_id, name, Status(status)) for task_id, name, status in found]


def _matches(query: Query, queue: str, name: str) -> bool:
    return query.queue in (None, queue) and query.name in (None, name)


def _oldest(tx: Tx, queue: str, name: str, buffered: list[Record]) -> int | None:
    heads: dict[int, int] = {}
    below = _NO_BOUND
    while len(heads) < _PRIORITIES and (head := tx.one("head_below", queue, name, below)):
        below, due = head
        heads[below] = due
    for new in buffered:
        heads[new.priority] = min(new.run_at, heads.get(new.priority, new.run_at))
    return min((heads[priority] for priority in sorted(heads)[-_PRIORITIES:]), default=None)


def _ahead(tx: Tx, task: Record) -> int:
    sort_key = (-task.priority, task.run_at, task.seq)
    ahead = sum(
        new.queue == task.queue and (-new.priority, new.run_at, new.seq) < sort_key
        for new in insert_buffer.tasks(tx)
    )
    for queue, name in tx.all("lanes"):
        if queue == task.queue:
            ahead += tx.value("ahead", queue, name, task.priority, task.run_at, task.seq, _MAX_AHEAD - ahead)
    return ahead
