"""Waiting for a task to end."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from dibs import checks, codec
from dibs.checks import Duration
from dibs.client import views
from dibs.client.batch import open_batch
from dibs.client.link import Link
from dibs.errors import InvalidState, TaskFailed, TaskNotFound
from dibs.records import Record, Status

# The context of the handler that is running, kept here so that a wait can tell that it holds a slot.
handler_context: ContextVar[Any] = ContextVar("dibs_context", default=None)


def record(link: Link, task_id: str, slim: bool = False) -> Record:
    (found,) = link.call(lambda store: store.get([task_id], slim))
    if found:
        return found
    if (batch := open_batch(link)) and any(draft.id == task_id for draft in batch.drafts):
        raise InvalidState(f"task {task_id} is stored only when its batch or step ends; read it after that")
    raise TaskNotFound(task_id)


def wait(link: Link, task_id: str, timeout: Duration | None) -> Record:
    pauses = _pauses(task_id, timeout)
    found = record(link, task_id)
    while not found.status.final:
        time.sleep(next(pauses))
        found = _again(link, task_id)
    return found


async def await_end(link: Link, task_id: str, timeout: Duration | None) -> Record:
    import asyncio

    pauses = _pauses(task_id, timeout)
    found = await asyncio.to_thread(record, link, task_id)
    while not found.status.final:
        await asyncio.sleep(next(pauses))
        found = await asyncio.to_thread(_again, link, task_id)
    return found


def read(ended: Record, shape: codec.Shape) -> Any:
    if ended.status is not Status.COMPLETED:
        raise TaskFailed(views.task(ended))
    try:
        return shape.decode(ended.result or b"null")
    except (*codec.UNREADABLE, TypeError) as error:
        raise InvalidState(f"the result of task {ended.id} cannot be read as annotated: {error}") from None


def _again(link: Link, task_id: str) -> Record:
    found = record(link, task_id, slim=True)
    return record(link, task_id) if found.status.final else found


def _pauses(task_id: str, timeout: Duration | None) -> Iterator[float]:
    """How long to sleep before each next look. Raises once the time is up."""
    limit = float("inf") if timeout is None else checks.seconds("timeout", timeout)
    if (running := handler_context.get()) and running._holds_slot:
        warnings.warn(
            "waiting for a result in a handler holds its slot, and can deadlock workers; use ctx.gather",
            RuntimeWarning,
            stacklevel=4,
        )
    began = time.monotonic()

    def pauses() -> Iterator[float]:
        while (waited := time.monotonic() - began) < limit:
            yield min(max(waited / 10, 0.001), 0.25, limit - waited)
        raise TimeoutError(f"task {task_id} did not end within {limit:g} s; explain() says why")

    return pauses()
