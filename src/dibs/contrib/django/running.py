"""A Django task as a dibs handler: its options, its context and its signals."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.utils import timezone

import dibs
from dibs.app import introspection
from dibs.client import admin
from dibs.contrib.django import declared, results
from dibs.contrib.django.framework import Django
from dibs.contrib.django.interface import Task, base, signals, tasks
from dibs.errors import shown

# These say something of one enqueue, so a task that was enqueued by name does not take them from its handler.
_OF_ONE_ENQUEUE = ("key", "run_at", "connection")

_Failure = dibs.Failure | None

_registering = threading.RLock()


def options_of(framework: Django, task: Any) -> dict[str, Any]:
    """Return the task's options as dibs takes them, with the backend's defaults."""
    own = {name: value for name in declared.OPTIONS if (value := getattr(task, name, None)) is not None}
    if isinstance(hook := own.get("on_failure"), Task):
        own["on_failure"] = handler_of(framework, hook)
    if (run_at := task.run_after) is not None:
        own["run_at"] = timezone.make_aware(run_at) if timezone.is_naive(run_at) else run_at
    return {**framework.config.defaults, **own, "queue": task.queue_name, "priority": int(task.priority)}


def register(framework: Django, task: Any) -> dibs.Handler[Any, Any, Any]:
    """Return the handler of the task's name, which is first added to the app if it has none."""
    task, app = declared.remember(task), framework.app
    with _registering:
        if task.module_path not in app.handlers:
            options: Any = options_of(framework, task) | dict.fromkeys(_OF_ONE_ENQUEUE)
            isolate, retry_on = getattr(task, "isolate", False), getattr(task, "retry_on", None)
            declare = app.task(name=task.module_path, isolate=isolate, retry_on=retry_on, **options)
            declare(_function_for(framework, task))
    return app.handlers[task.module_path]


def handler_of(framework: Django, task: Any) -> dibs.Handler[Any, Any, Any]:
    """Return the task's handler, with the options that `using` has given this copy of the task."""
    return register(framework, task).using(**options_of(framework, task))


def payload_of(task: Any, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the payload for these keyword arguments. They are checked now, and not when a task runs."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise dibs.InvalidTask(f"payload: expected a dict of keyword arguments, got {shown(kwargs)}")
    try:
        inspect.signature(task.func).bind(*[None] * task.takes_context, **(kwargs or {}))
        return {"args": [], "kwargs": results.to_json(kwargs or {})}
    except (TypeError, ValueError) as error:
        raise dibs.InvalidTask(f"payload: it does not fit {task.module_path!r}: {error}") from None


def _function_for(framework: Django, task: Any) -> Callable[..., Any]:
    def run(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006 (never changed)
        call = _Call(framework, task)
        try:
            value = task.func(*call.leading_args, *args, **kwargs)
        except BaseException as error:
            call.raised(error)
            raise
        return call.returned(value)

    async def arun(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        call = await sync_to_async(_Call)(framework, task)
        try:
            value = await task.func(*call.leading_args, *args, **kwargs)
        except BaseException as error:
            await sync_to_async(call.raised)(error)
            raise
        return await sync_to_async(call.returned)(value)

    # A store enqueues an `on_failure` task by itself, with the payload {"failure": ...}.
    def run_hook(args: list[Any] = [], kwargs: dict[str, Any] = {}, failure: _Failure = None) -> Any:  # noqa: B006
        return run(args, {**kwargs, "failure": failure} if failure else kwargs)

    async def arun_hook(args: list[Any] = [], kwargs: dict[str, Any] = {}, failure: _Failure = None) -> Any:  # noqa: B006
        return await arun(args, {**kwargs, "failure": failure} if failure else kwargs)

    is_async = inspect.iscoroutinefunction(task.func)
    function: Callable[..., Any] = arun if is_async else run
    if "failure" in inspect.signature(task.func).parameters:
        function = arun_hook if is_async else run_hook
    function.__doc__ = task.func.__doc__
    return function


class _Call:
    """One attempt, from `task_started` to `task_finished`."""

    def __init__(self, framework: Django, task: Any) -> None:
        self._ctx, self._app = dibs.context(), framework.app
        self._sender = type(tasks.task_backends[framework.alias])
        try:
            self._result = results.stored(task, framework.alias, *self._history())
        except dibs.StoreUnavailable:
            raise dibs.Snooze(1) from None  # The task has not started, so it uses no attempt.
        self._may_retry = introspection.retry_predicate(getattr(task, "retry_on", None))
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
            value = results.to_json(value)
            admin.check_result(self._app.client, value)
        except (TypeError, ValueError, RecursionError) as error:
            # Its effects have happened, and another attempt would only repeat them.
            fatal = dibs.Fatal(f"the return value of {self._ctx.name!r} cannot be stored: {error}")
            self.raised(fatal)
            raise fatal from error
        self._finish("SUCCESSFUL", _return_value=value)
        return value

    def raised(self, error: BaseException) -> None:
        if introspection.is_suspension(error):
            return
        is_fatal = BaseExceptionGroup("", [error]).subgroup(dibs.Fatal) is not None
        if is_fatal or not self._may_retry(error) or self._ctx.attempt >= self._ctx.max_attempts:
            errors = [*self._result.errors, results.error_of(admin.describe_error(error))]
            trace = error.__traceback__
            try:
                raise error  # Receivers read sys.exc_info(), and this may be another thread.
            except BaseException:
                error.__traceback__ = trace
                self._finish("FAILED", errors=errors)

    def _finish(self, status: str, **fields: Any) -> None:
        if self._ctx.cancelled:
            return  # This outcome will not be recorded.
        results.amend(
            self._result, status=base.TaskResultStatus(status), finished_at=timezone.now(), **fields
        )
        signals.task_finished.send_robust(self._sender, task_result=self._result)
