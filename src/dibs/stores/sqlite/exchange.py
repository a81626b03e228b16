"""The exchange, and the bounded upkeep that rides on it."""

from __future__ import annotations

from functools import partial

from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, EXPIRED, Exchange, Job, Kind, Place, Reply, Verdict
from dibs.stores.batching import fitting
from dibs.stores.sqlite import edges, limits, settle, transitions
from dibs.stores.sqlite.claim import claim, renew_undelivered
from dibs.stores.sqlite.tx import Tx

# The columns of `next_wakes`. The last two are swept in passing, and wake nobody.
_WAKES = (
    *("leased", "cancelled_leases", "timer", "blocked", "ready", "backlog", "parked", "limits", "final"),
    *("receipts", "key_values"),
)


def exchange(tx: Tx, request: Exchange, *, recover: bool) -> Reply:
    settled = settle.settle(tx, request.outcomes)
    renewed = [settle.renew(tx, renewal, linger=request.linger) for renewal in request.renewals]
    if request.undelivered:
        renew_undelivered(tx, request.undelivered)
    for key in request.rewind or ():
        limits.rewind(tx, key)
    if recover and tx.now <= (request.recover_until or tx.now) and _due(tx) & {"leased", "cancelled_leases"}:
        _recover(tx)
    if request.maintenance and (due := _due(tx)):
        _maintenance(tx, due)
    more = edges.settle(tx, BATCH_SIZE + len(request.outcomes))
    jobs: list[Job] = []
    if request.claim_request:
        jobs, passed = claim(tx, request.claim_request)
        # A task that it found expired may have dependents.
        more = more or passed >= BATCH_SIZE or bool(passed and tx.all("first_marked"))
    records = (
        [tx.task(job.id) for job in jobs] if request.claim_request and request.claim_request.full else []
    )
    wakes = tx.one("next_wakes")[:-2] if request.maintenance else ()
    next_at = min((at for at in wakes if at is not None), default=None)
    return Reply(tx.now, settled, renewed, jobs, records, next_at, more, tx.cancels)


def _due(tx: Tx) -> set[str]:
    wakes = zip(_WAKES, tx.one("next_wakes"), strict=True)
    return {what for what, at in wakes if at is not None and at <= tx.now}


def _due_tasks(tx: Tx, place: Place) -> list[str]:
    """A batch that is bounded in bytes too: SQLite rewrites a whole row, and holds the lock meanwhile."""
    due = tx.all("due_tasks", place.value, tx.now, BATCH_SIZE)
    return [task_id for task_id, _ in due[: fitting((size for _, size in due), EXCHANGE_BYTES)]]


def _recover(tx: Tx) -> None:
    for task_id in _due_tasks(tx, Place.LEASED):
        settle.take_back(tx, tx.task(task_id))
    for task_id in tx.column("due_cancelled_leases", tx.now, BATCH_SIZE):
        transitions.end_cancelled_lease(tx, task_id)


def _maintenance(tx: Tx, due: set[str]) -> None:
    tasks = partial(_due_tasks, tx)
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
        verdict, edges_deleted = transitions.delete(tx, task)
        if verdict is Verdict.NEEDED:
            transitions.postpone_deletion(tx, task)
        budget -= 1 + edges_deleted
        if budget <= 0:
            return
