"""Work that comes due with time: expired leases, timers, expiry and retention. A call does one batch."""

from __future__ import annotations

from dibs.core.records import BATCH_SIZE, DAY, EXCHANGE_BYTES, EXPIRED, Kind, Place, Record
from dibs.stores.batching import fitting
from dibs.stores.sqlite import deletion, limits, settle, timers, transitions, waits
from dibs.stores.sqlite.tx import Tx

_KEEP_SUBSCRIPTION = DAY
# The places in which `wake_at` is when the task expires.
_EXPIRING = (Place.READY, Place.BACKLOG, Place.BEHIND, Place.PARKED)
# The columns of `next_wakes`. Those in `_SWEPT` are deleted along with other work, and wake no worker.
_SWEPT = ("receipts", "deleted_tasks", "key_values", "subscriptions")
_WAKES = ("leased", "cancelled_leases", "timer", "blocked", *_EXPIRING, "limits", "logs", "final", *_SWEPT)


def next_at(tx: Tx, *, with_reviews: bool, deletion_slack: int) -> int | None:
    """The earliest instant at which there is work that a worker should wake for."""
    times = list(tx.one("next_wakes", deletion_slack, _KEEP_SUBSCRIPTION)[: -len(_SWEPT)])
    if with_reviews:
        times.append(tx.value("next_review"))
    return min((at for at in times if at is not None), default=None)


def _due(tx: Tx, deletion_slack: int = 0) -> set[str]:
    wakes = zip(_WAKES, tx.one("next_wakes", deletion_slack, _KEEP_SUBSCRIPTION), strict=True)
    return {what for what, at in wakes if at is not None and at <= tx.now}


def _due_seqs(tx: Tx, place: Place, most: int = BATCH_SIZE) -> list[int]:
    """A batch that is bounded in bytes too: SQLite rewrites a whole row, and holds the lock meanwhile."""
    due = tx.all("due_tasks", place.value, tx.now, most)
    return [seq for seq, _, _ in due[: fitting((size for _, size, _ in due), EXCHANGE_BYTES)]]


def recover_leases(tx: Tx) -> list[str]:
    """End one batch of expired leases and one of cancelled leases. Returns the ids of the former's tasks."""
    if not _due(tx) & {"leased", "cancelled_leases"}:
        return []
    tasks = tx.tasks_by_seq(_due_seqs(tx, Place.LEASED))
    for task in tasks:
        settle.recover(tx, task)
    for task_id in tx.column("due_cancelled_leases", tx.now, BATCH_SIZE):
        transitions.end_cancelled_lease(tx, task_id)
    return [task.id for task in tasks]


def run(tx: Tx, deletion_slack: int, outcomes: int) -> None:
    """It deletes a batch more than the exchange has `outcomes`, to keep up with a worker of any size."""
    due = _due(tx, deletion_slack)
    if not due:
        return

    def tasks_in(*places: Place) -> list[Record]:
        return tx.tasks_by_seq([seq for place in places if place in due for seq in _due_seqs(tx, place)])

    # All are found before any is changed, so that each is written once.
    run_out = tx.tasks_by_seq(timers.due(tx)) if Place.TIMER in due else []
    timed_out, expired = tasks_in(Place.BLOCKED), tasks_in(*_EXPIRING)
    old = _due_seqs(tx, Place.FINAL, BATCH_SIZE + outcomes) if Place.FINAL in due else []
    transitions.schedule_together(tx, run_out)
    for task in timed_out:
        transitions.unblock(tx, task)
    # A task may come off its timer already expired.
    expired += [task for task in run_out if task.wake_at is not None and task.wake_at <= tx.now]
    for task in expired:
        transitions.cancel(tx, task, Kind.EXPIRED, EXPIRED)
    if "logs" in due:
        waits.maintain_logs(tx)
    transitions.advance_lines(tx)
    if "limits" in due:
        limits.delete_idle(tx, tx.column("limits_to_delete", tx.now, BATCH_SIZE))
    if old:
        deletion.delete_old(tx, old, 2 * (BATCH_SIZE + outcomes))
    if "receipts" in due:
        tx.run("sweep_receipts", tx.now, 4 * BATCH_SIZE)
    if "deleted_tasks" in due:
        tx.run("sweep_deleted_tasks", tx.now, 4 * BATCH_SIZE + outcomes)
    if "key_values" in due:
        tx.run("sweep_key_values", tx.now, BATCH_SIZE)
    if "subscriptions" in due:
        swept = tx.all("sweep_subscriptions", tx.now - _KEEP_SUBSCRIPTION, BATCH_SIZE)
        tx.many("delete_subscribed_lanes", swept)
