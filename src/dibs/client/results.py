"""Waiting for a task to end."""

from __future__ import annotations

import math
import threading
import time
import warnings
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from dibs.client import reading, views, watch
from dibs.client.collector import open_collector
from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.core import codec, validation
from dibs.core.building import NOTHING_INHERITED, Inherited
from dibs.core.records import Record, Status
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask, TaskFailed, TaskNotFound

# The context of the handler that is running, kept here so that a wait can tell that it holds a slot.
handler_context: ContextVar[Any] = ContextVar("dibs_context", default=None)

# Seconds that a wait may outlast its timeout, if the store is slow to answer the read made at the deadline.
_GRACE = 1.0


def inherited(session: StoreSession) -> Inherited:
    """Return what a task that is enqueued on this store takes from the handler that is running."""
    running = handler_context.get()
    return NOTHING_INHERITED if running is None else running._passed_on(session)


def record(session: StoreSession, task_id: str, slim: bool = False) -> Record:
    (found,) = reading.fetch(session, [task_id], slim)
    if found is None:
        raise _missing(session, task_id)
    return found


def wait(session: StoreSession, task_id: str, timeout: Duration | None) -> Record:
    """Return the task once it has ended. It is read at least once, however short the timeout."""
    limit, began = _timeout_seconds(timeout), time.monotonic()
    # The first read is made on this thread, so a task that has already ended costs only one store call.
    (found,) = reading.outcomes(session, [task_id])
    if found is None or found.status.final:
        return _ended(session, task_id, limit, found)
    if not limit:
        raise _timed_out(task_id, limit)
    if _is_in_a_line(session):
        _refuse_cycle(found)
    answered = threading.Event()
    waiter = watch.Waiter(task_id, began, limit, answered.set, seen=True)
    try:
        watch.add(session, waiter)
        while not answered.wait(_until_next_check(waiter)):
            _check_deadline(waiter, limit)
    finally:
        waiter.done = True
    return _ended(session, task_id, limit, waiter.answer)


async def await_end(session: StoreSession, task_id: str, timeout: Duration | None) -> Record:
    """Do the same as `wait` from a coroutine, without a thread for each caller."""
    import asyncio

    limit, loop, answered = _timeout_seconds(timeout), asyncio.get_running_loop(), asyncio.Event()

    if limit and _is_in_a_line(session):
        _refuse_cycle(await call_store(session, record, session, task_id, True))

    def wake() -> None:
        with suppress(RuntimeError):  # The loop may have been closed.
            loop.call_soon_threadsafe(answered.set)

    waiter = watch.Waiter(task_id, time.monotonic(), limit, wake, gone=loop.is_closed)
    try:
        watch.add(session, waiter)
        while not waiter.done:
            alarm = loop.call_later(_until_next_check(waiter), answered.set)
            try:
                await answered.wait()
            finally:
                alarm.cancel()
            answered.clear()
            _check_deadline(waiter, limit)
    finally:
        waiter.done = True
    return _ended(session, task_id, limit, waiter.answer)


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
    if (running := handler_context.get()) and running._holds_slot:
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
        or running._over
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


def _until_next_check(waiter: watch.Waiter) -> float:
    """Return the seconds until the caller checks its own deadline. Locks refuse very long timeouts."""
    return min(max(waiter.deadline - time.monotonic(), 0) + _GRACE, 3_600)


def _check_deadline(waiter: watch.Waiter, limit: float) -> None:
    """The watch normally reports a timeout, but it cannot while an outage holds up its read."""
    if waiter.unfinished and not waiter.done and time.monotonic() > waiter.deadline:
        raise _timed_out(waiter.task_id, limit)


def _ended(
    session: StoreSession, task_id: str, limit: float, answer: Record | BaseException | None
) -> Record:
    if answer is None:
        raise _missing(session, task_id)
    if isinstance(answer, BaseException):
        raise _timed_out(task_id, limit) if isinstance(answer, TimeoutError) else answer
    return answer


def _timed_out(task_id: str, limit: float) -> TimeoutError:
    return TimeoutError(f"task {task_id} did not end within {limit:g} s; explain() says why")


def _missing(session: StoreSession, task_id: str) -> Exception:
    if (collector := open_collector(session)) and any(params.id == task_id for params in collector.inserts):
        return InvalidState(f"task {task_id} is stored only when its batch or step ends; read it after that")
    return TaskNotFound(task_id)
