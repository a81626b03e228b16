"""One attempt, from the claimed job to its outcome. Nothing that a handler does gets past it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from dibs import codec, drafts, options, policy
from dibs.app.context import Context
from dibs.app.control import Fatal, Retry, Snooze, Suspend, Unstorable
from dibs.client.claims import unreadable
from dibs.client.reading import results_of
from dibs.client.results import handler_context
from dibs.errors import InvalidTask, StoreUnavailable, TaskFailed
from dibs.model import TaskError
from dibs.records import SECOND, Outcome, Status
from dibs.worker.stops import Stop, stopped

log = logging.getLogger("dibs.worker")


class Attempt(Context):
    """The context that a handler sees, with the worker's side of it."""

    _deadline: float | None = None
    _task: asyncio.Task[Any] | None = None  # while the coroutine may be cancelled

    def _run(self) -> Outcome:
        handler_context.set(self)
        arguments = self._prepare()
        if isinstance(arguments, Outcome):
            return arguments
        handler, value = self._handler, None
        try:
            if handler._app._middleware:
                with self._middleware():
                    value = handler._function(**arguments)
            else:
                value = handler._function(**arguments)
        except BaseException as error:
            return self._raised(error)
        return self._returned(value)

    async def _arun(self) -> Outcome:
        handler_context.set(self)
        arguments = await asyncio.to_thread(self._prepare, True) if self._job.after else self._prepare()
        if isinstance(arguments, Outcome):
            return arguments
        handler, value = self._handler, None
        self._task = asyncio.current_task()
        try:
            if self._stop is not None:  # told while the arguments were fetched, when nothing could cancel it
                return policy.unstarted(self._job)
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
        self._over = True
        if self._stepping:
            await self._outlast_steps()
        if self._stop is not None:
            # Cancelling a coroutine does not stop the threads that it was waiting for.
            while any(not thread.done() for thread in self._threads):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.01)
        return outcome

    async def _outlast_steps(self) -> None:
        """When one coroutine raises, `asyncio.gather` lets the others run on. No retry may overlap them."""
        told = False
        while self._stepping:
            if self._stop is not None and not told:
                told = True
                for task in filter(None, self._stepping):
                    task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    @contextlib.contextmanager
    def _middleware(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for around in self._handler._app._middleware:
                stack.enter_context(around(self))
            yield

    def _prepare(self, prefetch: bool = False) -> dict[str, Any] | Outcome:
        """The handler's arguments, or else why it is not to start."""
        handler, job = self._handler, self._job
        try:
            payload = job.payload
            if job.spec and drafts.read_spec(job.spec).outputs:
                payload = codec.fill_outputs(payload, results_of(handler._app._link, job.after))
            arguments = handler._signature.decode(handler._app, payload)
            if job.bare and handler._plan.limit:
                given = {**handler._signature.defaults, **codec.decode(payload)}
                return policy.unstarted(job, limits=options.rules(handler._plan.limit, job.cost, given))
        except InvalidTask as error:
            return policy.buried(job, TaskError("InvalidTask", str(error)))
        except StoreUnavailable:
            return policy.unstarted(job, SECOND)
        except Exception as error:
            return policy.buried(job, unreadable(error))
        if prefetch:
            # So that reading `ctx.results` does not block the loop. If this fails, so will that.
            with contextlib.suppress(Exception):
                _ = self.results
        return arguments if self._stop is None else policy.unstarted(job)

    def _why_stopped(self) -> str | None:
        # A handler that held the GIL or the loop has kept its own alarm from ringing.
        if self._stop is None and self._deadline is not None and time.monotonic() >= self._deadline:
            self._stop = Stop.TIMEOUT
        return self._stop or (Stop.LOST if self._refused else None)

    def _returned(self, value: Any) -> Outcome:
        handler, job = self._handler, self._job
        if why := self._why_stopped():
            return stopped(job, handler._plan, why)
        if self._suspended:  # it was swallowed, as by `asyncio.gather(return_exceptions=True)`
            return self._raised(self._suspended[0])
        shape = handler._signature.result
        try:
            data = shape.encode(value, handler._result_label, handler._app._link.max_result)
        except BaseException as error:
            # Its effects have happened, and another attempt would only repeat them.
            return policy.buried(job, codec.describe(error))
        return policy.completed(job.id, job.token, data)

    def _raised(self, raised: BaseException) -> Outcome:
        job, plan = self._job, self._handler._plan
        if why := self._why_stopped():
            return stopped(job, plan, why)
        error = _decisive(raised)
        if isinstance(error, Suspend):
            return policy.suspended(job, error.status, error.awaits, error.delay)
        if isinstance(error, Snooze):
            return policy.released(job.id, job.token, error._delay, self._limit_key(error.hold))
        described = codec.describe(_without_own_frames(error))
        if isinstance(error, Fatal | Unstorable) or not self._may_retry(error):
            outcome = policy.buried(job, described)
        else:
            backoff = drafts.spec_or_default(job.spec).backoff_or(plan.backoff)
            delay = error._delay if isinstance(error, Retry) else None
            outcome = policy.failed(job, described, backoff, delay)
        outcome.forget = self._misfits
        if outcome.status is Status.DEAD_LETTER:
            causes = _causes(raised)
            if any(isinstance(cause, TimeoutError) for cause in causes):
                outcome.forget += self._timed_out  # so that a replay waits again
            failed = (cause.task.id for cause in causes if isinstance(cause, TaskFailed))
            outcome.stopped_by = next((task_id for task_id in failed if task_id in self._gathered), None)
        return outcome

    def _limit_key(self, hold: str | None) -> str | None:
        """A limit may be named as it was declared, with its `{argument}` still to fill."""
        if hold is not None and any(limit.key == hold for limit in self._handler._plan.limit or ()):
            with contextlib.suppress(InvalidTask):
                given = {**self._handler._signature.defaults, **codec.decode(self._job.payload)}
                return options.fill("hold", hold, given)
        return hold

    def _may_retry(self, error: BaseException) -> bool:
        rule = self._handler._retry_on
        if rule is None or isinstance(error, Retry):
            return True
        try:
            return isinstance(error, rule) if isinstance(rule, type | tuple) else bool(rule(error))
        except BaseException:
            log.exception("retry_on of %r raised, so the task is retried as usual", self.name)
            return True


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def _causes(error: BaseException) -> list[BaseException]:
    """The error, the members of its groups, and all that they were raised from."""
    found: dict[int, BaseException] = {}
    todo = [error]
    for one in todo:
        if id(one) not in found:
            found[id(one)] = one
            todo += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
            todo += [cause for cause in (one.__cause__, one.__context__) if cause is not None]
    return list(found.values())


def _decisive(error: BaseException) -> BaseException:
    """Of a group, the member that says how the attempt ends; the group itself if it holds a real failure."""
    leaves = _leaves(error)
    if fatal := [leaf for leaf in leaves if isinstance(leaf, Fatal | Unstorable)]:
        return fatal[0]
    failures = [leaf for leaf in leaves if not isinstance(leaf, Suspend | Snooze)]
    if not failures:
        return next((leaf for leaf in leaves if isinstance(leaf, Snooze)), leaves[0])
    return failures[0] if all(isinstance(leaf, Retry | TaskFailed) for leaf in failures) else error


def _without_own_frames(error: BaseException) -> BaseException:
    trace = error.__traceback__
    if trace and trace.tb_next and trace.tb_frame.f_code.co_filename == __file__:
        BaseException.with_traceback(error, trace.tb_next)
    return error
