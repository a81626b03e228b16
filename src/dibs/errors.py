"""The exceptions that dibs raises, and the helpers that put users' values into their messages."""

from __future__ import annotations

import re
import reprlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dibs.core.model import Task

_LONGEST_QUOTE = 160
_LONGEST_MESSAGE = 4_000

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


class DibsError(Exception):
    """The base class of every error that dibs raises."""


class InvalidTask(DibsError, ValueError):
    """An argument was refused, and nothing was stored. This is also a `ValueError`."""


class ConfigError(InvalidTask):
    """The store cannot be used as configured, and trying again will not help."""


class TooLarge(InvalidTask):
    """A value is over its size limit."""


class Unsupported(InvalidTask):
    """This store cannot do what was asked; the message says why."""


class TaskNotFound(DibsError):
    """No task has this id: it was never enqueued, or is no longer kept."""

    def __init__(self, task_id: str) -> None:
        super().__init__(task_id)
        self.task_id = task_id
        """The id that was asked for."""

    def __str__(self) -> str:
        text = f"no task has the id {self.task_id!r}: it was never enqueued here, or is no longer kept"
        if re.fullmatch("[0-9a-f]{4,31}", str(self.task_id)):
            text += ". If that is a short id, find the whole one with the filter short_id (--short-id)"
        return text


class ScheduleNotFound(DibsError):
    """No schedule has this name: none is stored, and no worker has declared one."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name
        """The name that was asked for."""

    def __str__(self) -> str:
        return f"no schedule has the name {self.name!r}: none is stored, and no worker has declared one"


class KeyConflict(DibsError):
    """The `key` or `request_id` already names a task that has another payload."""

    def __init__(self, task_id: str) -> None:
        super().__init__(task_id)
        self.task_id = task_id
        """The id of the existing task."""

    def __str__(self) -> str:
        return (
            f"this key already names task {self.task_id}, which has another payload: "
            "send the same payload, or use a new key"
        )


class LeaseLost(DibsError):
    """The token is not that of the task's current claim, so the write was refused."""


class InvalidState(DibsError):
    """The task's status, or the place that the call was made from, does not allow the call."""


class MessagesExpired(InvalidState):
    """Messages expired before this reader came to them. This is also an `InvalidState`."""

    def __init__(self, channel: str, cursor: str) -> None:
        super().__init__(channel, cursor)
        self.channel = channel
        """The channel's name."""
        self.cursor = cursor
        """The cursor of the last message that was missed. Reading after it gives the oldest that is kept."""

    def __str__(self) -> str:
        return (
            f"messages of the channel {self.channel!r} expired before they were read, up to the cursor "
            f"{self.cursor}; go on from there, and publish with a longer keep="
        )


class TaskFailed(DibsError):
    """The task ended without a result: as a dead letter, cancelled, or because a parent failed."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.task = task
        """The task as it ended. Its `status` and `error` say why."""

    def __str__(self) -> str:
        cause = f": {self.task.error}" if self.task.error else ""
        return f"task {self.task.id} ({self.task.name}) ended as {self.task.status}{cause}"


class StoreUnavailable(DibsError):
    """The store did not answer in time. A write may or may not have taken effect."""


class StoreFull(StoreUnavailable):
    """The store is out of memory or disk, and refused the write."""


def shown(value: object) -> str:
    """Return a value as an error message may quote it: escaped, and short."""
    try:
        quoted = _short.repr(value)
    except ValueError:  # an integer with too many digits to print
        return f"a huge {type(value).__name__}"
    return quoted if len(quoted) <= _LONGEST_QUOTE else f"{quoted[:_LONGEST_QUOTE]}..."


def printable(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """Return text that can always be encoded, cut in the middle if it is long."""
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]} ... {len(text) - 2 * half:,} characters left out ... {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def unknown_parent(name: str, parent: str) -> InvalidTask:
    """Return the error for a task that is to run after one that does not exist."""
    return InvalidTask(
        f"after: {name!r} waits for {parent!r}, but no task has that id; enqueue the parent first"
    )


def missing_extra(what: str, extra: str, cause: ImportError) -> ConfigError:
    """Return the error for a feature whose optional dependencies are not installed."""
    return ConfigError(
        f"{what} needs the extra dibs[{extra}]; in a clone of dibs, run: pip install '.[{extra}]' ({cause})"
    )
