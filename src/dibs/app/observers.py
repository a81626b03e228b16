"""Observers: tools, such as error trackers, that watch every app in a process."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from msgspec import Struct

from dibs.app.context import Context
from dibs.client.session import process_enqueue_hooks
from dibs.core.model import TaskError


class StackFrame(NamedTuple):
    """One call in a stack. It is plain data, since it may come from a process that has been killed."""

    module: str
    """The name of the module."""
    path: str
    """The path of its file."""
    function: str
    """The name of the function."""
    line: int
    """The number of the line that was running."""


class FailedAttempt(Struct, frozen=True):
    """One attempt of a task that ended in a retry or a dead letter."""

    id: str
    """Names this attempt, and no other. It is 32 hexadecimal digits."""
    task_id: str
    """The id of the task."""
    name: str
    """The name of its handler."""
    queue: str
    """The queue that it is on."""
    attempt: int
    """The number of the attempt, counted from 1."""
    max_attempts: int
    """How many attempts the task may use."""
    is_dead_letter: bool
    """Whether the task will not be retried."""
    error: TaskError
    """Why it failed, as the task records that."""
    payload: Any
    """Its keyword arguments as JSON values, or None if they cannot be read or its lease expired."""
    headers: dict[str, str]
    """Its headers."""
    metadata: dict[str, str]
    """What enqueue hooks and observers stored with it."""
    stack: tuple[StackFrame, ...] = ()
    """After a timeout, where the handler was when its time ran out, outermost call first."""


class Observer:
    """Subclass this, override what you need, and pass an instance to `add_observer`.

    An error that a method raises in a worker is logged, and changes no task's outcome.
    """

    def enqueuing(self, name: str, queue: str | None) -> Mapping[str, str]:
        """Return what to store with a new task, for `enqueue_metadata` to read. An error refuses the task."""
        return {}

    def running(self, ctx: Context) -> AbstractContextManager[object]:
        """Return a context manager that encloses a run, its middleware, and the calls of `failed` for it.

        No exception passes through it.
        """
        return contextlib.nullcontext()

    def failed(self, attempts: Sequence[FailedAttempt], exception: BaseException | None) -> None:
        """Note one failure. It has several attempts if it struck several tasks of a bulk call.

        `exception` is what the handler raised, or None after a timeout, a crash or a payload that does not
        fit. If the handler's process has died, this is called outside `running`, in another process.
        """

    def flush(self) -> None:
        """Send what is still buffered, since the process may be about to end."""


observers: list[Observer] = []


def add_observer(observer: Observer) -> None:
    """Have `observer` watch all the apps and clients of this process, from now on.

    For a worker, call it as the app is imported, or in a start-up hook.
    """
    observers.append(observer)
    process_enqueue_hooks.append(observer.enqueuing)
