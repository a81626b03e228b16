"""Edges between tasks: waiting for parents, failing with them, and coming back with their replay."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.core.records import FINAL, SIGNAL, UPSTREAM, Entry, Kind, Place, Record, Status, Verdict
from dibs.stores.sqlite import limits, transitions, wire
from dibs.stores.sqlite.tx import Tx

OPEN, OK, FAILED = "open", "ok", "failed"


def state_of(tx: Tx, parent: str) -> str | None:
    """What an edge from this task should say, or None if there is no such task."""
    status = tx.value("status_of", parent)
    if status is None:
        return None
    return OK if status == Status.COMPLETED else FAILED if status in FINAL else OPEN


def awaits_signal(task: Record) -> bool:
    return (task.awaits or "").startswith(SIGNAL)


def rebuild(tx: Tx, task: Record, gathered: Sequence[str] = ()) -> str | None:
    """Make the task's edges from its parents' statuses. Returns the first parent in `after` that failed."""
    tx.run("delete_edges", task.id)
    task.open_edges = task.failed_edges = 0
    failed_parent = None
    for parents, is_gathered in ((task.after, False), (gathered, True)):
        for parent in parents:
            state = state_of(tx, parent) or OPEN
            tx.run("put_edge", task.id, parent, is_gathered, state)
            _count(task, is_gathered, state, 1)
            if state == FAILED and not is_gathered:
                failed_parent = failed_parent or parent
    return failed_parent


def resolve(tx: Tx, task: Record, failed_parent: str | None) -> None:
    """Decide from its edges whether a waiting task fails, goes on waiting or is queued."""
    if failed_parent and not task.runs_after_failure:
        task.error, task.stopped_by = UPSTREAM + failed_parent.encode(), failed_parent
        tx.add_event(task, Kind.UPSTREAM_FAILED, task.error)
        transitions.finish(tx, task, Status.UPSTREAM_FAILED)
    elif task.open_edges:
        transitions.block(tx, task)
    else:
        transitions.unblock(tx, task)


def restart(tx: Tx, task: Record, kind: Kind, *, fresh: bool = False, ending: Entry | None = None) -> Verdict:
    """Begin a new run of a final task, or say why not."""
    if task.unique and tx.all("holder", task.unique):
        return Verdict.UNIQUE_TAKEN
    states = {state_of(tx, parent) for parent in task.after}
    if None in states:
        return Verdict.PARENT_GONE
    if FAILED in states and not task.runs_after_failure:
        return Verdict.PARENT_FAILED
    if fresh:
        tx.run("delete_steps", task.id)
    if ending:
        tx.add_entry(task.id, ending)
    tx.add_event(task, kind)
    task.attempts = task.claims = 0
    task.started_at = task.finished_at = task.worker = task.token = task.stopped_by = None
    task.result = task.error = task.progress = None
    task.replayed = True
    # A dependent that never ran keeps the delay it was given; an operator's replay means now.
    if kind is Kind.REPLAYED:
        task.run_at = tx.now
    limits.add_user(tx, task, define=False)
    rebuild(tx, task, () if fresh else tx.column("gathered", task.id))
    resolve(tx, task, None)
    tx.run("mark", task.id)
    return Verdict.OK


def revive(tx: Tx, task: Record) -> None:
    if restart(tx, task, Kind.REVIVED) is Verdict.UNIQUE_TAKEN:
        tx.add_event(task, Kind.NOT_REVIVED)


def settle(tx: Tx, budget: int) -> bool:
    """Update edges to match their marked parents, oldest mark first. Returns True if some are left."""
    while parent := tx.value("first_marked"):
        if budget <= 0:
            tx.notify = True
            return True
        wanted = state_of(tx, parent) or OPEN
        outdated: list[tuple[str, bool, str]] = []
        for state in (OPEN, OK, FAILED):
            if state != wanted:
                found = tx.all("edges_in_state", parent, state, budget - len(outdated))
                outdated += [(child, gathered, state) for child, gathered in found]
        if len(outdated) < budget:
            tx.run("unmark", parent)
        for child, gathered, state in outdated:
            _update_edge(tx, tx.task(child), parent, gathered, state, wanted)
        budget -= max(len(outdated), 1)
    return False


def watch(tx: Tx, task: Record, parents: Sequence[str]) -> tuple[Verdict, str | None]:
    states = {parent: state_of(tx, parent) for parent in parents}
    for parent, state in states.items():
        if state is None:
            return Verdict.PARENT_GONE, parent
    # Only a task that has edges in can depend on this one, so the usual gather needs no search.
    has_edges_in = tx.all("any_has_edges_in", wire.as_json(list(parents)))
    downstream = _downstream(tx, task.id) if has_edges_in else {task.id}
    for parent in parents:
        if parent in downstream:
            return Verdict.CYCLE, parent
    for parent, state in states.items():
        gathered, before = tx.one("edge", task.id, parent) or (True, None)
        if state != before:
            tx.run("put_edge", task.id, parent, gathered, state)
            _count(task, gathered, before, -1)
            _count(task, gathered, state, 1)
    tx.save(task)
    return Verdict.OK, None


def _downstream(tx: Tx, task_id: str) -> set[str]:
    seen, todo = {task_id}, [task_id]
    while todo:
        found = set(tx.column("children", todo.pop(), -1)) - seen
        seen |= found
        todo += found
    return seen


def _count(task: Record, gathered: bool, state: str | None, step: int) -> None:
    if state == OPEN:
        task.open_edges += step
    elif state == FAILED and not gathered:
        task.failed_edges += step


def _update_edge(tx: Tx, task: Record, parent: str, gathered: bool, before: str, state: str) -> None:
    tx.run("set_edge", state, task.id, parent)
    _count(task, gathered, before, -1)
    _count(task, gathered, state, 1)
    if task.place is Place.BLOCKED and not awaits_signal(task):
        resolve(tx, task, parent if state == FAILED and not gathered else None)
        return
    tx.save(task)
    if state == FAILED:
        return
    # A revival that another failed parent refused is tried again when that one is replayed in turn.
    stopped_upstream = task.status is Status.UPSTREAM_FAILED and not task.failed_edges
    if stopped_upstream or (task.status is Status.DEAD_LETTER and task.stopped_by == parent):
        revive(tx, task)
