"""Work that comes due with time: expired leases, timers, expiry and retention. A call does one batch."""

from __future__ import annotations

from functools import partial

from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, EXPIRED, Kind, Place, Verdict
from dibs.stores.batching import fitting
from dibs.stores.sqlite import limits, settle, transitions
from dibs.stores.sqlite.tx import Tx

# The columns of `next_wakes`. The last two are deleted along with other work, and wake no worker.
_WAKES = (
    *("leased", "cancelled_leases", "timer", "blocked", "ready", "backlog", "parked", "limits", "final"),
    *("receipts", "key_values"),
)


def next_at(tx: Tx) -> int | None:
    """The earliest instant at which there is work that a worker should wake for."""
    return min((at for at in tx.one("next_wakes")[:-2] if at is not None), default=None)


def _due(tx: Tx) -> set[str]:
    wakes = zip(_WAKES, tx.one("next_wakes"), strict=True)
    return {what for what, at in wakes if at is not None and at <= tx.now}


def _due_tasks(tx: Tx, place: Place) -> list[str]:
    """A batch that is bounded in bytes too: SQLite rewrites a whole row, and holds the lock meanwhile."""
    due = tx.all("due_tasks", place.value, tx.now, BATCH_SIZE)
    return [task_id for task_id, _ in due[: fitting((size for _, size in due), EXCHANGE_BYTES)]]


def recover_leases(tx: Tx) -> None:
    if not _due(tx) & {"leased", "cancelled_leases"}:
        return
    for task_id in _due_tasks(tx, Place.LEASED):
        settle.recover(tx, tx.task(task_id))
    for task_id in tx.column("due_cancelled_leases", tx.now, BATCH_SIZE):
        transitions.end_cancelled_lease(tx, task_id)


def run(tx: Tx) -> None:
    due, tasks = _due(tx), partial(_due_tasks, tx)
    if "timer" in due:
        for task_id in tasks(Place.TIMER):
            transitions.schedule(tx, tx.task(task_id))
    if "blocked" in due:
        for task_id in tasks(Place.BLOCKED):
            transitions.unblock(tx, tx.task(task_id))
    # A task may come off its timer already expired.
    if due & {"timer", "backlog", "ready", "parked"}:
        # All are found first, since an expiry moves other tasks between a backlog and its lane.
        for task_id in tasks(Place.BACKLOG) + tasks(Place.READY) + tasks(Place.PARKED):
            transitions.cancel(tx, tx.task(task_id), Kind.EXPIRED, EXPIRED)
    if "limits" in due:
        for key in tx.column("due_limits", tx.now, BATCH_SIZE):
            limits.wake(tx, key)
    if due:
        _delete_old(tx, tasks(Place.FINAL))
    if "receipts" in due:
        tx.run("sweep_receipts", tx.now, 4 * BATCH_SIZE)
    if "key_values" in due:
        tx.run("sweep_key_values", tx.now, BATCH_SIZE)


def _delete_old(tx: Tx, ids: list[str]) -> None:
    budget = 2 * BATCH_SIZE
    for task_id in ids:
        task = tx.task(task_id)
        verdict, work = transitions.delete(tx, task)
        if verdict is Verdict.NEEDED:
            transitions.postpone_deletion(tx, task)
        budget -= 1 + work
        if budget <= 0:
            return
