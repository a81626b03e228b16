"""Queries, each of which costs the same however many tasks are stored."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.records import Census, Detail, Edge, Lane, Place, Query, Record, Status
from dibs.stores.sqlite import limits, rows, tail
from dibs.stores.sqlite.tx import Tx

_NO_BOUND = 2**62
_KIN = 100
_AHEAD = 1_000
_PRIORITIES = 16


def by_seq(tx: Tx, seqs: Sequence[int]) -> list[Record]:
    return [rows.to_record(row) for row in tx.all("tasks_by_seq", rows.listed(seqs))]


def find(tx: Tx, query: Query) -> list[Record]:
    before = _NO_BOUND if query.before is None else query.before
    statuses = set(Status) if query.status is None else {query.status}
    found = [
        task
        for task in reversed(tail.tasks(tx))
        if task.status in statuses and task.seq < before and _matches(query, task.queue, task.name)
    ][: query.limit]
    room = query.limit - len(found)
    if query.status is None and query.queue is None and query.name is None:
        return found + by_seq(tx, tx.column("newest", before, room))
    seqs: list[int] = []
    for queue, name, what, _ in tx.all("counts"):
        if what in statuses and what != Status.RUNNING and _matches(query, queue, name):
            seqs += tx.column("newest_in", queue, name, what, before, room)
    if Status.RUNNING in statuses:
        seqs += tx.column("newest_running", query.queue, query.name, before, room)
    return found + by_seq(tx, sorted(seqs, reverse=True)[:room])


def detail(tx: Tx, task_id: str) -> Detail | None:
    task = tx.find(task_id)
    if task is None:
        return None
    parents = _edges(tx.all("kin", rows.listed([*task.after, *tx.column("gathered", task_id)])))
    parents.sort(key=lambda edge: 2 if edge.status is Status.COMPLETED else 0 if edge.status.final else 1)
    gauges = [limits.find(tx, rule.key) for rule in task.limits or ()]
    return Detail(
        now=tx.now,
        record=task,
        entries=[rows.to_entry(row) for row in tx.all("entries", task_id)],
        steps=[rows.to_step(row) for row in tx.all("steps", task_id)],
        parents=parents[:_KIN],
        dependents=_edges(tx.all("dependents", task_id, _KIN)),
        gauges=[gauge for gauge in gauges if gauge],
        paused=bool(tx.all("paused", task.queue, task.name)),
        ahead=_ahead(tx, task) if task.place is Place.READY else 0,
    )


def census(tx: Tx) -> Census:
    unfiled: dict[tuple[str, str], list[Record]] = {key: [] for key in tx.all("lanes")}
    for new in tail.tasks(tx):
        unfiled.setdefault((new.queue, new.name), []).append(new)
    lanes = {key: Lane(*key, {}, 0, _oldest(tx, *key, members), {}) for key, members in unfiled.items()}
    for queue, name, what, n in tx.all("counts"):
        lane = lanes[queue, name]
        if what == "timer":
            lane.delayed = n
        elif what.startswith("+"):
            lane.tallies[what[1:]] = n
        else:
            lane.counts[what] = n
    for key, members in unfiled.items():
        if members:
            lanes[key].counts["queued"] = lanes[key].counts.get("queued", 0) + len(members)
    # Timers that have run out while no worker was there to promote them.
    for queue, name, n, due in tx.all("overdue_timers", tx.now):
        lane = lanes[queue, name]
        lane.delayed -= n
        lane.oldest = due if lane.oldest is None else min(lane.oldest, due)
    return Census(tx.now, list(lanes.values()), tx.all("pauses"), tx.fence)


def _edges(found: list[tuple[str, str, str]]) -> list[Edge]:
    return [Edge(task_id, name, Status(status)) for task_id, name, status in found]


def _matches(query: Query, queue: str, name: str) -> bool:
    return query.queue in (None, queue) and query.name in (None, name)


def _oldest(tx: Tx, queue: str, name: str, unfiled: list[Record]) -> int | None:
    heads: dict[int, int] = {}
    below = _NO_BOUND
    while len(heads) < _PRIORITIES and (head := tx.one("head_below", queue, name, below)):
        below, due = head
        heads[below] = due
    for new in unfiled:
        heads[new.priority] = min(new.run_at, heads.get(new.priority, new.run_at))
    return min((heads[priority] for priority in sorted(heads)[-_PRIORITIES:]), default=None)


def _ahead(tx: Tx, task: Record) -> int:
    turn = (-task.priority, task.run_at, task.seq)
    ahead = sum(
        new.queue == task.queue and (-new.priority, new.run_at, new.seq) < turn for new in tail.tasks(tx)
    )
    for queue, name in tx.all("lanes"):
        if queue == task.queue:
            ahead += tx.value("ahead", queue, name, task.priority, task.run_at, task.seq, _AHEAD - ahead)
    return ahead
