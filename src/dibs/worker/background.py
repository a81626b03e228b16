"""The threads beside the engine, which watch deadlines, listen, announce, fire schedules and sample."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from dibs.app.app import App
from dibs.core.records import SECOND
from dibs.errors import ConfigError, DibsError, StoreUnavailable
from dibs.worker.announcer import Announcer
from dibs.worker.config import WorkerConfig
from dibs.worker.engine import Engine
from dibs.worker.pacing import POLL
from dibs.worker.sampler import Sampler
from dibs.worker.scheduler import Scheduler

log = logging.getLogger("dibs.worker")

_COUNT_PEERS_EVERY = 10.0


class BackgroundThreads:
    def __init__(self, app: App, config: WorkerConfig, engine: Engine, processes: int) -> None:
        self._app = app
        self._store = app._session.store
        self._config = config
        self._engine = engine
        self._announcer = Announcer(app, config, processes)
        self._scheduler = Scheduler(app._session)
        self._sampler = Sampler(app._session)
        self._listener = self._store.listen()
        self._interval = min(max(config.lease / 3, 1), 10)
        self._announce_at = 0.0
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []
        self._start_ended = threading.Event()
        self._start_announcer: threading.Thread | None = None
        self._announced = self._has_worked = False

    def announce_starting(self) -> None:
        """Tell the store that this worker is starting, until `start` or `stop`."""

        def repeat() -> None:
            while not self._start_ended.is_set():
                with contextlib.suppress(DibsError):  # `start` reports it.
                    self._announce(round(3 * self._interval * SECOND), starting=True)
                self._start_ended.wait(self._interval)

        thread = threading.Thread(target=repeat, name="dibs-starting", daemon=True)
        thread.start()
        self._start_announcer = thread

    def _stop_announcing_start(self) -> None:
        self._start_ended.set()
        if self._start_announcer:
            self._start_announcer.join()

    def start(self) -> None:
        """Raises `ConfigError` if the store cannot be used at all. One that is only away is waited for."""
        self._stop_announcing_start()
        periodic = self._announce_and_schedule, self._fire_stored, self._sampler.sample_if_due
        with contextlib.suppress(StoreUnavailable):
            for job in periodic:
                job()
            for finding in self._store.diagnose():
                if finding.level == "danger":
                    log.warning("%s: %s", finding.topic, finding.message)
        self._repeat("dibs-watch", self._watch)
        self._repeat("dibs-listener", self._listen)
        self._repeat("dibs-scheduler", *periodic, self._count_peers)

    def stop(self) -> None:
        self._done.set()
        self._stop_announcing_start()
        self._listener.close()
        for thread in self._threads:
            thread.join(self._app._session.settings.timeout)
        # Withdraw the announcement, even after a failed start, unless the store has gone away.
        if self._engine.reachable or (self._announced and not self._has_worked):
            with contextlib.suppress(DibsError):
                self._announce(1)
                if self._has_worked or self._engine.reachable:
                    self._sampler.sample()  # The next worker may be long in coming.

    def _repeat(self, name: str, *jobs: Callable[[], float]) -> None:
        """On one new thread, call each job again and again, after as many seconds as it returns."""

        def loop() -> None:
            due = dict.fromkeys(jobs, 0.0)
            while not self._done.wait(max(min(due.values()) - time.monotonic(), 0)):
                job = min(due, key=due.__getitem__)
                try:
                    pause = job()
                except (StoreUnavailable, ConfigError):
                    pause = 0.5  # The engine reports it.
                except Exception:
                    log.exception("%s failed, and goes on", name)
                    pause = 0.5
                due[job] = time.monotonic() + pause

        thread = threading.Thread(target=loop, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _watch(self) -> float:
        self._engine.watch()
        self._has_worked |= self._engine.reachable
        return min(self._config.lease / 40, 0.1)

    def _listen(self) -> float:
        try:
            notified = self._listener.wait(5)
        except DibsError as error:
            if self._engine.listening and not self._done.is_set():
                log.warning("polling, since the store's notifications have stopped: %s", error)
            self._engine.listening = False
            self._engine.notify()
            return 0.5
        self._engine.listening = True
        if notified:
            self._engine.notify()
        return 0

    def _announce_and_schedule(self) -> float:
        # The announcement comes first, since a schedule holds only while a live worker declares it.
        if time.monotonic() >= self._announce_at:
            self._announce(round(3 * self._interval * SECOND))
            self._announce_at = time.monotonic() + self._interval
        until_tick = self._interval if self._engine.stopping else self._scheduler.fire_declared()
        self._engine.ticks_are_due = self._scheduler.is_behind
        return max(min(until_tick, self._announce_at - time.monotonic()), 0.001)

    def _fire_stored(self) -> float:
        until_tick = POLL if self._engine.stopping else self._scheduler.fire_stored()
        self._engine.ticks_are_due = self._scheduler.is_behind
        # Storing a schedule sends no notification, so this looks again at least once in each poll.
        return min(max(until_tick, 0.001), POLL)

    def _count_peers(self) -> float:
        """This reads every announcement, so it is done only by a worker that has a use for the count."""
        if not self._engine.is_losing_races:
            self._engine.set_peers(0)
            return POLL
        self._engine.set_peers(self._announcer.count_peers())
        return _COUNT_PEERS_EVERY

    def _announce(self, ttl: int, starting: bool = False) -> None:
        self._announcer.announce(ttl, len(self._engine.running), starting)
        self._announced = True
