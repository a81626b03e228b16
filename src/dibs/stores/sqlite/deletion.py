"""Deleting final tasks with all that belongs to them, for retention and for operators."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from dibs.core.records import BLOCKING, RESEND_WINDOW, SECOND, Record, Verdict
from dibs.stores.contract import ROW_BYTES
from dibs.stores.sqlite import lines, links, transitions, wire, zone_map
from dibs.stores.sqlite.tx import Tx


class _Final(Struct, array_like=True, gc=False):
    """A final task, and which other tables have rows for it. For most tasks, none has."""

    id: str
    seq: int
    queue: str
    name: str
    status: str
    size: int
    is_needed: bool  # by a dependent or by a cancelled lease
    has_entries: bool
    has_steps: bool
    has_logs: bool
    has_edges: bool
    has_link: bool
    labels: str | None  # the column, as JSON
    order: str | None
    order_position: int | None  # It is set while the task blocks its line.


# It is not strict because SQLite gives 0 and 1 for false and true.
_decode = msgspec.json.Decoder(list[_Final], strict=False).decode


def delete(tx: Tx, task: Record) -> tuple[Verdict, int]:
    """Delete a final task unless it is needed. Also returns the work, in rows."""
    [found] = _read(tx, [task.seq])
    work = _work(tx, found)
    if found.is_needed:
        return Verdict.NEEDED, work
    _delete(tx, [found])
    return Verdict.OK, work


def delete_old(tx: Tx, seqs: Sequence[int], budget: int) -> None:
    """Delete these tasks until that has cost `budget` rows. Any that is needed is put off instead."""
    doomed: list[_Final] = []
    needed: list[_Final] = []
    for found in _read(tx, seqs):
        (needed if found.is_needed else doomed).append(found)
        budget -= 1 + _work(tx, found)
        if budget <= 0:
            break
    if doomed:
        _delete(tx, doomed)
    for task in tx.tasks_by_seq([found.seq for found in needed]):
        age = tx.now - (task.finished_at or 0)
        task.wake_at = tx.now + min(max(age, SECOND), 3_600 * SECOND)
        tx.save(task)


def _read(tx: Tx, seqs: Sequence[int]) -> list[_Final]:
    return _decode(tx.value("final_tasks", wire.as_json(seqs)))


def _work(tx: Tx, task: _Final) -> int:
    size, edges = task.size, 0
    if not task.is_needed:
        if task.has_entries or task.has_steps:
            size += transitions.size_of_records(tx, task.id, task.seq)
        if task.has_edges:
            edges = tx.value("edges_in", task.seq)
    return size // ROW_BYTES + edges


def _delete(tx: Tx, tasks: list[_Final]) -> None:
    seqs = wire.as_json([task.seq for task in tasks])
    _remember(tx, tasks, seqs)
    tx.many("delete_entries", [(task.id,) for task in tasks if task.has_entries])
    tx.many("delete_steps", [(task.seq,) for task in tasks if task.has_steps])
    tx.many("drop_logs", [(tx.now, task.id) for task in tasks if task.has_logs])
    if children := [task.seq for task in tasks if task.has_edges]:
        tx.run("delete_edges", wire.as_json(children))
    labels = [(label, task.seq) for task in tasks if task.labels for label in wire.ids(task.labels)]
    for task in tasks:
        tx.counts[task.queue, task.name][task.status] -= 1
        if task.order is not None and task.order_position is not None:
            lines.leave(tx, [(lines.order_line(task.order), task.order_position, task.seq)])
            labels.append((BLOCKING, task.seq))
    tx.many("remove_from_labels", labels)
    tx.run("delete_tasks", seqs)
    tx.drop_cached_tasks()
    zone_map.forget_empty_blocks(tx, [task.seq for task in tasks])
    for task in tasks:
        if task.has_link:
            links.prune(tx, task.id)


def _remember(tx: Tx, tasks: list[_Final], seqs: str) -> None:
    """Keep enough that a resend neither stores a task again nor has its outcome refused."""
    since = tx.now - RESEND_WINDOW
    # The time is rounded up, so that maintenance sweeps these rows once a second and not in every call.
    tx.run("add_deleted_tasks", -(-(tx.now + RESEND_WINDOW) // SECOND) * SECOND, since, seqs)
    for task in tasks:
        for token, kind in tx.all("recent_endings", task.id, since) if task.has_entries else ():
            tx.put_receipt(f"ended:{task.id}:{token}", kind.encode())
