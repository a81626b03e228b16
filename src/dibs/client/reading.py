"""Reading tasks and steps by id, in calls of a bounded size.

Each function that takes ids returns one item for each, in order, with None for a task that is not kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dibs.client.link import Link
from dibs.records import STRIDE, Record, Status, Step


def fetch(link: Link, ids: Sequence[str], slim: bool = False) -> list[Record | None]:
    """Whole records. With `slim`, their payloads and results are left unread."""

    def some(start: int) -> list[Record | None]:
        return link.call(lambda store: store.get(ids[start : start + STRIDE], slim))

    return [record for start in range(0, len(ids), STRIDE) for record in some(start)]


def statuses(link: Link, ids: Sequence[str]) -> list[Status | None]:
    """Only the status of each task, which is the cheapest thing to poll."""
    return [record.status if record else None for record in fetch(link, ids, slim=True)]


def with_results(link: Link, ids: Sequence[str]) -> list[Record | None]:
    """Records with their results, but without their payloads."""
    return fetch(link, ids)


def outcomes(link: Link, ids: Sequence[str]) -> list[Record | None]:
    """As `with_results`, but a task that failed comes whole, because `TaskFailed.task` shows its payload."""
    return fetch(link, ids)


def results_of(link: Link, ids: Iterable[str]) -> dict[str, bytes | None]:
    """The stored result of each task, by id. It is None unless the task has completed."""
    wanted = list(ids)
    found = zip(wanted, with_results(link, wanted), strict=True)
    return {task_id: record.result if record else None for task_id, record in found}


def steps(link: Link, task_id: str) -> tuple[int, list[Step]]:
    """The store's time, and all of the task's steps, by time and then name."""
    return link.call(lambda store: store.steps(task_id))
