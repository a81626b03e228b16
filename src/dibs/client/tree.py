"""The tree of a run: reading a task's children, and cancelling all that descends from it."""

from __future__ import annotations

from collections import deque
from operator import methodcaller

from dibs.client import changes, reading
from dibs.client.claims import finish_cascades
from dibs.client.session import StoreSession
from dibs.core.ids import derive, new_id
from dibs.core.records import BATCH_SIZE, Action, Change, Record, Verdict
from dibs.errors import TaskNotFound


def cancel_with_descendants(
    session: StoreSession, task_id: str, error: bytes, request_id: str | None
) -> Record:
    """Cancel the task if it is unfinished, and then each generation below it. Return the task."""
    (before,) = reading.fetch(session, [task_id])
    cancelled, pending, any_deleted = 0, deque([task_id]), False
    seen = {task_id: None}  # in the order that they were found
    while pending:
        ids = [pending.popleft() for _ in range(min(len(pending), BATCH_SIZE))]
        request = new_id() if request_id is None else derive("descendants", request_id, *ids)
        # This marks each task before its children are read, so the store itself cancels any later child.
        verdicts = changes.send(session, Change(request, Action.CANCEL, ids, error, descendants=True))
        cancelled += verdicts.count(Verdict.OK)
        children = [child for child in _children(session, ids) if child not in seen]
        any_deleted = any_deleted or None in reading.statuses(session, ids)
        if any_deleted and not (pending or children):
            # Deep in a chain, a deleted task's child is linked to a task above, which may have been read
            # already. Links move only upwards, so a search from the bottom cannot miss one.
            any_deleted, upwards = False, list(reversed(seen))
            for start in range(0, len(upwards), BATCH_SIZE):
                found = _children(session, upwards[start : start + BATCH_SIZE])
                children += [child for child in found if child not in seen]
        seen.update(dict.fromkeys(children))
        pending += children
    finish_cascades(session)
    # With a short `keep`, the task may have been deleted meanwhile.
    if record := reading.fetch(session, [task_id])[0] or before:
        return record
    missing = TaskNotFound(task_id)
    if cancelled:
        missing.add_note(f"Its unfinished descendants were still found, and {cancelled:,} were cancelled.")
    raise missing


def first_children(session: StoreSession, parents: list[str], limit: int, after: str) -> dict[str, list[str]]:
    """Return up to `limit` children of each parent, without reading the rest of a parent that has many."""
    children: dict[str, list[str]] = {parent: [] for parent in parents}
    while parents:
        asked = parents[:BATCH_SIZE]
        links = session.call(methodcaller("spawned", asked, after))
        for parent, child in links:
            children[parent].append(child)
        if len(links) < BATCH_SIZE:
            parents, after = parents[len(asked) :], ""
            continue
        parent, after = links[-1]
        parents = parents[parents.index(parent) :]
        if len(children[parent]) >= limit:
            parents, after = parents[1:], ""
    return {parent: found[:limit] for parent, found in children.items()}


def _children(session: StoreSession, parents: list[str]) -> list[str]:
    children: list[str] = []
    after = ""
    while True:
        links = session.call(methodcaller("spawned", parents, after))
        children += [child for _, child in links]
        if len(links) < BATCH_SIZE:
            return children
        parent, after = links[-1]
        parents = parents[parents.index(parent) :]
