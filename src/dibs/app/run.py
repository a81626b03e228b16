"""`Run`: the state that the steps and waits of one run of a handler share with its worker.

Four words are easy to confuse here:

- A *run* is one call of the handler, from its first line. Each claim of a task leads to one.
- An *attempt* is what `max_attempts` counts. It lasts until the task completes or fails, so an attempt that
  waits or snoozes has several runs. A retry is the next attempt.
- A *try* is one call of a step or wait. A handler that catches a step's error may try that step again.
- A *replay* is an operator's request to queue a final task again, with all its attempts.

A stored step outlives all four: every later run gets its value, unless a replay asks to start afresh.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dibs.app import concurrency, failures
from dibs.app.calls import Call, Failure
from dibs.app.control import Diverged, Suspend
from dibs.app.definition import Definition
from dibs.app.failures import FailureLog
from dibs.app.journal import DirectCallJournal, Journal
from dibs.core import validation
from dibs.core.records import Job
from dibs.errors import InvalidState, LeaseLost, StoreUnavailable

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# This is a context variable because each coroutine of a handler may be in a different step.
current_step: ContextVar[tuple[Run, Call] | None] = ContextVar("dibs_step", default=None)

_opening = threading.RLock()
_CANCELLATION_PAUSES = (0.0,) * 8 + (0.01,) * 100  # A few loop iterations, then up to a second.


class Run:
    """The base of `Context`. Most tasks use no step or wait, so their state is created on first use."""

    _holds_slot = True  # This is false in a direct call, where the handler is called with no task.
    _stop: str | None = None  # Why the worker has told the handler to stop.
    _draining = False  # The worker is shutting down, and under half of its grace is left.
    _noticed = False  # The handler has read `cancelled` as true.
    _refused = False  # The store has refused this claim's token.
    _over = False  # The handler has ended, though coroutines that it started may not have.
    # These two decide the outcome even if the handler catches them.
    _suspended: tuple[Suspend, int] | None = None  # The int is the thread that it was raised on.
    _aborted: Exception | None = None  # Why the run cannot go on, and could not in a retry either.
    # The names under which the store holds the waits that timed out since the last step, and the signals that
    # did not fit their type. If the attempt fails, they can be deleted so that the task waits again.
    _timed_out: tuple[str, ...] = ()
    _undecodable_signals: tuple[str, ...] = ()
    # `_open_journal` sets these three. Until then, the handler has called no step or wait.
    _journal_is_open = False
    _journal: Journal
    _failure_log: FailureLog

    def __init__(self, handler: Definition, job: Job, lease: float) -> None:
        self._handler = handler
        self._job = job
        self._lease = lease

    def _open_journal(self) -> None:
        """Create the journal and the failure log, unless they exist. This does not read the store."""
        if self._journal_is_open:
            return
        with _opening:
            if not self._journal_is_open:
                kind, job = Journal if self._holds_slot else DirectCallJournal, self._job
                session = self._handler._app._session
                self._journal = kind(session, job.id, job.token, self._lease, lambda: self._stop is not None)
                self._failure_log = FailureLog(self._journal, job.attempt)
                self._journal_is_open = True

    @cached_property
    def _loading(self) -> dict[asyncio.AbstractEventLoop, concurrency.ThreadCall[None]]:
        """The read of the stored steps that each event loop has started."""
        return {}

    @cached_property
    def _suspending(self) -> set[Call]:
        """The calls that will suspend the task once the others have ended."""
        return set()

    def _enclosing_step(self) -> Call | None:
        step = current_step.get()
        return step[1] if step and step[0] is self else None

    def _is_told_to_stop(self) -> bool:
        return self._stop is not None or self._refused or self._journal.refused

    def _abort(self, error: Exception) -> Exception:
        """Return the error to raise, which makes a dead letter even if the handler catches it."""
        self._aborted = self._aborted or error
        return error

    @contextlib.contextmanager
    def _call(self, kind: str, name: str, task: asyncio.Task[Any] | None = None) -> Iterator[Call]:
        """Surround one call of a step or wait, and note how it ends."""
        if self._handler._bulk:
            raise InvalidState(
                f"{kind}: a bulk handler has no steps or waits, since the tasks of this call may not meet "
                "again in a later run; enqueue an ordinary task for that work"
            )
        self._open_journal()
        full = f"{kind}:{validation.text('name', name)}"
        log, outer = self._failure_log, self._enclosing_step()
        if outer and kind != "step":
            raise InvalidState(f"{kind}: cannot wait inside the {outer.name!r}; call it after the step")
        if error := self._aborted or self._journal.outage:
            raise error
        if self._over and not outer:
            raise LeaseLost(f"the handler of task {self._job.id} has ended, so {full!r} is not started")
        if kind == "step":  # The handler has acted on how those waits ended, so their records must stay.
            self._timed_out = self._undecodable_signals = ()
        if not self._suspended:  # A task group answers a suspension by cancelling the other waits.
            log.note_cancellations(outer)
        call = None
        try:
            call = log.open(full, outer, task)
            yield call
        except BaseException as error:
            if isinstance(error, Diverged):
                self._abort(error)
            if call:
                log.raised(call, error, record=self._is_own_failure(call, error))
            raise
        log.returned(call)

    async def _wait_for_cancellations(self) -> None:
        """Give pending cancellations a moment to arrive.

        Until it arrives, a timeout inside a step cannot be told from a cancellation of the whole step.
        """
        import asyncio

        self._open_journal()
        for pause in _CANCELLATION_PAUSES:
            cancelled = self._failure_log.being_cancelled(self._enclosing_step())
            if not any(call.in_coroutine for call in cancelled):
                return
            await asyncio.sleep(pause)

    def _is_own_failure(self, call: Call, error: BaseException) -> bool:
        """Whether the call itself failed or the handler cancelled it. dibs's own endings are not recorded."""
        ended_by_dibs = self._is_told_to_stop() or self._aborted or self._journal.outage
        if ended_by_dibs or isinstance(error, Suspend | GeneratorExit):
            return False
        if call.is_being_cancelled:
            return not self._suspended
        # A wait's timeout is already stored in the signal's place.
        return call.name.startswith("step:")

    def _store_failures(self) -> None:
        """Store the failures that the handler has carried on from. Each call does this before it begins."""
        if self._failure_log.has_unstored and not self._is_told_to_stop():
            self._failure_log.store()

    async def _astore_failures(self) -> None:
        if self._failure_log.has_unstored:
            await self._in_store_thread(self._store_failures)

    async def _aload_journal(self, call: Call) -> None:
        """Read the stored steps on a thread, so that looking one up does not block the event loop."""
        import asyncio

        # Coroutines share one read, so that all of them go on in the same iteration of their loop.
        loop = asyncio.get_running_loop()
        if not (self._journal.loaded or loop in self._loading):
            self._loading[loop] = concurrency.start_in_thread(
                self._journal.load, owner=self._handler._app._session
            )
        if loop in self._loading:
            try:
                await concurrency.join(self._loading[loop])
            except asyncio.CancelledError:
                self._check_early_cancellation(call)
                raise

    def _check_early_cancellation(self, call: Call) -> None:
        """End the run if a slow read of the steps has tripped a timeout that an earlier run did not.

        The handler would otherwise take a new branch only because the store was slow.
        """
        if self._journal.loaded:
            failure = self._failure_log.stored_failure(call)
            if failure.cancelled_after is None if failure else self._journal.find(call.name):
                late = f"{call.label} had ended, but was cancelled before the store could say how"
                self._journal.fail(StoreUnavailable(late), uses_attempt=True)

    async def _in_store_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await concurrency.in_thread(function, *args, owner=self._handler._app._session)

    async def _await_cancellation(self, call: Call, failure: Failure) -> NoReturn:
        """Repeat a call that was cancelled: leave its function alone, and let the handler cancel it."""
        import asyncio

        assert failure.cancelled_after is not None
        self._failure_log.adopt_stored_failure(call, failure)
        # A resumed run gets through its stored steps at once, so a timeout around them fires no later than it
        # did in the first run.
        allowed = 1.5 * failure.cancelled_after + 3
        await asyncio.sleep(allowed)
        raise asyncio.CancelledError if self._over else failures.never_cancelled(call, allowed)

    def _suspend(self, suspension: Suspend) -> NoReturn:
        self._suspended = self._suspended or (suspension, threading.get_ident())
        raise suspension

    async def _asuspend(self, call: Call, suspension: Suspend) -> NoReturn:
        """Suspend once no other call is under way, since a task group would cancel those half-way."""
        import asyncio

        self._suspending.add(call)
        try:
            while not self._suspended:
                await concurrency.let_handler_react()
                if not self._failure_log.in_flight <= self._suspending:
                    await asyncio.sleep(0.005)
                elif self._failure_log.has_unstored and not self._is_told_to_stop():
                    await self._in_store_thread(self._failure_log.store)
                else:
                    break
        finally:
            self._suspending.discard(call)
        self._suspend(suspension)

    def _stay_suspended(self) -> None:
        """Raise the suspension again, so that a `finally` or `except` cannot get past an unfinished wait."""
        if self._suspended:
            suspension, thread = self._suspended
            # A synchronous handler's other threads may go on, unless they only serve its coroutines.
            if self._handler._is_async or self._loading or thread == threading.get_ident():
                raise suspension
