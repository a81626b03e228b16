"""Everything dibs raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dibs.core.model import Task


class DibsError(Exception):
    """The base of every error that dibs raises."""


class InvalidTask(DibsError, ValueError):
    """An argument was refused, and nothing was stored."""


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

    def __str__(self) -> str:
        return f"no task has the id {self.task_id!r}: it was never enqueued here, or is no longer kept"


class KeyConflict(DibsError):
    """The key already names a task with another payload."""

    def __init__(self, task_id: str) -> None:
        super().__init__(task_id)
        self.task_id = task_id

    def __str__(self) -> str:
        return (
            f"this key already names task {self.task_id}, which has another payload: "
            "send the same payload, or use a new key"
        )


class LeaseLost(DibsError):
    """The token does not prove the task's current claim, so the write was refused."""


class InvalidState(DibsError):
    """The task's present status does not allow this."""


class TaskFailed(DibsError):
    """The task ended without a result."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.task = task

    def __str__(self) -> str:
        cause = f": {self.task.error}" if self.task.error else ""
        return f"task {self.task.id} ({self.task.name}) ended as {self.task.status}{cause}"


class StoreUnavailable(DibsError):
    """The store did not answer in time. A write may or may not have taken effect."""


class StoreFull(StoreUnavailable):
    """The store is out of memory or disk, and refused the write."""


def unknown_parent(name: str, parent: str) -> InvalidTask:
    return InvalidTask(
        f"after: {name!r} waits for {parent!r}, but no task has that id; enqueue the parent first"
    )


def missing_extra(what: str, extra: str, cause: ImportError) -> ConfigError:
    return ConfigError(
        f"{what} needs the extra dibs[{extra}]; in a clone of dibs, run: pip install '.[{extra}]' ({cause})"
    )
