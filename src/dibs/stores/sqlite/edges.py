"""Edges between tasks: waiting for parents, failing with them, and coming back with their replay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec

from dibs.core.records import FINAL, SIGNAL, UPSTREAM, Entry, Kind, Place, Record, Status, Verdict
from dibs.stores.sqlite import cycles, limits, lines, transitions, wire
from dibs.stores.sqlite.tx import Tx

OPEN, OK, FAILED = "open", "ok", "failed"


def state_of(tx: Tx, parent: str) -> str | None:
    """What an edge from this task should say, or None if there is no such task."""
    status = tx.statuses([parent]).get(parent)
    return status and _state(status)


def _state(status: Status | None) -> str:
    """A parent that does not exist counts as open, since an import may bring it later."""
    return OK if status is Status.COMPLETED else FAILED if status in FINAL else OPEN


def awaits_signal(task: Record) -> bool:
    return (task.awaits or "").startswith(SIGNAL)


def build(tx: Tx, task: Record, statuses: Mapping[str, Status], gathered: Sequence[str] = ()) -> str | None:
    """Make the edges of a task that has none. Returns the first parent in `after` that failed."""
    task.open_edges = task.failed_edges = 0
    rows, failed_parent = [], None
    for parents, is_gathered in ((task.after, False), (gathered, True)):
        for parent in parents:
            state = _state(statuses.get(parent))
            rows.append((task.seq, parent, int(is_gathered), state))
            _count(task, is_gathered, state, 1)
            if state == FAILED and not is_gathered:
                failed_parent = failed_parent or parent
    tx.many("put_edge", rows)
    return failed_parent


def resolve(tx: Tx, task: Record, failed_parent: str | None, until: int | None = None) -> None:
    """Decide from its edges whether a waiting task fails, goes on waiting or is queued."""
    if failed_parent and not task.runs_after_failure:
        task.error, task.stopped_by = UPSTREAM + failed_parent.encode(), failed_parent
        tx.add_event(task, Kind.UPSTREAM_FAILED, task.error)
        transitions.finish(tx, task, Status.UPSTREAM_FAILED)
    elif task.open_edges:
        transitions.block(tx, task, until)
    else:
        transitions.unblock(tx, task)


def restart(tx: Tx, task: Record, kind: Kind, *, fresh: bool = False, ending: Entry | None = None) -> Verdict:
    """Begin a new run of a final task, or say why not."""
    if task.unique and tx.all("holder", task.unique):
        return Verdict.UNIQUE_TAKEN
    if lines.unclaimed_last(tx, task.name, task.debounce):
        return Verdict.SUCCESSOR_PENDING
    statuses = tx.statuses(task.after)
    if len(statuses) < len(task.after):
        return Verdict.PARENT_GONE
    if FAILED in map(_state, statuses.values()) and not task.runs_after_failure:
        return Verdict.PARENT_FAILED
    if fresh:
        transitions.delete_steps_and_logs(tx, task)
    if ending:
        tx.add_entry(task.id, ending)
    tx.add_event(task, kind)
    task.attempts = task.claims = 0
    task.started_at = task.finished_at = task.worker = task.token = task.stopped_by = None
    task.result = task.error = task.progress = None
    task.replayed, task.cancels_spawned = True, False
    # A dependent that never ran keeps the delay it was given; an operator's replay means now.
    if kind is Kind.REPLAYED:
        task.run_at = tx.now
    limits.add_user(tx, task.limits, define=False)
    lines.join_debounce_line(tx, task)
    gathered = [] if fresh else tx.column("gathered", task.seq)
    tx.run("delete_edges", wire.as_json([task.seq]))
    build(tx, task, statuses | tx.statuses(gathered), gathered)
    resolve(tx, task, None)
    tx.run("mark", wire.as_json([task.id]))
    return Verdict.OK


def revive(tx: Tx, task: Record) -> bool:
    verdict = restart(tx, task, Kind.REVIVED)
    if verdict in (Verdict.UNIQUE_TAKEN, Verdict.SUCCESSOR_PENDING):
        tx.add_event(task, Kind.NOT_REVIVED)
    return verdict is Verdict.OK


def settle(tx: Tx, budget: int) -> bool:
    """Update edges to match their marked parents, oldest mark first. Returns True if some are left."""
    while parents := tx.column("marked", max(budget, 1)):
        if budget <= 0:
            tx.notify = True
            return True
        statuses = tx.statuses(parents)
        states = {parent: _state(statuses.get(parent)) for parent in parents}
        outdated = msgspec.json.decode(tx.value("outdated_edges", wire.as_json(states), budget))
        # If the budget cut the list short, its last parent and the later ones stay marked.
        done = parents if len(outdated) < budget else parents[: parents.index(outdated[-1][0])]
        tx.run("unmark", wire.as_json(done))
        _update_edges(tx, outdated, states)
        budget -= max(len(outdated), len(done))
    return False


def _update_edges(tx: Tx, outdated: list[tuple[str, int, bool, str]], states: dict[str, str]) -> None:
    children = tx.tasks_by_seq([child for _, child, _, _ in outdated])
    updates, revived = [], set()
    for task, (parent, _, gathered, before) in zip(children, outdated, strict=True):
        # An earlier edge of this batch may have changed the parent, or made all of the child's edges anew.
        state = _state(changed.status) if (changed := tx.in_memory(parent)) else states[parent]
        if state == before or task.seq in revived:
            continue
        updates.append((state, task.seq, parent))
        _count(task, gathered, before, -1)
        _count(task, gathered, state, 1)
        tx.save(task)
        if task.wait:
            if state != OPEN and parent in task.wait.tasks:
                transitions.unblock(tx, task)
        elif task.place is Place.BLOCKED and not awaits_signal(task):
            resolve(tx, task, parent if state == FAILED and not gathered else None, task.wake_at)
        elif state != FAILED and _was_stopped_by(task, parent):
            tx.many("set_edge", updates)
            updates.clear()
            if revive(tx, task):
                revived.add(task.seq)
    tx.many("set_edge", updates)


def _was_stopped_by(task: Record, parent: str) -> bool:
    # A revival that another failed parent refused is tried again when that one is replayed in turn.
    stopped_upstream = task.status is Status.UPSTREAM_FAILED and not task.failed_edges
    return stopped_upstream or (task.status is Status.DEAD_LETTER and task.stopped_by == parent)


def watch(tx: Tx, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
    if (verdict := tx.count_if_stale(task_id, tx.check_token(task_id, token))) is not Verdict.OK:
        return verdict, None
    task, statuses = tx.task(task_id), tx.statuses(parents)
    for parent in parents:
        if parent not in statuses:
            return Verdict.PARENT_GONE, parent
    verdict, stopped_at = cycles.search(tx, task, parents)
    if verdict is Verdict.CYCLE:
        return verdict, stopped_at
    for parent in parents:
        state = _state(statuses[parent])
        gathered, before = tx.one("edge", task.seq, parent) or (True, None)
        if state != before:
            tx.run("put_edge", task.seq, parent, gathered, state)
            _count(task, gathered, before, -1)
            _count(task, gathered, state, 1)
    tx.save(task)
    return Verdict.OK, stopped_at


def unwatch(tx: Tx, task: Record, parents: Sequence[str]) -> None:
    """Delete the edges from those of these parents that the task has gathered."""
    if were_open := tx.column("delete_gathered_edges", task.seq, wire.as_json(parents)).count(OPEN):
        task.open_edges -= were_open
        tx.save(task)


def _count(task: Record, gathered: bool, state: str | None, step: int) -> None:
    if state == OPEN:
        task.open_edges += step
    elif state == FAILED and not gathered:
        task.failed_edges += step
