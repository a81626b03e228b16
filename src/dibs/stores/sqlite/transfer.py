"""Exporting and importing tasks, with their history, steps and edges."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from dibs.core.records import BATCH_SIZE, Bundle, LimitState, Place, Record, Status, Verdict
from dibs.stores.contract import ROW_OVERHEAD
from dibs.stores.sqlite import (
    edges,
    insert_buffer,
    labels,
    limits,
    lines,
    links,
    reads,
    transitions,
    waits,
    wire,
)
from dibs.stores.sqlite.indexes import limit_keys
from dibs.stores.sqlite.tx import Tx

# A task that becomes free to join its order line while it is loaded takes at least this position, so that it
# stays behind the tasks of later pages, which had joined already.
_BEHIND_RECORDED = 2**40


def dump(tx: Tx, after: int, limit: int) -> list[Bundle]:
    ids = [
        *tx.column("oldest", after, limit),
        *(task.id for task in insert_buffer.tasks(tx) if task.seq > after),
    ]
    return reads.page((_bundle(tx, tx.task(task_id)) for task_id in ids[:limit]), _size)


def _bundle(tx: Tx, task: Record) -> Bundle:
    entries, more_entries = reads.history(tx, task.id)
    steps, more_steps = reads.steps(tx, task.id)
    gathered = tx.column("gathered", task.seq)
    return Bundle(task, entries, steps, gathered, more_entries, more_steps, links.ancestors(tx, task))


def _size(bundle: Bundle) -> int:
    values = [*(entry.data or b"" for entry in bundle.entries), *(step.value for step in bundle.steps)]
    ids = sum(map(len, bundle.gathered + bundle.ancestors)) + ROW_OVERHEAD * sum(
        len(step.aliases) for step in bundle.steps
    )
    return wire.size(bundle.record) + sum(ROW_OVERHEAD + len(value) for value in values) + ids


def load(tx: Tx, bundles: Sequence[Bundle], limit_states: Sequence[LimitState], fence: int) -> list[Verdict]:
    tx.fence = max(tx.fence, fence)
    known = limits.load(tx, [state.rule.key for state in limit_states])
    for limit, state in zip(known, limit_states, strict=True):
        if not limit.stored:
            limit.state = replace(state, used=0, users=0)
    verdicts = [_load(tx, bundle) for bundle in bundles]
    edges.settle(tx, BATCH_SIZE)
    transitions.advance_lines(tx, lowest_position=_BEHIND_RECORDED)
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
    _take_positions(tx, task)
    for entry in bundle.entries:
        tx.add_entry(task.id, entry)
    for step in bundle.steps:
        tx.add_step(task, replace(step, position=step.position or step.at))
    links.load(tx, task, bundle.ancestors)
    labels.add(tx, task)
    if unfinished:
        limits.add_user(tx, task.limits, define=False)
        for permit in (task.wanted,) if task.wanted else task.permits:
            limits.add_user(tx, permit.limits, define=False)
    failed_parent = None
    if task.status is not Status.COMPLETED:
        failed_parent = edges.build(tx, task, tx.statuses([*task.after, *bundle.gathered]), bundle.gathered)
    if task.place is Place.TIMER and task.order is not None and task.order_position is None:
        # Even if it is due it stays a timer, so that it joins by due time with those of later pages.
        tx.notify = True
    elif task.status in (Status.QUEUED, Status.RETRY_SCHEDULED):
        transitions.schedule(tx, task)
    elif task.wait:
        waits.suspend(tx, task, task.wait, task.wake_at)
    elif task.status is Status.WAITING and not edges.awaits_signal(task):
        edges.resolve(tx, task, failed_parent, task.wake_at)
    elif task.status is Status.RUNNING:
        limits.occupy_slots(tx, limit_keys(task))
    tx.run("mark", wire.as_json([task.id]))
    return Verdict.OK


def _take_positions(tx: Tx, task: Record) -> None:
    """Put the task where it was in its lines, which may be ahead of a task that was loaded before it."""
    spots = lines.spots(task)
    displaced = [first for spot in spots if (first := lines.first(tx, spot[0])) and spot < first]
    lines.join(tx, spots)
    if task.place is not Place.FINAL and task.debounce_position is None:
        lines.join_debounce_line(tx, task)
    for line, _, seq in displaced:
        [other] = tx.tasks_by_seq([seq])
        # It only seemed to be first in its debounce line. If it stayed, the two would wait for each other.
        if other.order == task.order and line != lines.order_line(task.order or ""):
            lines.leave_order_line(tx, other)
        if other.place in (Place.READY, Place.BACKLOG):
            transitions.schedule(tx, other)
