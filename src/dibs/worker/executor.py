"""What the engine needs of whatever runs the handlers, and the one that does so in this process."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Protocol

from dibs.app.app import App
from dibs.app.observers import FailedAttempt, observers
from dibs.core.exchange import Job, Outcome
from dibs.worker import observing
from dibs.worker.outbox import Outbox
from dibs.worker.runner import Runner
from dibs.worker.stops import Stop

log = logging.getLogger("dibs.worker")


class Executor(Protocol):
    """Gives exactly one outcome for each job, and only once its code has stopped.

    The engine's thread calls most methods. The watch thread calls `tick`, `drain` and `stop`, and any thread
    may call `wake`.
    """

    processes: int

    def open(self) -> None:
        """Get ready to run handlers, or raise."""

    def room(self) -> int:
        """How many more jobs could start now."""

    def submit(self, jobs: Sequence[Job], kill_deadline: float) -> None:
        """Start the jobs. No code may run past the monotonic `kill_deadline`, unless `tick` moves it."""

    def collect(self, timeout: float) -> list[Outcome]:
        """Wait for outcomes, for a change of room, or for `wake`."""

    def wake(self) -> None: ...

    def drain(self) -> None:
        """Have the running handlers begin no further step, which the end of the grace might cut short."""

    def stop(self, tokens: Sequence[str], why: Stop) -> None: ...

    def stop_members(self, call: str, tokens: Sequence[str], why: Stop) -> None:
        """Tell the bulk call with this token that these of its tasks are stopped. The call itself goes on."""

    def tick(self, kill_deadline: float) -> None:
        """Do what is due. Called several times a second, even while the engine waits on the store."""

    def is_observed(self) -> bool:
        """Whether there are observers to tell of failures."""

    def report_failure(self, attempts: list[FailedAttempt]) -> None:
        """Tell the observers of a failure that the engine has found."""

    def close(self) -> None: ...


class Local:
    """Runs handlers beside the engine. It can tell them to stop, but cannot kill them."""

    processes = 0

    def __init__(
        self,
        app: App,
        slots: int,
        lease: float,
        loop: asyncio.AbstractEventLoop | None,
        on_loop_closed: Callable[[], None] = lambda: None,
        owns_process: bool = False,
        queues: list[str] | None = None,
    ) -> None:
        self._loop = loop
        self._on_loop_closed = on_loop_closed
        self._app = app
        self._free = slots
        self._outbox: Outbox[Outcome] = Outbox()
        self._runner = Runner(
            app, slots, lease, self._outbox.put, loop, owns_process=owns_process, queues=queues
        )
        self._opened = False

    def open(self) -> None:
        for handler in self._app.handlers.values():
            if handler._isolate:
                log.warning("%r cannot be isolated or killed here: run `dibs worker` for that", handler.name)
        self._runner.open()
        self._opened = True

    def room(self) -> int:
        return self._free

    def submit(self, jobs: Sequence[Job], kill_deadline: float) -> None:
        self._free -= len(jobs)
        self._runner.start(jobs)

    def collect(self, timeout: float) -> list[Outcome]:
        outcomes = self._outbox.take(timeout)
        if self._loop and self._loop.is_closed():
            self._on_loop_closed()
            outcomes += self._runner.abandon_coroutines()
        self._free += len(outcomes)
        return outcomes

    def wake(self) -> None:
        self._outbox.wake()

    def drain(self) -> None:
        self._runner.drain()

    def stop(self, tokens: Sequence[str], why: Stop) -> None:
        self._runner.stop(tokens, why)

    def stop_members(self, call: str, tokens: Sequence[str], why: Stop) -> None:
        self._runner.stop_members(call, tokens, why)

    def tick(self, kill_deadline: float) -> None:
        """Nothing is ever due: the runner enforces timeouts by itself."""

    def is_observed(self) -> bool:
        return bool(observers)

    def report_failure(self, attempts: list[FailedAttempt]) -> None:
        observing.report(attempts)

    def close(self) -> None:
        if self._opened:
            self._runner.close()
        else:
            self._runner.discard()
