"""What tools and integrations can learn about an app, its handlers and a running task."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from dibs.app.app import App
from dibs.app.context import Context
from dibs.app.control import EndRun, Snooze
from dibs.app.definition import RetryOn
from dibs.app.handler import Handler
from dibs.app.loading import load_app, load_object
from dibs.app.observers import FailedAttempt, Observer, StackFrame, add_observer
from dibs.app.retry_on import checked_retry_on, may_retry
from dibs.client.framework import Framework
from dibs.client.preparing import TaskTemplate
from dibs.core.options import Options
from dibs.core.task_spec import spec_or_default
from dibs.errors import InvalidTask

__all__ = [
    "SUSPENSIONS",
    "FailedAttempt",
    "HandlerDescription",
    "Observer",
    "RunningStep",
    "StackFrame",
    "add_observer",
    "enqueue_metadata",
    "framework_of",
    "is_suspension",
    "load_app",
    "load_object",
    "occurrence",
    "retry_predicate",
    "running_step",
    "set_declaration_hook",
    "stored_steps",
]

SUSPENSIONS: tuple[type[BaseException], ...] = (Snooze, EndRun)
"""The classes of the exceptions that only pause a task, for a framework that must let them through."""


class HandlerDescription:
    """What a handler takes and returns.

    Each annotation is one that msgspec can describe. An argument's is `Any` if it is missing or unusable.
    """

    def __init__(self, handler: Handler[Any, Any, Any]) -> None:
        self._handler = handler
        self._signature = signature = handler._signature
        self.arguments: dict[str, Any] = {name: shape.annotation for name, shape in signature.shapes.items()}
        """The annotation of each named argument, in order."""
        self.required: frozenset[str] = signature.required
        """The arguments that have no default."""
        self.defaults: dict[str, Any] = dict(signature.defaults)
        """The defaults that have a JSON form, as a payload would hold them."""
        self.takes_others: bool = signature.others is not None
        """Whether it has `**kwargs`."""
        self.others: Any = signature.others.annotation if signature.others else Any
        """The annotation of `**kwargs`."""

    @property
    def result(self) -> Any:
        """The annotation of its result. Raises `InvalidTask` if that has no JSON form."""
        return self._signature.result.annotation

    def template(self) -> TaskTemplate:
        """Return its name and options as a `dibs.client.admin.TaskTemplate`."""
        template = TaskTemplate(self._handler.name)
        template._options = self._handler._options
        template._defaults = self.defaults
        return template

    def check_result(self, result: Any) -> None:
        """Raise `InvalidTask` unless this JSON value fits the annotation by which waiters will decode it."""
        try:
            self._signature.result.decode(msgspec.json.encode(result))
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            name = self._handler.name
            raise InvalidTask(f"result of {name!r} does not fit its annotation: {error}") from None


def enqueue_metadata(ctx: Context) -> dict[str, str]:
    """Return what the hooks of `dibs.client.admin.add_enqueue_hook` stored with the running task.

    It may hold other keys too, which dibs itself uses.
    """
    return dict(spec_or_default(ctx._job.spec).meta)


def framework_of(ctx: Context) -> Framework | None:
    """Return what `dibs.client.admin.set_framework` was given for the running handler's app."""
    return ctx._handler._app._session.framework


def set_declaration_hook(
    app: App, hook: Callable[[Any, str | None, Options], tuple[str | None, Options]]
) -> None:
    """Call `hook(function, name, options)` as each handler is declared, for the name and options to use."""
    app._declaration_hook = hook


def is_suspension(raised: BaseException) -> bool:
    """Return whether an exception that a middleware sees only pauses the task, as a snooze or a wait does.

    An exception group is a suspension if all of its members are.
    """
    if isinstance(raised, BaseExceptionGroup):
        return all(map(is_suspension, raised.exceptions))
    return isinstance(raised, SUSPENSIONS)


def retry_predicate(retry_on: RetryOn | None) -> Callable[[BaseException], bool]:
    """Return the test that dibs applies to an error for this option. Raises `InvalidTask` if it is bad."""
    rule = checked_retry_on(retry_on)
    return lambda error: may_retry(error, rule, "a step")


class RunningStep(NamedTuple):
    """A step whose function is being called."""

    name: str
    """The name that the handler gave it."""
    tries: int
    """The number of this try, counted from 1, of those that the step's `max_attempts` allows."""


def running_step(ctx: Context) -> RunningStep | None:
    """Return the innermost step that the caller is in, or None outside steps."""
    step = ctx._enclosing_step()
    return RunningStep(step.name.partition(":")[2], step.own_tries) if step else None


def stored_steps(ctx: Context) -> list[str]:
    """Return the names of the steps that earlier runs stored, oldest first. The store is not called.

    Ask before the handler's first step, since a run forgets a step once it has passed it.
    """
    if not ctx._job.has_steps:
        return []
    return [step.name.removeprefix("step:") for step in ctx._journal.records("step:")]


def occurrence(ctx: Context, name: str) -> int:
    """Count one more use of `name`, and return its number, from 1. This is for naming steps by their order.

    Each try of a step counts for itself, and so does each run of the handler outside its steps. So the
    numbers are the same when code runs again, though the stored steps before it are skipped.
    """
    step = ctx._enclosing_step()
    key = (step, step.own_tries if step else 0, name)
    return next(ctx._occurrences.setdefault(key, itertools.count(1)))
