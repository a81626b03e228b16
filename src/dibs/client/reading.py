"""Reading tasks, steps and history. A store returns a page at a time, and these functions ask for the rest.

Each function that takes ids returns one item for each, in order, with None for a task that is not kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import TypeVar

from dibs.client.session import StoreSession
from dibs.core.model import Relative
from dibs.core.queries import Detail
from dibs.core.records import BATCH_SIZE, Bundle, Record, Status, Step
from dibs.core.writes import LogPage, LogQuery
from dibs.errors import TaskNotFound
from dibs.stores.contract import Store

T = TypeVar("T")


def in_pages(
    session: StoreSession, ids: Sequence[str], read: Callable[[Store, Sequence[str]], list[T]]
) -> list[T]:
    """Return one item for each id, from a store call that may answer only the first ids that it is given."""
    found: list[T] = []
    while some := ids[len(found) : len(found) + BATCH_SIZE]:
        found += session.call(partial(lambda some, store: read(store, some), some))
    return found


def fetch(session: StoreSession, ids: Sequence[str], slim: bool = False) -> list[Record | None]:
    """Return whole records. With `slim`, their payloads and results are left unread."""
    return in_pages(session, ids, lambda store, some: store.get(some, slim))


def statuses(session: StoreSession, ids: Sequence[str]) -> list[Status | None]:
    """Return only the status of each task, which is the cheapest thing to poll."""
    return in_pages(session, ids, lambda store, some: store.statuses(some))


def with_results(session: StoreSession, ids: Sequence[str]) -> list[Record | None]:
    """Return records with their results, but without their payloads."""
    return in_pages(session, ids, lambda store, some: store.get(some, slim=True, results=True))


def outcomes(session: StoreSession, ids: Sequence[str]) -> list[Record | None]:
    """Do as `with_results` does, but read failed tasks whole, since `TaskFailed.task` has a payload."""
    found = with_results(session, ids)
    failed = [r.id for r in found if r and r.status.final and r.status is not Status.COMPLETED]
    whole = dict(zip(failed, fetch(session, failed), strict=True))
    return [whole.get(task_id, record) for task_id, record in zip(ids, found, strict=True)]


def results_of(session: StoreSession, ids: Iterable[str]) -> dict[str, bytes | None]:
    """Return the stored result of each task, by id. It is None unless the task has completed."""
    wanted = list(ids)
    found = zip(wanted, with_results(session, wanted), strict=True)
    return {task_id: record.result if record else None for task_id, record in found}


def logs(session: StoreSession, queries: Sequence[LogQuery]) -> list[LogPage]:
    """Return a page for each query. Any of them may have fewer items than were asked for."""
    return timed_logs(session, queries)[1]


def timed_logs(session: StoreSession, queries: Sequence[LogQuery]) -> tuple[int, list[LogPage]]:
    """Return the store's time as the reading began, and what `logs` returns."""
    began = 0
    found: list[LogPage] = []
    while some := queries[len(found) : len(found) + BATCH_SIZE]:
        now, pages = session.call(methodcaller("read_logs", some))
        began = began or now
        found += pages
    return began, found


def steps(
    session: StoreSession, task_id: str, start: str = "", known: Iterable[Step] = ()
) -> tuple[int, list[Step]]:
    """The store's time, and all of the task's steps, in the order that they were stored.

    To go on from a page that was read already, pass its steps as `known`, and the `start` of the next.
    """
    found = {step.name: step for step in known}
    while True:
        now, page, rest = session.call(methodcaller("steps", task_id, start))
        if rest is None and not found:
            return now, page
        found.update((step.name, step) for step in page)
        if rest is None:
            return now, sorted(found.values(), key=attrgetter("position", "name"))
        start = rest


def detail(session: StoreSession, task_id: str, *, slim: bool = False, history: bool = True) -> Detail:
    """The task and its surroundings. With `slim`, its payload, result and steps are left unread."""
    found = session.call(lambda store: store.detail(task_id, slim, history))
    if found is None:
        raise TaskNotFound(task_id)
    read_the_rest(session, found)
    return found


def read_the_rest(session: StoreSession, task: Detail | Bundle) -> None:
    """Add the steps and history that did not fit on their first pages."""
    while task.more_entries is not None:
        page, task.more_entries = session.call(methodcaller("history", task.record.id, task.more_entries))
        task.entries += page
    if task.more_steps is not None:
        _, task.steps = steps(session, task.record.id, task.more_steps, task.steps)
        task.more_steps = None


def relatives(session: StoreSession, task_id: str, side: str) -> list[Relative]:
    """A task's "parents" or "dependents", without its values or history; none if it is no longer kept."""
    detail = session.call(lambda store: store.detail(task_id, slim=True, history=False))
    return [Relative(edge.id, edge.name, edge.status) for edge in getattr(detail, side, ())]
