"""Storing new tasks."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.core.records import InsertParams, Place, Record, Status
from dibs.errors import KeyConflict, unknown_parent
from dibs.stores.sqlite import edges, limits, moves, rows
from dibs.stores.sqlite.tx import Tx


def enqueue(tx: Tx, inserts: Sequence[InsertParams]) -> list[str | None]:
    """Store the drafts. For each, returns the id of the task that answers it, unless that is plain."""
    known = set(tx.column("known_ids", rows.listed([params.id for params in inserts])))
    buried = set(tx.column("known_receipts", rows.listed([receipt_key(params) for params in inserts])))
    answers: list[str | None] = []
    plain: list[InsertParams] = []
    for params in inserts:
        answer = None
        if buried and receipt_key(params) in buried:
            pass
        elif params.id in known:
            _insert_plain(tx, plain)
            if tx.value("digest_of", params.id) != params.digest:
                raise KeyConflict(params.id)
            answer = params.id
        elif not is_plain(params):
            _insert_plain(tx, plain)
            answer = tx.value("holder", params.unique) if params.unique else None
            if answer is None:
                _insert(tx, params)
                known.add(params.id)
                answer = params.id if params.after else None
        else:
            plain.append(params)
            known.add(params.id)
        answers.append(answer)
    _insert_plain(tx, plain)
    return answers


def is_plain(params: InsertParams) -> bool:
    return not params.after and not params.unique and params.limits is None and params.expires is None


def receipt_key(params: InsertParams) -> str:
    return f"stored:{params.id}:{params.origin}"


def _due(tx: Tx, params: InsertParams) -> int:
    return tx.now + params.delay if params.run_at is None else params.run_at


def _insert(tx: Tx, params: InsertParams) -> None:
    for parent in params.after:
        if edges.state_of(tx, parent) is None:
            raise unknown_parent(params.name, parent)
    task = Record(
        *(params.id, 0, params.name, params.queue, Status.QUEUED, Place.BLOCKED),
        *(params.priority, _due(tx, params), tx.now),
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
    )
    tx.insert(task)
    limits.join(tx, task, define=True)
    if task.after:
        edges.judge(tx, task, edges.link(tx, task))
    else:
        moves.schedule(tx, task)


def _insert_plain(tx: Tx, inserts: list[InsertParams]) -> None:
    """Store, and clear, drafts that go straight to their lane or timer."""
    if not inserts:
        return
    batch = []
    for seq, params in enumerate(inserts, tx.seq + 1):
        due = _due(tx, params)
        later = due > tx.now
        batch.append(
            (
                *(params.id, seq, params.name, params.queue, "timer" if later else "ready", params.priority),
                *(due, tx.now, due if later else 0, params.max_attempts, params.keep, params.digest),
                *(params.origin, params.cost, params.spec, params.payload),
            )
        )
        tx.counts[params.queue, params.name, "queued"] += 1
        if later:
            tx.counts[params.queue, params.name, "timer"] += 1
    tx.many("insert_plain", batch)
    tx.many("add_lane", {(params.queue, params.name) for params in inserts})
    tx.seq += len(inserts)
    tx.notify = True
    inserts.clear()
