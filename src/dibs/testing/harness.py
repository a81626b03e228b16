"""`Harness`: an app on a store of its own, whose time stands still."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Self, TypeVar

from dibs.app.app import App
from dibs.app.refs import TaskRef
from dibs.core import validation
from dibs.core.records import SECOND
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask
from dibs.worker.inline import InlineWorker

R = TypeVar("R")


class Harness:
    """Inside its `with` block, the app uses an empty store, and tasks run only when asked.

    With one slot, they run in the queue's order. `url` may name any store; the harness makes a namespace
    there and deletes it afterwards. `timeout` is how many real seconds the tasks of one instant may take.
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
            raise InvalidTask(f"app: expected a dibs.App, got {validation.shown(app)}")
        self.app = App() if app is None else app
        self.client = self.app.client
        self._url = url
        self._now = int(time.time()) * SECOND if start is None else validation.instant("start", start)
        self._concurrency = validation.integer("concurrency", concurrency, 1, 100_000)
        self._timeout = None if timeout is None else validation.seconds("timeout", timeout, positive=True)
        self._undo: contextlib.ExitStack | None = None
        self._worker: InlineWorker | None = None

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise InvalidState("this harness is open already")
        session = self.app._session
        with contextlib.ExitStack() as undo:
            for name in ("_url", "_namespace", "_opened", "clock"):
                undo.callback(setattr, session, name, getattr(session, name))
            # Set aside and not closed, so that the app's own store is as it was.
            session._opened, session.clock = None, lambda: self._now
            self.app.configure(self._url, namespace=f"test{os.urandom(6).hex()}")
            undo.callback(session.store.close)
            undo.callback(session.store.drop)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        undo, self._undo, self._worker = self._undo, None, None
        if undo:
            undo.close()

    @property
    def now(self) -> datetime:
        """The store's time. `time.time()` and `datetime.now()` are left alone."""
        return validation.moment(self._now)

    def run_until_idle(self) -> None:
        """Run all that is due now, and all that this makes due. The clock does not move."""
        self._run(self._now)

    def advance(self, by: Duration | datetime) -> None:
        """Move the clock by a duration or to an instant, running each task at the time it falls due."""
        self._run(self._target(by))

    def jump(self, by: Duration | datetime) -> None:
        """Move the clock and run nothing, as if every worker were down."""
        self._now = self._target(by)

    def finish(self, ref: TaskRef[R], within: Duration = timedelta(days=7)) -> R:
        """Advance until the task ends, and return its result. Raises `TaskFailed` or `TimeoutError`."""
        if not isinstance(ref, TaskRef):
            raise InvalidTask(
                f"ref: expected a TaskRef, as from handler.ref(id), got {validation.shown(ref)}"
            )
        length = validation.duration("within", within)
        if not self._run(self._now + length, lambda: ref.get().status.final):
            raise TimeoutError(
                f"{ref.name!r} did not end within {length / SECOND:g} s. {self.client.explain(ref)}"
            )
        return ref.result(0)

    def _target(self, by: Duration | datetime) -> int:
        if not isinstance(by, datetime):
            return self._now + validation.duration("by", by)
        if (target := validation.instant("by", by)) < self._now:
            raise InvalidTask(f"by: the clock is at {self.now} and cannot go back; give an earlier start")
        return target

    def _run(self, end: int, done: Callable[[], bool] = lambda: False) -> bool:
        if self._undo is None:
            raise InvalidState("a harness runs tasks only inside its `with` block")
        if self._worker is None:
            self._worker = InlineWorker(self.app, self._concurrency, self._timeout)
            self._undo.callback(self._worker.close)
        while True:
            pause = self._worker.work()
            if done():
                return True
            if self._now >= end:
                return False
            self._now += round(min(pause, end - self._now))
