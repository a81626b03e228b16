"""One run of a handler, from the claimed job to its outcome. Whatever it raises becomes an outcome.

`_execute` calls the handler, or `_aexecute` if it is a coroutine. `_returned` and `_raised` judge how it
ended. An ordinary exception goes on to `_failed`, which chooses a retry or a dead letter by `core/retry.py`.
The outcome is only a value: `engine.py` sends it to the store.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from dibs.app import causes
from dibs.app.context import Context
from dibs.app.control import Continue, Diverged, EndRun, Fatal, GiveBack, Retry, Snooze, Suspend, Unstorable
from dibs.app.observers import StackFrame, observers
from dibs.app.retry_on import may_retry
from dibs.client.claims import unreadable
from dibs.client.results import handler_context
from dibs.client.threads import run_in_thread
from dibs.client.writer import TaskWriter
from dibs.core import codec, options, retry, templates
from dibs.core.exchange import Outcome
from dibs.core.model import TaskError
from dibs.core.records import SECOND, Kind, Record, Status
from dibs.core.task_spec import spec_or_default
from dibs.errors import ConfigError, InvalidState, InvalidTask, MessagesExpired, StoreUnavailable, TaskFailed
from dibs.worker import continuing
from dibs.worker.shared_parents import SharedParents
from dibs.worker.stops import Stop, stopped

log = logging.getLogger("dibs.worker")


class HandlerRun(Context):
    """The context that a handler sees, plus the worker's methods to run it and judge how it ended."""

    _deadline: float | None = None
    _threads: tuple[Any, ...] = ()  # futures of the threads that a coroutine has started
    _shared_parents: SharedParents | None = None
    # These two are kept only for observers.
    _exception: BaseException | None = None  # what made the attempt fail
    _stack: tuple[StackFrame, ...] = ()  # where the handler was when it timed out

    def _execute(self) -> Outcome:
        handler_context.set(self)
        self._thread = threading.get_ident()
        arguments = self._prepare()
        if isinstance(arguments, Outcome):
            return arguments
        handler, value = self._handler, None
        try:
            if handler._app._middleware:
                with self._middleware():
                    value = self._finish_awaitable(handler._function(**arguments))
            elif (value := handler._function(**arguments)) is not None:
                value = self._finish_awaitable(value)
        except BaseException as error:
            outcome = self._raised(error)
        else:
            outcome = self._returned(value)
        for writer in self._unfinished_writers(outcome):
            writer.flush()
        return self._after_writes(outcome) if self._journal_is_open else outcome

    def _finish_awaitable(self, value: Any) -> Any:
        """A decorator can hide that its handler is a coroutine function. Run such a coroutine here."""
        if not hasattr(type(value), "__await__"):
            return value

        async def run() -> Any:
            task = asyncio.ensure_future(value)
            try:
                # The runner cancels only the coroutines on its own loop.
                while not (await asyncio.wait([task], timeout=0.05))[0] and self._stop is None:
                    pass
                task.cancel()
                return await task
            finally:
                await self._wait_for_steps()

        return asyncio.run(run())

    async def _aexecute(self) -> Outcome:
        handler_context.set(self)
        job = self._job
        arguments = await self._aprepare() if job.after or job.has_steps else self._prepare()
        if isinstance(arguments, Outcome):
            return arguments
        handler, value = self._handler, None
        self._task = asyncio.current_task()
        try:
            if self._stop is not None:  # The stop came while the arguments were being fetched.
                return retry.unstarted(self._job)
            if handler._app._middleware:
                with self._middleware():
                    value = await handler._function(**arguments)
            else:
                value = await handler._function(**arguments)
        except BaseException as error:
            outcome = self._raised(error)
        else:
            outcome = self._returned(value)
        finally:
            self._task = None
        self._has_ended = True
        if self._journal_is_open and (self._failure_log.running or self._failure_log.has_unstored):
            await self._wait_for_steps()
        if self._stop is not None:
            # Cancelling a coroutine does not stop the threads that it was waiting for.
            while any(not thread.done() for thread in self._threads):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.01)
        for writer in self._unfinished_writers(outcome):
            if writer.last:
                await writer.aflush()
        return self._after_writes(outcome) if self._journal_is_open else outcome

    def _unfinished_writers(self, outcome: Outcome) -> Sequence[TaskWriter]:
        """Return the writers to wait for. The outcome ends the claim, so it must not overtake a write."""
        if not self._journal_is_open:
            return ()
        self._run_ending(outcome)
        return (self._journal.writer,)

    def _after_writes(self, outcome: Outcome) -> Outcome:
        """Return the outcome, unless it counts on a write that was given up after the handler had ended."""
        journal = self._journal
        # The run is over, so the writer need not resend for it. Dropping the bound method also breaks a cycle
        # of references, so the run is freed at once.
        journal.writer.is_stopped = _always
        outcome.gathered = len(journal.watched)
        error = journal.writer.error
        if not error or outcome.kind not in (Kind.COMPLETED, Kind.CONTINUED, Kind.SUSPENDED):
            return outcome
        # A stop makes the writer give up, even if it comes after the handler has ended.
        if self._stop:
            return stopped(self._job, self._handler._options, self._stop)
        return retry.cut_short(self._job, _describe(error))

    async def _wait_for_steps(self) -> None:
        """When one coroutine raises, `asyncio.gather` lets the others run on. No retry may overlap them."""
        self._has_ended, cancelled = True, False
        if not self._journal_is_open:
            return
        self._failure_log.discard_unstored()
        while running := self._failure_log.running:
            if self._stop is not None and not cancelled:
                cancelled = True
                for task in {call.task for call in running.copy() if call.task}:
                    task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    @contextlib.contextmanager
    def _middleware(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for around in self._handler._app._middleware:
                stack.enter_context(around(self))
            try:
                yield
            except Continue as raised:  # The run has succeeded, so a middleware sees it end normally.
                continued = raised
            else:
                return
        raise continued

    def _prepare(self, prefetch: bool = False) -> dict[str, Any] | Outcome:
        """Return the handler's arguments, or the outcome if the handler must not start."""
        handler, job = self._handler, self._job
        try:
            if job.has_steps and not handler._bulk:
                self._open_journal()
                self._journal.load()
                self._resumed()
            payload = self._filled_payload()
            arguments = handler._signature.decode(handler._app, payload)
            if job.has_no_limits and handler._options.limit:
                # It was enqueued without its handler's limits. It goes back with them, to wait its turn.
                given = {**handler._signature.defaults, **codec.decode(payload)}
                return retry.unstarted(job, limits=options.rules(handler._options.limit, job.cost, given))
            if prefetch:  # Otherwise reading `ctx.results` would block the event loop.
                _ = self._completed_parents
        except (StoreUnavailable, ConfigError) as error:
            what = "steps or parents" if job.has_steps else "parents"
            log.warning("%s %s is given back, since its %s cannot be read: %s", job.name, job.id, what, error)
            return retry.unstarted(job, SECOND)
        except InvalidTask as error:
            return retry.dead_letter(job, TaskError("InvalidTask", str(error)))
        except Exception as error:
            return retry.dead_letter(job, unreadable(error))
        return arguments if self._stop is None else retry.unstarted(job)

    async def _aprepare(self) -> dict[str, Any] | Outcome:
        """Do `_prepare`, on a thread if it has to call the store."""
        if shared := self._shared_parents:
            await shared.aload()
            if self._stop is not None:
                return retry.unstarted(self._job)
            if shared.completed(self._job):
                return self._prepare(prefetch=True)
        return await run_in_thread(self._prepare, True, owner=self._handler._app._session)

    def _find_completed_parents(self) -> list[Record]:
        # The shared read is let go of, since it holds the results of other tasks' parents too.
        shared, self._shared_parents = self._shared_parents, None
        return (shared and shared.completed(self._job)) or super()._find_completed_parents()

    def _why_stopped(self) -> str | None:
        # The runner cannot enforce a timeout while a handler holds the GIL, so it is checked here too.
        if self._stop is None and self._deadline is not None and time.monotonic() >= self._deadline:
            self._stop = Stop.TIMEOUT
        return self._stop or (Stop.LOST if self._refused else None)

    def _returned(self, value: Any) -> Outcome:
        handler, job = self._handler, self._job
        if why := self._why_stopped():
            return stopped(job, handler._options, why)
        if self._journal_is_open and (forced := self._forced_outcome(None)):
            return forced
        if self._suspended:  # It was swallowed, as by `asyncio.gather(return_exceptions=True)`.
            return self._raised(self._suspended[0])
        shape = handler._signature.result
        try:
            data = shape.encode(value, handler._result_label, handler._app._session.max_result)
        except BaseException as error:
            # Its effects have happened, and another attempt would only repeat them.
            return retry.dead_letter(job, codec.describe(error))
        return retry.completed(job.id, job.token, data)

    def _raised(self, raised: BaseException) -> Outcome:
        """Return the outcome for an exception, which may be a failure or a request such as `Snooze`."""
        job, resolved = self._job, self._handler._options
        if why := self._why_stopped():
            return stopped(job, resolved, why)
        if self._journal_is_open and (forced := self._forced_outcome(raised)):
            return forced
        error = _deciding_error(raised)
        if isinstance(error, Continue):
            # A wait that is not over comes first, even if the handler has swallowed its suspension.
            error = self._suspended[0] if self._suspended else error
        if isinstance(error, Continue):
            return self._continued(error)
        if isinstance(error, GiveBack):
            return retry.interrupted(job)
        if isinstance(error, Suspend):
            outcome = retry.suspended(job, error.status, error.awaits, error.delay)
            outcome.wait, outcome.wanted = error.wait, error.wanted
            return outcome
        if isinstance(error, Snooze):
            outcome = retry.released(job.id, job.token, error._delay, self._limit_key(error.hold))
        else:
            outcome = self._failed(error, raised)
            outcome.forget = self._undecodable_signals
        if self._journal_is_open:
            # The steps whose failures led here must run again, instead of raising their stored errors.
            outcome.forget += self._failure_log.failures_to_forget(raised)
            if outcome.status is Status.DEAD_LETTER:
                self._prepare_replay(outcome, causes.chain(raised))
        return outcome

    def _continued(self, raised: Continue) -> Outcome:
        self._open_journal()
        signals_read = self._journal.signals_read
        try:
            return continuing.outcome(
                self._handler, self._job, raised.payload, signals_read, self._carried_over()
            )
        except (InvalidTask, InvalidState) as error:
            # Nothing has been dropped, so a replay passes the stored steps and comes here again.
            return retry.dead_letter(self._job, self._describe(error.with_traceback(raised.__traceback__)))

    def _failed(self, error: BaseException, raised: BaseException) -> Outcome:
        """Return a retry or a dead letter. `error` is `raised`, or the member of that group that decides."""
        job, described = self._job, self._describe(error)
        if observers:
            self._exception = error
        if isinstance(error, Fatal | Unstorable | MessagesExpired) or not may_retry(
            error, self._handler._retry_on, repr(self.name)
        ):
            return retry.dead_letter(job, described)
        delay = error._delay if isinstance(error, Retry) else None
        # Suppose that ten concurrent steps failed, and the handler raised only the first error. The retry
        # meets the other nine in the store. They have been paid for, so raising one uses no further attempt.
        if self._journal_is_open and self._failure_log.comes_from_earlier_attempt(raised):
            return retry.released(job.id, job.token, delay)
        backoff = spec_or_default(job.spec).backoff_or(self._handler._options.backoff)
        return retry.failed(job, described, backoff, delay)

    def _describe(self, error: BaseException) -> TaskError:
        return _describe(error)

    def _forced_outcome(self, raised: BaseException | None) -> Outcome | None:
        """The outcome if the run diverged or lost its store, even where the handler caught that error."""
        try:
            self._failure_log.check_ending(raised)
        except Diverged as error:
            self._abort(error)
        if self._aborted:
            return retry.dead_letter(self._job, _describe(self._aborted))
        outage = self._journal.lost_write()
        if outage is None:
            return None
        failed = raised is not None and not isinstance(_deciding_error(raised), EndRun | Snooze)
        if raised is not None and failed and not causes.overlap([outage], causes.chain(raised)):
            return None
        if self._journal.outage_uses_attempt:
            return retry.cut_short(self._job, _describe(outage))
        return retry.interrupted(self._job, _describe(outage), SECOND)

    def _prepare_replay(self, outcome: Outcome, chain: list[BaseException]) -> None:
        """If the task died of a wait, a replay waits again, and the replay of a failed task revives it."""
        if any(isinstance(error, TimeoutError) for error in chain):
            outcome.forget += self._timed_out
        for error in chain:
            if (
                isinstance(error, TaskFailed)
                and getattr(error, "task", None)
                and error.task.id in self._gathered
            ):
                outcome.stopped_by = error.task.id
                outcome.forget += self._failure_log.failures_to_forget(error)
                return

    def _limit_key(self, hold: str | None) -> str | None:
        """A limit may be named as it was declared, with its `{argument}` still to fill."""
        declared = (limit.key for limit in self._handler._options.limit or ())
        if hold is not None and (hold in self._step_limit_keys or hold in declared):
            with contextlib.suppress(InvalidTask):
                return templates.fill("hold", hold, self._json_arguments())
        return hold


def _always() -> bool:
    return True


def _describe(error: BaseException) -> TaskError:
    """The error, with the real reason added where its own message would not give one."""
    described = codec.describe(_without_own_frames(error))
    if isinstance(error, BaseExceptionGroup):
        reasons = [leaf for leaf in causes.leaves(error) if not isinstance(leaf, EndRun | Snooze)]
    elif isinstance(error, Retry) or (isinstance(error, Fatal) and not described.message):
        reason = error.__cause__ if error.__suppress_context__ else error.__context__
        reasons = causes.leaves(reason) if reason is not None else []
    else:
        reasons = []
    texts = dict.fromkeys(str(TaskError(type(one).__name__, codec.message_of(one))) for one in reasons[:100])
    added = "; ".join(text for text in list(texts)[:5] if text not in described.message)
    return replace(described, message=": ".join(filter(None, [described.message, added])))


def _deciding_error(error: BaseException) -> BaseException:
    """Of a group, the member that says how the attempt ends; the group itself if it holds a real failure."""
    leaves = causes.leaves(error)
    if fatal := [leaf for leaf in leaves if isinstance(leaf, Fatal | Unstorable)]:
        return fatal[0]
    failures = [leaf for leaf in leaves if not isinstance(leaf, EndRun | Snooze)]
    if not failures:
        return next((leaf for leaf in leaves if isinstance(leaf, Snooze)), leaves[0])
    return failures[0] if all(isinstance(leaf, Retry | TaskFailed) for leaf in failures) else error


def _without_own_frames(error: BaseException) -> BaseException:
    trace = error.__traceback__
    if trace and trace.tb_next and trace.tb_frame.f_code.co_filename == __file__:
        BaseException.with_traceback(error, trace.tb_next)
    return error
