"""Tasks out of the store and back in, whole."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from dibs.records import STRIDE, Bundle, Gauge, Place, Status, Verdict
from dibs.stores.sqlite import edges, limits, moves, reads, rows, tail
from dibs.stores.sqlite.tx import Tx


def dump(tx: Tx, after: int, limit: int) -> list[Bundle]:
    filed = [
        Bundle(
            task,
            [rows.to_entry(row) for row in tx.all("entries", task.id)],
            [rows.to_step(row) for row in tx.all("steps", task.id)],
            tx.column("gathered", task.id),
        )
        for task in reads.by_seq(tx, tx.column("oldest", after, limit))
    ]
    return [*filed, *(Bundle(task) for task in tail.tasks(tx) if task.seq > after)][:limit]


def load(tx: Tx, bundles: Sequence[Bundle], gauges: Sequence[Gauge], fence: int) -> list[Verdict]:
    tx.fence = max(tx.fence, fence)
    for gauge in gauges:
        if limits.find(tx, gauge.rule.key) is None:
            limits.save(tx, replace(gauge, used=0, users=0))
    verdicts = [_load(tx, bundle) for bundle in bundles]
    edges.settle(tx, STRIDE)
    return verdicts


def _load(tx: Tx, bundle: Bundle) -> Verdict:
    task = replace(bundle.record, gate=None)
    if tx.find(task.id):
        return Verdict.SKIPPED
    unfinished = task.place is not Place.FINAL
    if unfinished and task.unique and tx.all("holder", task.unique):
        return Verdict.UNIQUE_TAKEN
    tx.fence = max(tx.fence, task.fence)
    tx.insert(task)
    for entry in bundle.entries:
        tx.append(task.id, entry)
    for step in bundle.steps:
        tx.add_step(task.id, step)
    if unfinished:
        limits.join(tx, task, define=False)
    culprit = None if task.status is Status.COMPLETED else edges.link(tx, task, bundle.gathered)
    if task.status in (Status.QUEUED, Status.RETRY_SCHEDULED):
        moves.schedule(tx, task)
    elif task.status is Status.WAITING and not edges.awaits_signal(task):
        edges.judge(tx, task, culprit)
    else:
        tx.save(task)
        if task.status is Status.RUNNING:
            limits.occupy(tx, task)
    tx.run("mark", task.id)
    return Verdict.OK
