"""A Django task as a dibs handler: its context, its signals and its database connections."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections, reset_queries
from django.utils import timezone

import dibs
from dibs.client import admin
from dibs.contrib.django import results
from dibs.contrib.django.interface import base, normalize_json, signals

if TYPE_CHECKING:
    from dibs.contrib.django.backend import DibsBackend


def handler_for(backend: DibsBackend, task: Any) -> Callable[..., Any]:
    def run(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006 (never changed)
        with _fresh_connections():
            call = _Call(backend, task)
            try:
                value = task.func(*call.leading_args, *args, **kwargs)
            except BaseException as error:
                call.raised(error)
                raise
            return call.returned(value)

    async def arun(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        # As for an ASGI request: the task's ORM calls get a thread, and so connections, of their own.
        async with ThreadSensitiveContext():
            try:
                call = await sync_to_async(_Call)(backend, task)
                try:
                    value = await task.func(*call.leading_args, *args, **kwargs)
                except BaseException as error:
                    await sync_to_async(call.raised)(error)
                    raise
                return await sync_to_async(call.returned)(value)
            finally:
                await sync_to_async(connections.close_all)()

    handler = arun if inspect.iscoroutinefunction(task.func) else run
    handler.__doc__ = task.func.__doc__
    return handler


@contextlib.contextmanager
def _fresh_connections() -> Iterator[None]:
    """Close stale connections, as Django does around a request. One in a test's transaction stays."""
    in_transaction = {one.alias for one in connections.all(initialized_only=True) if one.in_atomic_block}

    def close_stale() -> None:
        for one in connections.all(initialized_only=True):
            if one.alias in in_transaction:
                continue
            if one.in_atomic_block:
                # The task left a transaction open, and the next task on this thread must not run in it.
                one.close()
                del connections[one.alias]
            else:
                one.close_if_unusable_or_obsolete()

    reset_queries()
    close_stale()
    try:
        yield
    finally:
        close_stale()


class _Call:
    """One attempt, from `task_started` to `task_finished`."""

    def __init__(self, backend: DibsBackend, task: Any) -> None:
        self._ctx, self._sender, self._app = dibs.context(), type(backend), backend.dibs_app
        try:
            self._result = results.stored(task, backend.alias, *self._history())
        except dibs.StoreUnavailable:
            raise dibs.Snooze(1) from None  # The task has not started, so it uses no attempt.
        self._retry_on = getattr(task, "retry_on", None)
        self.leading_args = [base.TaskContext(task_result=self._result)] if task.takes_context else []
        signals.task_started.send_robust(self._sender, task_result=self._result)

    def _history(self) -> tuple[dibs.Task, list[dibs.Attempt]]:
        if self._ctx.attempt > 1:
            found = self._app.client.inspect(self._ctx.id)
            return found.task, found.attempts
        task = self._app.client.get(self._ctx.id)
        started_at = task.started_at or task.created_at
        first = dibs.Attempt(
            number=1, worker=task.worker or "", started_at=started_at, ended_at=None, outcome="running"
        )
        return task, [first]

    def returned(self, value: Any) -> Any:
        try:
            value = normalize_json(value)
            admin.check_result(self._app.client, value)
        except (TypeError, ValueError, RecursionError) as error:
            # Its effects have happened, and another attempt would only repeat them.
            fatal = dibs.Fatal(f"the return value of {self._ctx.name!r} cannot be stored: {error}")
            self.raised(fatal)
            raise fatal from error
        self._finish("SUCCESSFUL", _return_value=value)
        return value

    def raised(self, error: BaseException) -> None:
        # These exceptions suspend the task or stop it from outside, and the worker decides what follows.
        if not isinstance(error, Exception) or isinstance(error, dibs.Snooze):
            return
        unwanted = self._retry_on is not None and not isinstance(error, (dibs.Retry, self._retry_on))
        if unwanted or isinstance(error, dibs.Fatal) or self._ctx.attempt >= self._ctx.max_attempts:
            errors = [*self._result.errors, results.error_of(admin.describe_error(error))]
            trace = error.__traceback__
            try:
                raise error  # Receivers read sys.exc_info(), and this may be another thread.
            except Exception:
                error.__traceback__ = trace
                self._finish("FAILED", errors=errors)

    def _finish(self, status: str, **fields: Any) -> None:
        if self._ctx.cancelled:
            return  # This outcome will not be recorded.
        results.amend(
            self._result, status=base.TaskResultStatus(status), finished_at=timezone.now(), **fields
        )
        signals.task_finished.send_robust(self._sender, task_result=self._result)
