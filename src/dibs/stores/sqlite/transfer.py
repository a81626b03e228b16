"""Exporting and importing tasks, with their history, steps and edges."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from dibs.core.fast_paths import is_plain
from dibs.core.records import BATCH_SIZE, Bundle, LimitState, Place, Record, Status, Verdict
from dibs.stores.contract import ROW_OVERHEAD
from dibs.stores.sqlite import edges, insert_buffer, limits, reads, transitions, wire
from dibs.stores.sqlite.tx import Tx


def dump(tx: Tx, after: int, limit: int) -> list[Bundle]:
    ids = [
        *tx.column("oldest", after, limit),
        *(task.id for task in insert_buffer.tasks(tx) if task.seq > after),
    ]
    return reads.page((_bundle(tx, tx.task(task_id)) for task_id in ids[:limit]), _size)


def _bundle(tx: Tx, task: Record) -> Bundle:
    entries, more_entries = reads.history(tx, task.id)
    steps, more_steps = reads.steps(tx, task.id)
    return Bundle(task, entries, steps, tx.column("gathered", task.id), more_entries, more_steps)


def _size(bundle: Bundle) -> int:
    values = [*(entry.data or b"" for entry in bundle.entries), *(step.value for step in bundle.steps)]
    ids = sum(map(len, bundle.gathered)) + ROW_OVERHEAD * sum(len(step.aliases) for step in bundle.steps)
    return wire.size(bundle.record) + sum(ROW_OVERHEAD + len(value) for value in values) + ids


def load(tx: Tx, bundles: Sequence[Bundle], limit_states: Sequence[LimitState], fence: int) -> list[Verdict]:
    tx.fence = max(tx.fence, fence)
    for limit_state in limit_states:
        if limits.find(tx, limit_state.rule.key) is None:
            limits.save(tx, replace(limit_state, used=0, users=0))
    verdicts = [_load(tx, bundle) for bundle in bundles]
    edges.settle(tx, BATCH_SIZE)
    return verdicts


def _load(tx: Tx, bundle: Bundle) -> Verdict:
    task = replace(bundle.record, gate=None)
    if tx.find(task.id):
        return Verdict.SKIPPED
    unfinished = task.place is not Place.FINAL
    if unfinished and task.unique and tx.all("holder", task.unique):
        return Verdict.UNIQUE_TAKEN
    tx.fence = max(tx.fence, task.fence)
    tx.insert(task, plain=is_plain(task))
    for entry in bundle.entries:
        tx.add_entry(task.id, entry)
    for step in bundle.steps:
        tx.add_step(task.id, step)
    if unfinished:
        limits.add_user(tx, task, define=False)
    failed_parent = None if task.status is Status.COMPLETED else edges.rebuild(tx, task, bundle.gathered)
    if task.status in (Status.QUEUED, Status.RETRY_SCHEDULED):
        transitions.schedule(tx, task)
    elif task.status is Status.WAITING and not edges.awaits_signal(task):
        edges.resolve(tx, task, failed_parent)
    else:
        tx.save(task)
        if task.status is Status.RUNNING:
            limits.occupy(tx, task)
    tx.run("mark", task.id)
    return Verdict.OK
