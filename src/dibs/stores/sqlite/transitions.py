"""The transitions of a task from one place to another, which every operation is made of."""

from __future__ import annotations

from dibs.core.records import (
    KEEP_COMPLETED,
    KEEP_FAILED,
    RESEND_WINDOW,
    SECOND,
    Kind,
    Place,
    Record,
    Status,
    Verdict,
)
from dibs.stores.contract import ROW_BYTES, ROW_OVERHEAD
from dibs.stores.sqlite import limits, wire
from dibs.stores.sqlite.tx import Tx


def schedule(tx: Tx, task: Record) -> None:
    """Move a queued or retrying task to where it waits to be claimed."""
    choose_place(tx, task)
    tx.save(task)
    if task.gate:
        limits.refresh(tx, task.gate, task.queue, task.name)


def choose_place(tx: Tx, task: Record) -> None:
    """Set the task's place from its due time, its limits and any cancelled lease. This does not save it."""
    task.gate = None
    tx.notify = True
    if task.run_at > tx.now:
        task.place, task.wake_at = Place.TIMER, task.run_at
    else:
        task.wake_at = task.run_at + task.expires if task.expires is not None and not task.claims else None
        if (task.unique or task.replayed) and tx.all("has_cancelled_lease", task.id, task.unique):
            task.place = Place.PARKED
        elif task.limits:
            task.place, task.gate = Place.BACKLOG, task.limits[0].key
        else:
            task.place = Place.READY


def block(tx: Tx, task: Record, until: int | None = None) -> None:
    task.status, task.place, task.wake_at = Status.WAITING, Place.BLOCKED, until
    tx.notify |= until is not None
    tx.save(task)


def unblock(tx: Tx, task: Record) -> None:
    task.status, task.awaits = Status.QUEUED, None
    task.run_at = max(task.run_at, tx.now)
    schedule(tx, task)


def finish(tx: Tx, task: Record, status: Status) -> None:
    """Make the task final. If it was running, the caller must free its limits' slots."""
    gate = task.gate
    task.status, task.place, task.finished_at = status, Place.FINAL, tx.now
    task.gate = task.awaits = None
    task.wake_at = tx.now + retention(task)
    if status is Status.COMPLETED:
        tx.run("delete_edges", task.id)
        task.open_edges = task.failed_edges = 0
    else:
        task.token = None
    if status is Status.DEAD_LETTER:
        tx.tally(task, "dead_letter")
    tx.save(task)
    tx.run("mark", task.id)
    if gate:
        limits.refresh(tx, gate, task.queue, task.name)
    limits.remove_user(tx, task)


def retention(task: Record) -> int:
    if task.keep is not None:
        return task.keep
    return KEEP_COMPLETED if task.status is Status.COMPLETED else KEEP_FAILED


def slots(task: Record) -> list[str]:
    return [rule.key for rule in task.limits or ()]


def cancel(tx: Tx, task: Record, kind: Kind, error: bytes | None) -> None:
    tx.add_event(task, kind, error)
    if task.place is Place.LEASED:
        tx.run(
            "add_cancelled_lease",
            task.id,
            task.token,
            task.lease,
            task.wake_at,
            task.unique,
            wire.pack(slots(task)),
        )
        tx.cancels += 1
        tx.notify = True
    task.error = error
    finish(tx, task, Status.CANCELLED)


def end_cancelled_lease(tx: Tx, task_id: str) -> None:
    """Free the lease's slots, and schedule any parked task with its id or its unique string."""
    _, _, unique, held = tx.one("cancelled_lease", task_id)
    tx.run("delete_cancelled_lease", task_id)
    limits.free(tx, wire.ids(held))
    for parked_id in (task_id, unique and tx.value("holder", unique)):
        if parked_id and (task := tx.task(parked_id)).place is Place.PARKED:
            schedule(tx, task)


def size_in_rows(tx: Tx, task: Record) -> int:
    """The size of the task with its steps and history, in rows."""
    return int(wire.size(task) + tx.value("steps_and_entries_size", task.id, ROW_OVERHEAD)) // ROW_BYTES


def delete(tx: Tx, task: Record) -> tuple[Verdict, int]:
    """Delete a final task that no dependent or cancelled lease needs. Also returns the work, in rows."""
    if tx.all("children", task.id, 1) or tx.all("cancelled_lease", task.id):
        return Verdict.NEEDED, wire.size(task) // ROW_BYTES
    work = size_in_rows(tx, task)
    # Leave receipts, so that a resend neither stores the task again nor has its outcome refused.
    since = tx.now - RESEND_WINDOW
    if task.created_at > since:
        tx.put_receipt(f"stored:{task.id}:{task.origin}")
    if task.token and (task.finished_at or 0) > since:
        tx.put_receipt(f"ended:{task.id}:{task.token}", Kind.COMPLETED.encode())
    for token, kind in tx.all("recent_endings", task.id, since):
        tx.put_receipt(f"ended:{task.id}:{token}", kind.encode())
    tx.run("delete_entries", task.id)
    tx.run("delete_steps", task.id)
    tx.delete(task)
    return Verdict.OK, work + tx.run("delete_edges", task.id)


def postpone_deletion(tx: Tx, task: Record) -> None:
    age = tx.now - (task.finished_at or 0)
    task.wake_at = tx.now + min(max(age, SECOND), 3_600 * SECOND)
    tx.save(task)
