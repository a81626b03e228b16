"""The transitions of a task from one place to another, which every operation is made of."""

from __future__ import annotations

import msgspec

from dibs.core.records import (
    KEEP_FAILED,
    Kind,
    Place,
    Record,
    Status,
)
from dibs.stores.contract import ROW_OVERHEAD
from dibs.stores.sqlite import groups, limits, lines, wire, zone_map
from dibs.stores.sqlite.indexes import limit_keys
from dibs.stores.sqlite.tx import Tx


def schedule(tx: Tx, task: Record) -> None:
    """Move a queued or retrying task to where it waits to be claimed."""
    task.gate = None
    if task.run_at > tx.now:
        task.place, task.wake_at = Place.TIMER, task.run_at
    else:
        task.wake_at = task.run_at + task.expires if task.expires is not None and not task.claims else None
        if (task.unique or task.replayed) and tx.all("has_cancelled_lease", task.id, task.unique):
            task.place = Place.PARKED
        elif (task.order is not None or task.debounce is not None) and lines.holds_back(tx, task):
            task.place = Place.BEHIND
        else:
            task.place = Place.READY
    tx.notify = True
    tx.save(task)


def schedule_together(tx: Tx, tasks: list[Record]) -> None:
    lines.read_firsts(tx, [line for task in tasks for line, _, _ in lines.spots(task)])
    for task in tasks:
        schedule(tx, task)


def advance_lines(tx: Tx, *, by_seq: bool = False, lowest_position: int = 1) -> None:
    """Move up the lines that tasks have left, and fill the order lines that tasks are to join."""
    if tx.leaving or tx.shortened_lines:
        for task in lines.new_firsts(tx):
            if task.place is Place.BEHIND:
                schedule(tx, task)
    if tx.joining:
        for task in lines.join_order_lines(tx, by_seq=by_seq, lowest_position=lowest_position):
            schedule(tx, task)


def write_indexes(tx: Tx) -> None:
    """Make the lines and groups show every transition so far, as a claim needs them to."""
    if tx.has_unindexed_changes():
        advance_lines(tx)
        groups.refresh_heads(tx)


def write_all(tx: Tx) -> None:
    """Write whatever is still only in memory. This ends every write."""
    write_indexes(tx)
    limits.write(tx)
    zone_map.note_full_blocks(tx)
    tx.write_counts()


def block(tx: Tx, task: Record, until: int | None = None) -> None:
    task.status, task.place, task.wake_at = Status.WAITING, Place.BLOCKED, until
    tx.notify |= until is not None
    tx.save(task)


def unblock(tx: Tx, task: Record) -> None:
    task.status, task.awaits, task.wait = Status.QUEUED, None, None
    task.run_at = max(task.run_at, tx.now)
    schedule(tx, task)


def finish(tx: Tx, task: Record, status: Status) -> None:
    """End the task without a result. If it was running, the caller must free its limits' slots."""
    task.status, task.place, task.finished_at = status, Place.FINAL, tx.now
    limits.remove_users(tx, limit_keys(task))
    task.gate = task.awaits = task.wait = task.wanted = task.token = None
    task.permits = ()
    tx.notify_readers = True
    lines.leave_debounce_line(tx, task)
    if status is not Status.DEAD_LETTER or task.order_skips_dead:
        lines.leave_order_line(tx, task)
    keep = KEEP_FAILED if task.keep is None else task.keep
    # A dead letter that blocks its line is kept until it is replayed or deleted.
    task.wake_at = tx.now + keep if task.order_position is None else None
    if status is Status.DEAD_LETTER:
        tx.tally(task, "dead_letter")
    tx.save(task)
    tx.run("mark", wire.as_json([task.id]))


def cancel(tx: Tx, task: Record, kind: Kind, error: bytes | None) -> None:
    tx.add_event(task, kind, error)
    if task.place is Place.LEASED:
        held = wire.pack(limit_keys(task)), wire.pack(lines.spots(task))
        tx.run("add_cancelled_lease", task.id, task.token, task.lease, task.wake_at, task.unique, *held)
        task.order_position = task.debounce_position = None
        tx.cancels += 1
        tx.notify = True
    task.error = error
    finish(tx, task, Status.CANCELLED)


def end_cancelled_lease(tx: Tx, task_id: str) -> None:
    """Free the lease's slots and positions, and schedule any parked task with its id or its unique string."""
    _, _, unique, slots, spots = tx.one("cancelled_lease", task_id)
    tx.run("delete_cancelled_lease", task_id)
    limits.free_slots(tx, wire.ids(slots))
    lines.leave(tx, msgspec.json.decode(spots or b"[]"))
    for parked_id in (task_id, unique and tx.value("holder", unique)):
        if parked_id and (task := tx.task(parked_id)).place is Place.PARKED:
            schedule(tx, task)


def size_of_records(tx: Tx, task_id: str, seq: int) -> int:
    """The bytes of a task's steps and history."""
    return int(tx.value("steps_and_entries_size", task_id, ROW_OVERHEAD, seq))


def delete_steps_and_logs(tx: Tx, task: Record) -> None:
    tx.run("delete_steps", task.seq)
    tx.run("drop_logs", tx.now, task.id)
