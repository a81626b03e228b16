"""What tools and integrations can learn about an app, its handlers and a running task."""

from __future__ import annotations

from typing import Any

import msgspec

from dibs.app.context import Context
from dibs.app.control import EndRun, Snooze
from dibs.app.handler import Handler
from dibs.app.loading import load_app
from dibs.client.preparing import TaskTemplate
from dibs.core.task_spec import spec_or_default
from dibs.errors import InvalidTask

__all__ = ["HandlerDescription", "enqueue_metadata", "is_suspension", "load_app"]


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


def is_suspension(raised: BaseException) -> bool:
    """Return whether an exception that a middleware sees only pauses the task, as a snooze or a wait does.

    An exception group is a suspension if all of its members are.
    """
    if isinstance(raised, BaseExceptionGroup):
        return all(map(is_suspension, raised.exceptions))
    return isinstance(raised, Snooze | EndRun)
