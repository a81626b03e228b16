"""The pool's side: running one Celery task as a dibs handler, through Celery's own tracer."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any, NoReturn

from celery import signals, states
from celery.app import trace
from celery.app.task import Context as Request
from celery.exceptions import Reject, Retry
from celery.result import denied_join_result
from celery.worker.request import Request as WorkerRequest

import dibs
from dibs.app.introspection import is_suspension, retry_predicate, stored_steps
from dibs.contrib.celery import deaths, endings, interrupts, messages, options, sending
from dibs.contrib.celery.current import DONE, FAILED, RETRY, Run, current_run
from dibs.contrib.celery.messages import Message
from dibs.contrib.celery.values import pack

# dibs asks whether to retry an error only once the handler has raised it.
_retries_error: ContextVar[bool] = ContextVar("dibs_celery_retries_error", default=False)


def retries_error(_: BaseException) -> bool:
    """The `retry_on` of every Celery task."""
    return _retries_error.get()


class TaskRunner:
    """Runs the messages of one Celery task."""

    def __init__(self, app: Any, task: Any) -> None:
        self._app = app
        self._task = task
        given = options.own(task)
        self._dibs_retries = "max_attempts" in given
        self._is_retryable = retry_predicate(given.get("retry_on"))
        self._tracer: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def run(self, /, **payload: Any) -> Any:
        """Run the message, and return Celery's record of its result."""
        app, ctx = self._app, dibs.context()
        _retries_error.set(False)
        app.set_current()
        steps = stored_steps(ctx)
        if DONE in steps:  # The last run ended, and only its outcome was lost.
            return ctx.step(DONE, _stored)
        retries = [name for name in steps if name.startswith(RETRY)]
        changes = ctx.step(retries[-1], _stored) if retries else {}
        message = messages.read(app, ctx.id, ctx.name, ctx.queue, payload | changes)
        message.redelivered |= ctx.attempt > 1
        with Run(app, ctx, message) as run:
            request = message.request(app.hostname)
            if signals.task_received.receivers:
                signals.task_received.send(sender=app.worker_view, request=self._received(message, request))
            if reason := self._why_revoked(message, bool(steps)):
                self._revoke(run, request, reason)
                return None
            if ctx.attempt > 1:
                self._after_lost_attempt(run, request)
            try:
                info = self._trace(message, request)
            except dibs.Continue as asked:
                if asked.payload is None:
                    raise
                kwargs = pack(dict(asked.payload), self._task.serializer)
                raise dibs.Continue(payload | {"args": [], "kwargs": kwargs}) from None
            if isinstance(info, _Ending) and info.is_for_dibs:
                raise info.retval
            run.is_ending = True
            state, error = (info.state, info.retval) if info else (states.SUCCESS, None)
            if isinstance(error, Reject):
                if error.requeue and self._task.acks_late:
                    message.redelivered = True
                    self._run_again(run, message, payload, len(retries), error)
                deaths.report(self._task, request, error, call_hooks=False)
                state = states.FAILURE
            if run.retry:
                again, given = run.retry
                if state == states.RETRY and not given and _starts_alike(again, message):
                    self._run_again(run, again, payload, len(retries), error)
                sending.send(app, again, given)
            if error is not None and state == states.FAILURE:
                self._store_failure(run, error)
                raise error
            if run.held:
                run.store(DONE, run.meta)
            return run.meta

    def _trace(self, message: Message, request: dict[str, Any]) -> Any:
        """Have Celery call the task, with its hooks and signals. Returns how it ended, unless in success."""
        tracer = self._tracer or self._build_tracer()
        # Celery's flag is for the whole process, so it is left alone where other threads may wait.
        alone = threading.current_thread() is threading.main_thread()
        with denied_join_result() if alone else contextlib.nullcontext():
            try:
                return tracer(message.id, message.args, message.kwargs, request).info
            except Reject as error:  # A hook raised it.
                return trace.TraceInfo(states.REJECTED, error)

    def _build_tracer(self) -> Callable[..., Any]:
        with self._lock:
            if self._tracer is None:
                app, task = self._app, self._task
                _watch_calls(app, task)
                ending = functools.partial(_Ending, self._is_left_to_dibs)
                self._tracer = trace.build_tracer(
                    task.name, task, app.loader, app.hostname, Info=ending, app=app
                )
            return self._tracer

    def _is_left_to_dibs(self, error: BaseException) -> bool:
        """Whether the error asks dibs for something, or dibs is to retry it, so that Celery must not act."""
        run = current_run(self._app)
        assert run and run.message
        if is_suspension(error):
            return True
        asked = self._dibs_retries or run.message.dibs_retries or isinstance(error, dibs.Retry)
        has_attempts = run.ctx.attempt < run.ctx.max_attempts and not isinstance(error, dibs.Fatal)
        _retries_error.set(asked and has_attempts and self._is_retryable(error))
        return _retries_error.get()

    def _received(self, message: Message, request: dict[str, Any]) -> Any:
        body = message.args, message.kwargs, message.canvas
        delivery = SimpleNamespace(
            payload=body, delivery_info=request["delivery_info"], properties=message.properties
        )
        return WorkerRequest(
            delivery, app=self._app, task=self._task, headers=request, body=body, decoded=True
        )

    def _why_revoked(self, message: Message, has_run: bool) -> str | None:
        """A plain task is revoked by cancelling it, so only the others cost a read here."""
        notes, headers = self._app.notes, message.headers
        if (expires := headers.get("expires")) and options.moment(self._app, expires) < datetime.now(UTC):
            return "expired"
        if (message.was_frozen or message.redelivered or has_run) and notes.is_revoked(message.id):
            return "revoked"
        return "revoked" if notes.has_revoked_stamp(headers.get("stamps") or {}) else None

    def _revoke(self, run: Run, request: dict[str, Any], reason: str) -> None:
        run.is_ending = True
        deaths.report_revoked(self._task, request, reason)
        if run.held:
            run.store(f"celery:revoked:{run.ctx.fence}")
        self._app.dibs.client.cancel(run.ctx.id, reason)

    def _after_lost_attempt(self, run: Run, request: dict[str, Any]) -> None:
        """Tell the task's hooks if its last attempt ended where they could not see it."""
        assert run.message
        ended = [one for one in self._app.dibs.client.inspect(run.ctx.id).attempts if one.ended_at]
        # The last claim may have ended in a retry or a wait, after the one that told of the crash.
        error = ended[-1].error if ended and ended[-1].outcome in ("crashed", "lost", "failed") else None
        if error is None or error.traceback is not None:
            return
        exception = endings.as_exception(error)
        acks = getattr(self._task, "acks_on_timeout", self._task.acks_on_failure_or_timeout)
        if endings.is_timeout(error) and acks and not (self._dibs_retries or run.message.dibs_retries):
            run.is_ending = True
            deaths.report(self._task, request, exception)
            self._store_failure(run, exception)
            raise exception
        deaths.call_failure_hooks(self._task, Request(request), exception)

    def _store_failure(self, run: Run, error: BaseException) -> None:
        if run.meta is None:  # Its results are ignored, but a dead letter still says what went wrong.
            assert run.message
            self._app.backend.store_result(run.message.id, error, states.FAILURE)
        run.store(f"{FAILED}{run.ctx.fence}", run.meta)

    def _run_again(
        self, run: Run, again: Message, payload: dict[str, Any], count: int, cause: BaseException | None
    ) -> NoReturn:
        """Retry as the same dibs task, which keeps its steps, its history and its place in any line."""
        changes = {key: value for key, value in again.payload().items() if value != payload.get(key)}
        if "celery" not in payload:
            changes = again.payload()
        eta = again.headers.get("eta")
        delay = max((options.moment(self._app, eta) - datetime.now(UTC)).total_seconds(), 0) if eta else 0
        run.ctx.log(str(cause), "warning")
        run.store(f"{RETRY}{count + 1}", changes)
        # Naming the original error has dibs try a step that raised it again.
        raise dibs.Snooze(delay) from getattr(cause, "exc", None) or getattr(cause, "__context__", None)


class _Ending(trace.TraceInfo):
    """What Celery's tracer does with an exception."""

    state: str
    is_for_dibs = False

    def __init__(self, is_left_to_dibs: Callable[[BaseException], bool], state: str, retval: Any) -> None:
        super().__init__(state, retval)
        self._is_left_to_dibs = is_left_to_dibs

    def handle_error_state(self, task: Any, *args: Any, **kwargs: Any) -> Any:
        run = current_run(task.app)
        if run:
            run.is_ending = True
            run.drop_held()  # If its result could not be stored, what was to follow must not start.
        if self.state == states.FAILURE and self._is_left_to_dibs(self.retval):
            self.state, self.is_for_dibs = states.RETRY, True
            return None
        try:
            return super().handle_error_state(task, *args, **kwargs)
        except Retry:
            return None  # `on_failure` has called `retry`, which has passed its message to the run.
        except dibs.StoreUnavailable:
            raise
        except Exception:
            # The tracer would call the hook again with this error, and the task's own would be lost.
            deaths.log.exception("a hook of %s raised", task.name)
            return None

    def _log_error(self, *_: object) -> None:
        """Log nothing, since the worker logs each failure with its traceback."""


def _watch_calls(app: Any, task: Any) -> None:
    """Have the task's class say when its function begins and ends, which none of Celery's hooks does."""
    base: Any = type(task)
    has_own_call = trace.task_has_custom(task, "__call__")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = current_run(app)
        if not (run and run.message and run.is_for(self.request.id)) or run.has_begun:
            return base.__call__(self, *args, **kwargs)
        run.has_begun = True
        soft_limit = (run.message.headers.get("timelimit") or [None, None])[1] or self.soft_time_limit
        try:
            with interrupts.watching(run.ctx, soft_limit):
                return base.__call__(self, *args, **kwargs) if has_own_call else self.run(*args, **kwargs)
        finally:
            run.is_ending = True

    def on_replace(self: Any, signature: Any) -> Any:
        if (run := current_run(app)) and run.is_for(self.request.id):
            run.is_ending = True
        return base.on_replace(self, signature)

    members = {"__call__": call, "on_replace": on_replace, "__module__": base.__module__}
    task.__class__ = type(base)(base.__name__, (base,), members | {"__doc__": base.__doc__})


def _starts_alike(one: Message, other: Message) -> bool:
    """Whether the two have the same values for all that a running dibs task cannot change."""

    def fixed(message: Message) -> tuple[Any, ...]:
        hard_limit = (message.headers.get("timelimit") or [None])[0]
        return message.queue, message.properties.get("priority") or 0, hard_limit

    return fixed(one) == fixed(other)


def _stored() -> Any:
    raise AssertionError("this step is stored, so its function is never called")
