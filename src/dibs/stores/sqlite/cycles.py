"""The search for a cycle among tasks that wait for each other, through edges and lines."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from dibs.core.records import Record, Verdict
from dibs.stores.contract import SEARCH_ROWS
from dibs.stores.sqlite import lines, wire
from dibs.stores.sqlite.tx import Tx


def search(tx: Tx, task: Record, parents: Sequence[str]) -> tuple[Verdict, str | None]:
    """Whether the task may wait for these parents, as the answer to a `watch`."""
    # Nothing waits for a task that has no dependents and is in no line, so the usual gather needs no search.
    if not (lines.spots(task) or tx.all("has_children", task.id)):
        return (Verdict.CYCLE, task.id) if task.id in parents else (Verdict.OK, None)
    seen: set[str] = set()
    rows = 0
    for parent in parents:
        for task_id, awaited in _walk(tx, [parent], seen):
            if task.id == task_id or task.id in awaited:
                return Verdict.CYCLE, parent
            rows += 1 + len(awaited)
            if rows >= SEARCH_ROWS:
                return Verdict.OK, parent
    return Verdict.OK, None


def upstream(tx: Tx, ids: Sequence[str]) -> dict[str, list[str]]:
    page, rows = {}, 0
    for task_id, awaited in _walk(tx, ids, set()):
        page[task_id] = awaited
        rows += 1 + len(awaited)
        if rows >= SEARCH_ROWS:
            break
    return page


def _walk(tx: Tx, ids: Sequence[str], seen: set[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield these tasks and then those upstream of them, each with what it waits for, unless it is `seen`."""
    todo = deque(ids)
    while todo:
        if (task_id := todo.popleft()) not in seen:
            seen.add(task_id)
            awaited = _awaited_by(tx, task_id)
            yield task_id, awaited
            todo += awaited


def _awaited_by(tx: Tx, task_id: str) -> list[str]:
    """The task's parents, and the first tasks of the lines for which it has keys."""
    found: list[str] = []
    for name, order, debounce, parents in tx.all("waits_of", task_id):
        found += wire.ids(parents)
        for line in lines.lines_of(name, order, debounce):
            if spot := lines.first(tx, line):
                [first] = tx.tasks_by_seq([spot[2]])
                # A cancelled lease waits for nothing.
                if spot in lines.spots(first):
                    found.append(first.id)
    return found
