"""What one run of a Celery task has gathered, for the producer and the backend to add to."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import dibs
from dibs.contrib.celery.messages import Message

# A run that has more to store than its outcome stores it all in one of these steps.
DONE = "celery:done"
FAILED = "celery:failed:"
RETRY = "celery:retry:"

_current: ContextVar[Run | None] = ContextVar("dibs_celery_run", default=None)


class Run:
    """The state of a run.

    While the task's function runs, what it sends is stored at once. What Celery sends after that, such as
    the next task of a chain, is held back and stored in one step. So it is stored whole and once, and only
    by a worker that still has the task.
    """

    def __init__(self, app: Any, ctx: dibs.Context, message: Message | None, task_id: str = "") -> None:
        """`task_id` is the dibs task that the message belongs to, if that is not the running one."""
        self.app = app
        self.ctx = ctx
        self.message = message  # This is None in dibs's own tasks, which only pass things on.
        self._task_id = task_id or ctx.id
        self.latest = self._task_id  # the latest dibs task that has the message's id
        self.parent: Any = None  # what stands in for the running Celery task, in dibs's own tasks
        self.has_begun = False
        self.is_ending = message is None
        self.held: list[Callable[[], object]] = []
        self.held_ids: set[str] = set()
        self.meta: Any = None  # the final state, packed
        self.retry: tuple[Message, dict[str, Any]] | None = None  # its next try, with that call's options

    def __enter__(self) -> Run:
        self._reset = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._reset)

    def is_for(self, celery_id: object) -> bool:
        return self.message is not None and self.message.id == str(celery_id)

    def drop_held(self) -> None:
        self.held, self.held_ids, self.latest = [], set(), self._task_id

    def store(self, step: str, value: Any = None) -> None:
        """Store what has been held back, together with a step of this name and value."""

        def send() -> Any:
            for write in self.held:
                write()
            return value

        self.ctx.step(step, send)


def current_run(app: Any) -> Run | None:
    run = _current.get()
    return run if run and run.app is app else None


def write(app: Any, action: Callable[[], object]) -> None:
    """Enqueue or publish something now, or hold it back if the current run is ending."""
    if (run := current_run(app)) and run.is_ending:
        run.held.append(action)
    else:
        action()
