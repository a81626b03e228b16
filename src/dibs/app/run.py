"""`Run`: the state that the steps and waits of one run of a handler share with its worker.

Four words are easy to confuse here:

- A *run* is one call of the handler, from its first line. Each claim of a task leads to one.
- An *attempt* is what `max_attempts` counts. It lasts until the task completes or fails, so an attempt that
  waits or snoozes has several runs. A retry is the next attempt.
- A *try* is one call of a step or wait. A step's options, or a handler that catches its error, may try again.
- A *replay* is an operator's request to queue a final task again, with all its attempts.

A stored step outlives all four: every later run gets its value, unless a replay asks to start afresh. A
run that starts with stored steps is said to *resume*.
"""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dibs.app import concurrency, failures
from dibs.app.calls import Call, Failure
from dibs.app.control import Diverged, EndRun, Suspend, TooManySteps
from dibs.app.definition import Definition
from dibs.app.failures import FailureLog
from dibs.app.journal import DirectCallJournal, Journal
from dibs.app.repeats import encode_reached
from dibs.client.collector import current_block
from dibs.client.write_batches import PendingWrite
from dibs.core import validation
from dibs.core.exchange import Job, Outcome
from dibs.core.step_info import REACHED
from dibs.core.writes import NewStep, Write
from dibs.errors import InvalidState, LeaseLost

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_opening = threading.RLock()
_CANCELLATION_PAUSES = (0.0,) * 8 + (0.01,) * 100  # A few loop iterations, then up to a second.


class Run:
    """The base of `Context`. Most tasks use no step or wait, so their state is created on first use."""

    _members: Sequence[Run] | None = None  # This is set in the context of a whole bulk call.
    _has_claim = True  # This is false in a direct call, where the handler is called with no task.
    _stop: str | None = None  # Why the worker has told the handler to stop.
    _draining = False  # The worker is shutting down, and under half of its grace is left.
    _noticed_stop = False  # The handler has read `cancelled` as true.
    _has_coroutines = False  # A coroutine has called a step or wait.
    _has_ended = False  # The handler has ended, though coroutines that it started may not have.
    _store_awaits = 0  # how many coroutines are in `_awaiting_store`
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
                kind = Journal if self._has_claim else DirectCallJournal
                self._journal = kind(self._handler._app._session, self._job, self._lease, self._is_stopped)
                self._failure_log = FailureLog(self._journal, self._job.attempt)
                self._journal_is_open = True

    @cached_property
    def _stored_orders(self) -> dict[object, concurrency.StoredOrder]:
        """One for each event loop, since a synchronous handler's threads may each run their own."""
        return defaultdict(concurrency.StoredOrder)

    @cached_property
    def _occurrences(self) -> dict[tuple[Call | None, int, str], Iterator[int]]:
        """The counters of `introspection.occurrence`, by enclosing step, try and name."""
        return {}

    def _enclosing_step(self) -> Call | None:
        block = current_block.get()
        return block.step[1] if block and block.step and block.step[0] is self else None

    def _is_stopped(self) -> bool:
        return self._stop is not None

    @property
    def _refused(self) -> bool:
        """Whether the store has refused this claim's token."""
        return self._journal_is_open and self._journal.writer.refusal is not None

    def _is_told_to_stop(self) -> bool:
        return self._stop is not None or self._journal.writer.refusal is not None

    def _is_leaving(self) -> bool:
        """Whether the calling code is on its way out of a handler that has been suspended."""
        # A synchronous handler's other threads may go on, unless they only serve its coroutines.
        return self._suspended is not None and (
            self._handler._is_async or self._has_coroutines or self._suspended[1] == threading.get_ident()
        )

    def _is_repeat(self) -> bool:
        """Whether output that the handler makes here is made by another run too. See `repeats.py`."""
        if not self._journal_is_open:
            self._open_journal()
        if self._enclosing_step():
            return False
        if self._suspended and self._is_leaving():  # The run that resumes will come here too.
            return True
        repeats = self._journal.repeats
        if not repeats.is_repeating:
            repeats.has_output = True
        return repeats.is_repeating

    # The methods from here to `_carried_over` are hooks, which the mixins of `Context` extend.

    def _resumed(self) -> None:
        """This is called once the steps of earlier runs have been read, before the handler starts."""

    def _before_transaction(self) -> None:
        """This is called before an atomic step opens its transaction."""

    def _transaction_began(self, call: Call) -> None:
        """This is called in that transaction, before the step's function. A resend may call it again."""

    def _try_began(self, call: Call) -> None:
        """This is called before each call of a step's function."""

    def _try_failed(self, call: Call) -> None:
        """This is called when that try has ended with no value to store. It must not wait for the store."""

    def _checkpoint(self, step: Call | None, write: Write) -> None:
        """Add to the write that stores a checkpoint: the value of `step`, or else the record `reached:`."""
        self._journal.repeats.has_output = False

    def _run_ending(self, outcome: Outcome) -> None:
        """This is the last chance to post a write, if the journal is open."""

    def _carried_over(self) -> dict[str, Any]:
        """Return the fields of `Spec` to change as the task continues."""
        return {}

    def _abort(self, error: Exception) -> Exception:
        """Return the error to raise, which makes a dead letter even if the handler catches it."""
        self._aborted = self._aborted or error
        return error

    @contextlib.contextmanager
    def _call(self, kind: str, name: str, task: asyncio.Task[Any] | None = None) -> Iterator[Call]:
        """Surround one call of a step or wait, and note how it ends."""
        call = self._begin(kind, name, task)
        try:
            yield call
        except BaseException as error:
            self._end_raised(call, error)
            raise
        self._end_returned(call)
        if self._journal.repeats.has_output:
            self._store_reached([call])

    def _begin(self, kind: str, name: str, task: asyncio.Task[Any] | None = None) -> Call:
        """Begin a call, which the caller must end with `_end_returned` or `_end_raised`."""
        if self._handler._bulk:
            raise InvalidState(
                f"{kind}: a bulk handler has no steps or waits, since the tasks of this call may not meet "
                "again in a later run; enqueue an ordinary task for that work"
            )
        if not self._journal_is_open:
            self._open_journal()
        full = f"{kind}:{validation.text('name', name)}"
        log, outer = self._failure_log, self._enclosing_step()
        if outer and kind != "step":
            raise InvalidState(f"{kind}: cannot wait inside the {outer.name!r}; call it after the step")
        framework = self._handler._app._session.framework
        if framework and self._has_claim and framework.holds_write_lock():
            # Its record would outlive a rollback of its writes. On SQLite it would wait for that transaction.
            raise InvalidState(
                f"{kind}: a transaction is already open on the queue's database, and {name!r} cannot be "
                "stored in it; call it outside the transaction, or make all of that one atomic step"
            )
        if error := self._aborted or self._journal.lost_write():
            raise error
        if self._has_ended and not outer:
            raise LeaseLost(f"the handler of task {self._job.id} has ended, so {full!r} is not started")
        # The handler has acted on how those waits ended, so their records must stay.
        if kind in ("step", "read", "select"):
            self._timed_out = self._undecodable_signals = ()
        if task:
            self._has_coroutines = True
        # A task group answers a suspension by cancelling the other waits.
        if log.in_flight and not self._suspended:
            log.note_cancellations(outer)
            self._journal.repeats.has_branches |= outer is None
        try:
            return log.open(full, outer, task)
        except Diverged as error:
            raise self._abort(error) from None

    def _end_returned(self, call: Call) -> None:
        self._failure_log.returned(call)
        self._journal.repeats.returned(call)

    def _skipped(self, step: str, task: asyncio.Task[Any] | None) -> None:
        """This takes the place of `_end_returned` for a stored step that needed no `Call`."""
        self._failure_log.skipped(step)
        self._journal.repeats.skipped(step)

    def _end_raised(self, call: Call, error: BaseException) -> None:
        if isinstance(error, Diverged | TooManySteps):
            self._abort(error)
        self._failure_log.raised(call, error, record=self._is_own_failure(call, error))
        if not (self._suspended or isinstance(error, Suspend)):
            self._journal.repeats.ended(call)

    def _store_reached(self, calls: Collection[Call]) -> None:
        """Store a checkpoint at these calls, in place of any earlier one of its kind."""
        write = self._journal.new_write()
        write.forget.append(REACHED)
        write.steps.append(NewStep(REACHED, encode_reached(calls)))
        self._checkpoint(None, write)
        self._journal.writer.post(write)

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
        if ended_by_dibs or isinstance(error, EndRun | GeneratorExit):
            return False
        if call.is_being_cancelled:
            return not self._suspended
        # A wait's timeout is already stored in the signal's place.
        return call.name.startswith("step:")

    def _store_failures(self) -> None:
        """Store the failures that the handler has carried on from. Each call does this before it begins."""
        if part := self._post_failures():
            self._journal.writer.wait(part)
            self._journal.checked(part)

    async def _astore_failures(self) -> None:
        if part := self._post_failures():
            await self._journal.await_checked(part)

    def _post_failures(self) -> PendingWrite | None:
        log = self._failure_log
        return log.post() if log.has_unstored and not self._is_told_to_stop() else None

    async def _awaiting_store(self, answer: Awaitable[T]) -> T:
        """Await a write or the check of a wait, and let the other branches know that this one will go on."""
        self._store_awaits += 1
        try:
            return await answer
        finally:
            self._store_awaits -= 1

    async def _await_write(self, part: PendingWrite) -> None:
        if cancellation := await self._awaiting_store(part.owner.shared.await_done(part)):
            raise cancellation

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
        raise asyncio.CancelledError if self._has_ended else failures.never_cancelled(call, allowed)
