"""`Worker`: claims an app's tasks and runs them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Self

from dibs.app.app import App
from dibs.client.claims import default_worker
from dibs.core import validation
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask, StoreUnavailable
from dibs.worker import monkeypatching, streams
from dibs.worker.background import BackgroundThreads
from dibs.worker.config import WorkerConfig, local_handlers
from dibs.worker.engine import Engine
from dibs.worker.executor import Executor, Local
from dibs.worker.pacing import FAST_POLL

log = logging.getLogger("dibs.worker")


class Worker:
    """Runs handlers in this process, so it can tell them to stop but cannot kill them.

    `lease` is how long a task stays claimed after this worker is last heard from. `grace` is how long
    running handlers get to finish once the worker is told to stop. Raises `InvalidTask` for a bad argument.
    """

    def __init__(
        self,
        app: App,
        concurrency: int = 16,
        queues: Iterable[str] | None = None,
        lease: Duration = 30,
        grace: Duration = 30,
        *,
        name: str | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise InvalidTask(f"app: expected a dibs.App, got {validation.shown(app)}")
        self._app = app
        self._concurrency = validation.integer("concurrency", concurrency, 1, 100_000)
        self._queues = None if queues is None else validation.texts("queues", queues)
        self._lease = validation.seconds("lease", lease, positive=True)
        self._grace = validation.seconds("grace", grace)
        self.name = (
            f"{default_worker()}:{os.urandom(2).hex()}" if name is None else validation.text("name", name)
        )
        """The name that its claims and its announcement carry."""
        if self._queues == []:
            raise InvalidTask("queues: name at least one, or pass None for all")
        self._engine: Engine | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._obstacle: str | None = None  # why it cannot use the store yet
        self._pid = os.getpid()
        self._signals = 0
        self._endings: list[str] = []  # the events that the app's hooks have yet to be told of

    @property
    def healthy(self) -> bool:
        """Whether it is running, and the store answered its last call."""
        return self.problem is None

    @property
    def problem(self) -> str | None:
        """Why it is not healthy, or None if it is."""
        engine = self._engine
        return None if engine and engine.reachable else self._obstacle or "the store is not answering"

    @property
    def running(self) -> int:
        """How many tasks it is running."""
        engine = self._engine
        return len(engine.running) if engine else 0

    def run(self, until_idle: bool = False) -> None:
        """Work until stopped: by `stop`, or on the main thread by SIGINT, SIGTERM or SIGHUP.

        SIGHUP is left alone if the program ignores or handles it.
        With `until_idle`, also return once nothing that it serves is due, running or to be retried.
        """
        self._signals = 0
        with self._catching_signals():
            self._start(until_idle, None)
            self._join()

    def stop(self, grace: Duration | None = None) -> None:
        """Claim no more, and stop what still runs after `grace`. Returns at once."""
        if engine := self._engine:
            engine.stop(self._grace if grace is None else validation.seconds("grace", grace))

    def __enter__(self) -> Self:
        self._signals = 0
        self._start(False, None)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._join()

    async def __aenter__(self) -> Self:
        """Coroutines run on the caller's loop, so they can share its connections."""
        self._signals = 0
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, False, asyncio.get_running_loop()))
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            self._signals = 1  # If there is no engine to stop yet, `_start` sees this and stops it.
            self.stop(0)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        joining = asyncio.ensure_future(asyncio.to_thread(self._join))
        try:
            await asyncio.shield(joining)
        except asyncio.CancelledError:
            # If the loop ended first, it would cancel the handlers, and that would count as their failure.
            self.stop(0)
            await joining
            raise

    def _executor(self, loop: asyncio.AbstractEventLoop | None) -> Executor:
        return Local(self._app, self._concurrency, self._lease, loop, self._loop_closed, queues=self._queues)

    def _loop_closed(self) -> None:
        if self._engine and not self._engine.stopping:
            log.error("%s stops, since its event loop was closed; leave `async with` first", self.name)
            self.stop()

    def _start(self, until_idle: bool, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._engine is not None:
            raise InvalidState("this worker is running already")
        monkeypatching.refuse()
        app = self._app
        self._tell_hooks("starting")
        config = WorkerConfig(self.name, local_handlers(app), self._queues, self._concurrency, self._lease)
        with contextlib.ExitStack() as undo:
            undo.enter_context(app._session.sharing_folder())
            undo.enter_context(app._working())
            executor = self._executor(loop)
            undo.callback(setattr, self, "_engine", None)
            undo.callback(executor.close)
            engine = self._engine = Engine(app._session, config, executor)
            background = BackgroundThreads(app, config, engine, executor.processes)
            undo.callback(background.stop)
            if executor.processes or app._startup:
                background.announce_starting()
            executor.open()
            background.start()
            log.info(
                "%s serves %s on %s, with %d slots",
                *(self.name, ", ".join(config.names) or "no handlers", app.client.url),
                self._concurrency * max(executor.processes, 1),
            )
            self._tell_hooks("ready")
            self._endings = ["stopping", "stopped"]
            if self._signals:
                engine.stop(0)
            cleanup = undo.pop_all()
            undo.push(cleanup)  # The cleanup is the thread's job, unless the thread fails to start.
            thread = threading.Thread(
                target=self._work, args=(engine, until_idle, cleanup), name="dibs-engine", daemon=True
            )
            thread.start()
            self._thread = thread
            undo.pop_all()

    def _work(self, engine: Engine, until_idle: bool, undo: contextlib.ExitStack) -> None:
        try:
            with undo:
                self._await_migration(engine)
                engine.run(until_idle)
        except BaseException as error:
            log.error("%s has stopped: %s", self.name, error)
            self._error = error

    def _await_migration(self, engine: Engine) -> None:
        """Migrate the store until it is ready or this worker is stopped. Each obstacle is logged once."""
        logged: set[str] = set()
        while not engine.stopping:
            try:
                progress = self._app._session.store.migrate()
            except StoreUnavailable as error:
                self._obstacle, causes, pause = f"the store is unavailable: {error}", {"outage"}, True
            else:
                if progress.finished:
                    break
                causes = {f"worker {name}" for name in progress.waiting_for} or {"migration"}
                self._obstacle, pause = str(progress), bool(progress.waiting_for)
            if not causes <= logged:
                logged |= causes
                log.warning("%s waits, because %s", self.name, self._obstacle)
            if pause:
                time.sleep(FAST_POLL)
        self._obstacle = None
        if logged and not engine.stopping:
            log.info("the store is ready")

    def _join(self) -> None:
        if self._thread:
            # The wait is short and repeated, since a signal that lands on another thread does not end it.
            while self._thread.is_alive():
                if (engine := self._engine) and engine.stopping:
                    self._tell_of_ending("stopping")
                self._thread.join(0.2)
            self._tell_of_ending("stopping")
            self._tell_of_ending("stopped")
        error, self._error, self._signals = self._error, None, 0
        if error:
            raise error

    def _tell_hooks(self, event: str) -> None:
        for hook in self._app._worker_hooks:
            hook(event, self.name)

    def _tell_of_ending(self, event: str) -> None:
        if event in self._endings:
            self._endings.remove(event)
            try:
                self._tell_hooks(event)
            except Exception:
                log.exception("an on_worker hook failed")

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()
        numbers = stop_signals() if on_main else []
        self._pid = os.getpid()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        if number in (signal.SIGINT, signal.SIGTERM):
            self._signals += 1
        else:
            # A closing terminal may send SIGHUP more than once, so it never ends the grace.
            self._signals = self._signals or 1
            streams.discard_if_hung_up()
        # A handler's fork inherits this method, but is no worker, so the signal has its usual effect there.
        if self._signals > 2 or os.getpid() != self._pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.stop(None if self._signals == 1 else 0)


def stop_signals() -> list[signal.Signals]:
    """The signals to stop on. SIGHUP is one, unless `nohup` or the app has another use for it."""
    hangup = getattr(signal, "SIGHUP", None)
    unclaimed = [hangup] if hangup and signal.getsignal(hangup) is signal.SIG_DFL else []
    return [signal.SIGINT, signal.SIGTERM, *unclaimed]
