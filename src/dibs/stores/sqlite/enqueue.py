"""Storing new tasks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from dibs.core.fast_paths import allows_fast_insert
from dibs.core.lines import first_due, postponed
from dibs.core.records import SPAWNER_CANCELLED, InsertParams, Kind, Place, Record, Status
from dibs.errors import KeyConflict, unknown_parent
from dibs.stores.sqlite import edges, groups, labels, limits, lines, links, transitions, wire
from dibs.stores.sqlite.tx import Tx


def enqueue(tx: Tx, inserts: Sequence[InsertParams]) -> list[str | None]:
    """Store the tasks. For each, returns the id of the task that answers it, or None, as in `Stored`."""
    ids = wire.as_json([params.id for params in inserts])
    known, deleted = set(tx.column("known_ids", ids)), set(tx.all("deleted_origins", ids))
    debounced = [_receipt_key(params) for params in inserts if params.debounce is not None]
    receipts = dict(tx.all("known_receipts", wire.as_json(debounced))) if debounced else {}
    limits.load(tx, [rule.key for params in inserts if params.limits for rule in params.limits])
    answers: list[str | None] = []
    # These are stored together, but before any later task that takes the general path, to keep the order.
    fast: list[InsertParams] = []
    for params in inserts:
        answer = None
        if deleted and (params.id, params.origin) in deleted:
            pass  # This is a resend, and the task has been deleted since.
        elif receipts and _receipt_key(params) in receipts:
            # This is a resend, and it gave its payload to the task in the receipt.
            pending = receipts[_receipt_key(params)].decode()
            answer = pending if tx.find(pending) else None
        elif params.id in known:
            _insert_fast(tx, fast)
            if tx.value("digest_of", params.id) != params.digest:
                raise KeyConflict(params.id)
            answer = params.id
        elif not allows_fast_insert(params):
            _insert_fast(tx, fast)
            answer = tx.value("holder", params.unique) if params.unique else None
            if answer is None and (answer := _give_to_pending_task(tx, params)):
                receipts[_receipt_key(params)] = answer.encode()
                tx.put_receipt(_receipt_key(params), answer.encode())
            if answer is None:
                task = insert(tx, params)
                known.add(params.id)
                answer = params.id if params.after or task.status.final else None
        else:
            fast.append(params)
            known.add(params.id)
        answers.append(answer)
    _insert_fast(tx, fast)
    transitions.advance_lines(tx, by_seq=True)
    return answers


def _receipt_key(params: InsertParams) -> str:
    return f"debounced:{params.id}:{params.origin}"


def _give_to_pending_task(tx: Tx, params: InsertParams) -> str | None:
    """If a task is pending in this one's debounce line, give it the payload, and return its id."""
    task = lines.unclaimed_last(tx, params.name, params.debounce)
    # A task that was replayed has steps that belong to its own payload.
    if task is None or task.replayed:
        return None
    tx.replace_payload(task, params.payload, task.spec)
    run_at = postponed(params, task.created_at, task.run_at, tx.now)
    if run_at > tx.now:
        lines.leave_order_line(tx, task)
    if run_at != task.run_at:
        task.run_at = run_at
        if task.place is not Place.BLOCKED:
            transitions.schedule(tx, task)
    return task.id


def insert(tx: Tx, params: InsertParams) -> Record:
    """Store a task that no other answers."""
    parents = tx.statuses(params.after)
    for parent in params.after:
        if parent not in parents:
            raise unknown_parent(params.name, parent)
    task = Record(
        *(params.id, 0, params.name, params.queue, Status.QUEUED, Place.BLOCKED),
        *(params.priority, first_due(params, tx.now), tx.now),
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
        spawned_by=params.spawned_by,
        labels=params.labels,
        on_failure=params.on_failure,
    )
    tx.insert(task)
    limits.add_user(tx, task.limits, define=True)
    lines.join_debounce_line(tx, task)
    links.add(tx, task)
    labels.add(tx, task)
    failed_parent = edges.build(tx, task, parents)
    if task.spawned_by and (spawner := tx.find(task.spawned_by)) and spawner.cancels_spawned:
        transitions.cancel(tx, task, Kind.CANCELLED, SPAWNER_CANCELLED + spawner.id.encode())
    elif task.after:
        edges.resolve(tx, task, failed_parent)
    else:
        transitions.schedule(tx, task)
    return task


def _insert_fast(tx: Tx, inserts: list[InsertParams]) -> None:
    """Store the tasks together, ready to run, and empty the list."""
    if not inserts:
        return
    null, as_blob = wire.NULL, wire.as_blob
    batch = [
        (
            *(params.id, seq, params.name, params.queue, params.priority, tx.now, tx.now),
            *(params.max_attempts or null, null if params.keep is None else params.keep),
            *(params.digest or null, params.origin, as_blob(params.spec), as_blob(params.payload)),
        )
        for seq, params in enumerate(inserts, tx.seq + 1)
    ]
    tx.many("insert_ready_task", batch)
    seqs_by_lane = defaultdict(list)
    for seq, params in enumerate(inserts, tx.seq + 1):
        seqs_by_lane[params.queue, params.name].append(seq)
    groups.add_stored_tasks(tx, seqs_by_lane)
    tx.seq += len(inserts)
    tx.notify = True
    inserts.clear()
