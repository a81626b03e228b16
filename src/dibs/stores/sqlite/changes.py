"""What an operator does to tasks: cancel, replay, delete, edit and signal."""

from __future__ import annotations

import msgspec

from dibs.core.records import (
    BATCH_SIZE,
    Action,
    Change,
    Edit,
    Entry,
    Kind,
    Place,
    Record,
    Status,
    Step,
    Verdict,
)
from dibs.stores.contract import CHANGE_ROWS, ROW_BYTES
from dibs.stores.sqlite import deletion, edges, transitions, wire
from dibs.stores.sqlite.tx import Tx


def change(tx: Tx, request: Change) -> list[Verdict]:
    key = f"change:{request.request}"
    if receipt := tx.receipt(key):
        return msgspec.json.decode(receipt, type=list[Verdict])
    verdicts, budget = [], CHANGE_ROWS
    for task_id in request.ids:
        task = tx.find(task_id)
        verdict, work = _change(tx, request, task) if task else (Verdict.MISSING, 0)
        verdicts.append(verdict)
        budget -= 1 + work
        if budget <= 0:
            break
    tx.put_receipt(key, wire.pack(verdicts))
    edges.settle(tx, BATCH_SIZE)
    return verdicts


def edit(tx: Tx, request: Edit) -> Verdict:
    key = f"edit:{request.request}"
    if receipt := tx.receipt(key):
        return Verdict(receipt.decode())
    task = tx.find(request.task_id)
    verdict = _edit(tx, request, task) if task else Verdict.MISSING
    tx.put_receipt(key, verdict.encode())
    return verdict


def _edit(tx: Tx, request: Edit, task: Record) -> Verdict:
    run_at = request.run_at if request.delay is None else tx.now + request.delay
    if task.status in (Status.RUNNING, Status.COMPLETED):
        return Verdict.WRONG_STATE
    if task.place is Place.FINAL and run_at is not None:
        return Verdict.CONFLICT
    tx.add_event(task, Kind.EDITED, request.note)
    if request.payload is not None:
        tx.replace_payload(task, request.payload, task.spec)
    if request.queue is not None or request.priority is not None:
        queue = task.queue if request.queue is None else request.queue
        tx.move(task, queue, task.priority if request.priority is None else request.priority)
    # A timer that has run out is left to maintenance, or it would join its order line ahead of earlier ones.
    stays = task.place is Place.TIMER and run_at in (None, task.run_at)
    if run_at is not None:
        task.run_at = run_at
        tx.save(task)
    if not stays and task.place not in (Place.BLOCKED, Place.FINAL):
        transitions.schedule(tx, task)
    return Verdict.OK


def signal(tx: Tx, task_id: str, name: str, value: bytes, request: str | None) -> Verdict:
    if request is not None and tx.receipt(f"signal:{request}") is not None:
        return Verdict.OK
    verdict = _signal(tx, task_id, name, value)
    if request is not None and verdict is Verdict.OK:
        tx.put_receipt(f"signal:{request}")
    return verdict


def _signal(tx: Tx, task_id: str, name: str, value: bytes) -> Verdict:
    task = tx.find(task_id)
    if task is None:
        return Verdict.MISSING
    if step := tx.step(task_id, name):
        if step.value == value:
            return Verdict.OK
        return Verdict.CONFLICT if step.value else Verdict.TIMED_OUT
    if task.place is Place.FINAL:
        return Verdict.WRONG_STATE
    position = max(tx.now, tx.value("highest_step", task.seq) + 1)
    tx.add_step(task, Step(name, value, tx.now, position=position))
    if task.place is Place.BLOCKED and name in (task.wait.signals if task.wait else (task.awaits,)):
        transitions.unblock(tx, task)
    return Verdict.OK


def _change(tx: Tx, request: Change, task: Record) -> tuple[Verdict, int]:
    """Also returns the work done, in rows. SQLite reads and writes a row whole, with its payload."""
    own = wire.size(task) // ROW_BYTES
    if request.status is not None and task.status is not request.status:
        return Verdict.SKIPPED, own
    age = None if task.finished_at is None else tx.now - task.finished_at
    if request.older_than is not None and (age is None or age < request.older_than):
        return Verdict.SKIPPED, own
    if request.action is Action.CANCEL and request.descendants and not task.cancels_spawned:
        task.cancels_spawned = True
        tx.save(task)
    if (task.place is Place.FINAL) == (request.action is Action.CANCEL):
        return Verdict.WRONG_STATE, own
    if request.action is Action.CANCEL:
        transitions.cancel(tx, task, Kind.CANCELLED, request.error)
        return Verdict.OK, own
    if request.action is Action.DELETE:
        return deletion.delete(tx, task)
    size = wire.size(task) + transitions.size_of_records(tx, task.id, task.seq)
    work = size // ROW_BYTES + max(len(task.after), tx.value("edges_in", task.seq))
    return _replay(tx, task, fresh=request.action is Action.REPLAY_FRESH), work


def _replay(tx: Tx, task: Record, *, fresh: bool) -> Verdict:
    if task.status is not Status.COMPLETED:
        return edges.restart(tx, task, Kind.REPLAYED, fresh=fresh)
    if tx.all("unfinished_child", task.id):
        return Verdict.NEEDED
    # A completion is recorded only on the task, so copy it to the history before the task is reset.
    ending = Entry(
        at=task.finished_at or tx.now,
        kind=Kind.COMPLETED,
        attempt=task.attempts,
        worker=task.worker,
        started_at=task.started_at,
        token=task.token,
    )
    return edges.restart(tx, task, Kind.REPLAYED, fresh=True, ending=ending)
