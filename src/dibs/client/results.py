"""Waiting for a task to end."""

from __future__ import annotations

import math
import time
import warnings
from contextvars import ContextVar
from typing import Any

from dibs.client import reading, views, watch
from dibs.client.collector import open_collector
from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.client.waiters import TaskWaiter
from dibs.core import codec, validation
from dibs.core.building import NOTHING_INHERITED, Inherited
from dibs.core.records import Record, Status
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask, TaskFailed, TaskNotFound

# The context of the handler that is running, kept here so that a wait can tell that it holds a slot.
handler_context: ContextVar[Any] = ContextVar("dibs_context", default=None)


def inherited(session: StoreSession) -> Inherited:
    """Return what a task that is enqueued on this store takes from the handler that is running."""
    running = handler_context.get()
    return NOTHING_INHERITED if running is None else running._passed_on(session)


def record(session: StoreSession, task_id: str, slim: bool = False) -> Record:
    (found,) = reading.fetch(session, [task_id], slim)
    if found is None:
        raise missing(session, task_id)
    return found


def wait(session: StoreSession, task_id: str, timeout: Duration | None) -> Record:
    """Return the task once it has ended. It is read at least once, however short the timeout."""
    limit, began = _timeout_seconds(timeout), time.monotonic()
    # The first read is made on this thread, so a task that has already ended costs only one store call.
    (found,) = reading.outcomes(session, [task_id])
    if found is None or found.status.final:
        return _ended(session, task_id, found)
    if not limit:
        raise _timed_out(task_id, limit)
    if _is_in_a_line(session):
        _refuse_cycle(found)
    waiter = TaskWaiter(task_id, limit - (time.monotonic() - began), read_at=began)
    if not watch.wait(session, waiter):
        raise _timed_out(task_id, limit)
    return _ended(session, task_id, waiter.record)


async def await_end(session: StoreSession, task_id: str, timeout: Duration | None) -> Record:
    """Do the same as `wait` from a coroutine, without a thread for each caller."""
    limit = _timeout_seconds(timeout)
    if limit and _is_in_a_line(session):
        _refuse_cycle(await call_store(session, record, session, task_id, True))
    waiter = TaskWaiter(task_id, limit)
    if not await watch.await_answer(session, waiter):
        raise _timed_out(task_id, limit)
    return _ended(session, task_id, waiter.record)


def read(ended: Record, shape: codec.Shape) -> Any:
    if ended.status is not Status.COMPLETED:
        raise TaskFailed(views.task(ended))
    try:
        return shape.decode(ended.result or b"null")
    except (*codec.UNREADABLE, TypeError) as error:
        raise InvalidState(f"the result of task {ended.id} cannot be read as annotated: {error}") from None


def _timeout_seconds(timeout: Duration | None) -> float:
    """Return the timeout in seconds, and warn if the caller is a handler that holds a worker's slot."""
    limit = math.inf if timeout is None else validation.seconds("timeout", timeout)
    if (running := handler_context.get()) and running._has_claim:
        warnings.warn(
            "waiting for a result in a handler holds its slot, and can deadlock workers; use ctx.gather",
            RuntimeWarning,
            stacklevel=4,
        )
    return limit


def _is_in_a_line(session: StoreSession) -> bool:
    """Whether the caller is a handler whose task, in this store, has an order key or a debounce key."""
    running = handler_context.get()
    if (
        running is None
        or running._has_ended
        or not any(one._job.order or one._job.debounce for one in running.members)
    ):
        return False
    return session.shares_store_with(running._handler._app._session)


def _refuse_cycle(awaited: Record) -> None:
    """A running task is first in its lines, so no other task in them can end before it does."""
    jobs = [member._job for member in handler_context.get().members]
    same_order = awaited.order and any(job.order == awaited.order for job in jobs)
    same_debounce = awaited.debounce and (awaited.name, awaited.debounce) in [
        (job.name, job.debounce) for job in jobs
    ]
    if (same_order or same_debounce) and not awaited.status.final:
        raise InvalidTask(
            f"result: task {awaited.id} has this task's {'order' if same_order else 'debounce'} key, so it "
            "starts only after this one ends, and waiting for it is a cycle; give it another key"
        )


def _ended(session: StoreSession, task_id: str, found: Record | None) -> Record:
    if found is None:
        raise missing(session, task_id)
    return found


def _timed_out(task_id: str, limit: float) -> TimeoutError:
    return TimeoutError(f"task {task_id} did not end within {limit:g} s; explain() says why")


def missing(session: StoreSession, task_id: str) -> Exception:
    if (collector := open_collector(session)) and any(params.id == task_id for params in collector.inserts):
        return InvalidState(f"task {task_id} is stored only when its batch or step ends; read it after that")
    return TaskNotFound(task_id)
