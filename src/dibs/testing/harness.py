"""`Harness`: an app on a store of its own, whose time stands still."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Protocol, Self, TypeVar

from dibs import App, Client, Duration, InvalidState, InvalidTask, TaskRef
from dibs.client import admin
from dibs.errors import shown
from dibs.worker import ManualWorker

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class HasReturnValue(Protocol[R_co]):
    """A framework's own record of a task, such as Django's `TaskResult`."""

    @property
    def id(self) -> str:
        """The task's id."""

    @property
    def return_value(self) -> R_co:
        """The task's result."""

    def refresh(self) -> None:
        """Read the task from the store again."""


class Harness:
    """Inside its `with` block, the app uses an empty store, and tasks run only when asked.

    With one slot, they run in the queue's order. `url` may name any store; the harness makes a namespace
    there and deletes it afterwards. The clock begins at `start`, or at the present. `timeout` is how many
    real seconds the tasks of one instant may take. Raises `InvalidTask` if an argument is refused.
    """

    def __init__(
        self,
        app: App | None = None,
        *,
        url: str = "memory://",
        start: datetime | None = None,
        concurrency: int = 1,
        timeout: Duration | None = 60,
    ) -> None:
        if app is not None and not isinstance(app, App):
            raise InvalidTask(f"app: expected a dibs.App, got {shown(app)}")
        self.app: App = App() if app is None else app
        """The app under test, or a new one if none was given."""
        self.client: Client = self.app.client
        """The app's client, which uses the harness's store inside the `with` block."""
        self._url = url
        self._clock = admin.ManualClock(start)
        self._worker = ManualWorker(self.app, concurrency=concurrency, timeout=timeout)
        self._cleanup: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        """Move the app to an empty store, and return the harness. Raises `InvalidState` if it is open."""
        if self._cleanup is not None:
            raise InvalidState("this harness is open already")
        cleanup = contextlib.ExitStack()
        cleanup.enter_context(admin.temporary_store(self.client, self._url, self._clock))
        cleanup.callback(self._worker.close)
        self._cleanup = cleanup
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the worker, delete the harness's namespace, and move the app back to its own store."""
        cleanup, self._cleanup = self._cleanup, None
        if cleanup:
            cleanup.close()

    @property
    def now(self) -> datetime:
        """The store's time, in UTC. `time.time()` and `datetime.now()` are left alone."""
        return self._clock.now

    def run_until_idle(self) -> None:
        """Run all that is due now, and all that this makes due. The clock does not move.

        Raises `TimeoutError` if the tasks outlast `timeout`, and `InvalidState` outside the `with` block.
        """
        self._run(self.now)

    def advance(self, by: Duration | datetime) -> None:
        """Move the clock by a duration or to an instant, running each task at the time it falls due.

        Raises `InvalidTask` if that would move the clock back, and otherwise as `run_until_idle` does.
        """
        self._run(self._clock.target(by))

    def jump(self, by: Duration | datetime) -> None:
        """Move the clock and run nothing, as if every worker were down.

        Raises `InvalidTask` if that would move the clock back.
        """
        self._clock.now = self._clock.target(by)

    def finish(self, ref: TaskRef[R] | HasReturnValue[R], within: Duration = timedelta(days=7)) -> R:
        """Advance until the task ends, and return its result. `ref` may also be Django's `TaskResult`.

        Raises `TaskFailed` if it ends without one, `TimeoutError` if it has not ended once the clock has
        moved by `within`, and `InvalidTask` if `ref` is neither of those.
        """
        if not isinstance(ref, TaskRef):
            if not hasattr(type(ref), "return_value"):
                raise InvalidTask(f"ref: expected a TaskRef, as from handler.ref(id), got {shown(ref)}")
            try:
                return self.finish(TaskRef(self.app, ref.id, self.client.get(ref.id).name), within)
            finally:
                ref.refresh()
        start, end = self.now, self._clock.target(within, "within")
        if not self._run(end, lambda: ref.get().status.final):
            seconds = (end - start).total_seconds()
            raise TimeoutError(f"{ref.name!r} did not end within {seconds:g} s. {self.client.explain(ref)}")
        return ref.result(0)

    def _run(self, end: datetime, done: Callable[[], bool] = lambda: False) -> bool:
        """Run tasks and move the clock until `done()` or `end`, and return whether `done()` came first."""
        if self._cleanup is None:
            raise InvalidState("a harness runs tasks only inside its `with` block")
        while True:
            idle = self._worker.run_due()
            if done():
                return True
            if self.now >= end:
                return False
            self._clock.now = end if idle is None else min(self.now + idle, end)
