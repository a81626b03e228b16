"""Storing new tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from dibs.core.fast_paths import allows_fast_insert, is_plain
from dibs.core.records import InsertParams, Place, Record, Status
from dibs.errors import KeyConflict, unknown_parent
from dibs.stores.sqlite import edges, limits, transitions, wire
from dibs.stores.sqlite.tx import Tx


def enqueue(tx: Tx, inserts: Sequence[InsertParams]) -> list[str | None]:
    """Store the tasks. For each, returns the id of the task that answers it, or None, as in `Stored`."""
    known = set(tx.column("known_ids", wire.as_json([params.id for params in inserts])))
    deleted = set(tx.column("known_receipts", wire.as_json([receipt_key(params) for params in inserts])))
    answers: list[str | None] = []
    # These are stored together, but before any later task that takes the general path, to keep the order.
    fast: list[InsertParams] = []
    for params in inserts:
        answer = None
        if deleted and receipt_key(params) in deleted:
            pass  # This is a resend of a task that was stored and has since been deleted.
        elif params.id in known:
            _insert_fast(tx, fast)
            if tx.value("digest_of", params.id) != params.digest:
                raise KeyConflict(params.id)
            answer = params.id
        elif not allows_fast_insert(params):
            _insert_fast(tx, fast)
            answer = tx.value("holder", params.unique) if params.unique else None
            if answer is None:
                _insert(tx, params)
                known.add(params.id)
                answer = params.id if params.after else None
        else:
            fast.append(params)
            known.add(params.id)
        answers.append(answer)
    _insert_fast(tx, fast)
    return answers


def receipt_key(params: InsertParams) -> str:
    return f"stored:{params.id}:{params.origin}"


def _insert(tx: Tx, params: InsertParams) -> None:
    for parent in params.after:
        if edges.state_of(tx, parent) is None:
            raise unknown_parent(params.name, parent)
    task = Record(
        *(params.id, 0, params.name, params.queue, Status.QUEUED, Place.BLOCKED),
        *(params.priority, tx.now + params.delay if params.run_at is None else params.run_at, tx.now),
        max_attempts=params.max_attempts,
        keep=params.keep,
        digest=params.digest,
        origin=params.origin,
        after=params.after,
        runs_after_failure=params.runs_after_failure,
        unique=params.unique,
        expires=params.expires,
        limits=params.limits,
        cost=params.cost,
        spec=params.spec,
        payload=params.payload,
        fair=params.fair,
        fair_hash=params.fair_hash,
        order=params.order,
        order_skips_dead=params.order_skips_dead,
        debounce=params.debounce,
    )
    limits.add_user(tx, task, define=True)
    if not task.after:
        transitions.choose_place(tx, task)
    tx.insert(task, plain=is_plain(params))
    if task.after:
        edges.resolve(tx, task, edges.rebuild(tx, task))
    elif task.gate:
        limits.refresh(tx, task.gate, task.queue, task.name)


def _insert_fast(tx: Tx, inserts: list[InsertParams]) -> None:
    """Store the tasks together, ready to run, and empty the list."""
    if not inserts:
        return
    batch = [
        (
            *(params.id, seq, params.name, params.queue, params.priority, tx.now, tx.now),
            *(params.max_attempts, params.keep, params.digest, params.origin, params.spec, params.payload),
        )
        for seq, params in enumerate(inserts, tx.seq + 1)
    ]
    tx.many("insert_ready_task", batch)
    lanes = Counter(map(attrgetter("queue", "name"), inserts))
    tx.many("add_lane", lanes)
    for (queue, name), count in lanes.items():
        tx.counts[queue, name, "queued"] += count
    tx.seq += len(inserts)
    tx.notify = True
    inserts.clear()
