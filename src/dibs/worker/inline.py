"""A worker for tests. It has no background threads, and works when called until nothing is due."""

from __future__ import annotations

import math
import os
import time

import msgspec
from msgspec.structs import replace

from dibs.app.app import App
from dibs.client import key_values, registry
from dibs.core import validation
from dibs.core.exchange import Reply
from dibs.core.model import WorkerInfo
from dibs.core.records import DAY, SECOND
from dibs.worker.announcer import fingerprints
from dibs.worker.config import WorkerConfig, local_handlers
from dibs.worker.engine import Engine
from dibs.worker.executor import Local
from dibs.worker.sampler import Sampler
from dibs.worker.scheduler import Scheduler
from dibs.worker.stops import Stop

_LEASE = 30.0
_FOREVER = 36_500 * DAY


class InlineWorker(Engine):
    _PEEK_LIFE = 0.0  # What a test sees must not depend on how quickly its tasks ran.

    def __init__(self, app: App, concurrency: int, timeout: float | None) -> None:
        config = WorkerConfig("harness", {}, None, concurrency, _LEASE)
        super().__init__(app._session, config, Local(app, concurrency, _LEASE, None))
        self._app = app
        self._scheduler = Scheduler(app._session)
        self._sampler = Sampler(app._session)
        self._sampled_at_start = self._has_run = False
        self._timeout = math.inf if timeout is None else timeout
        self._give_up_at = self._until_due = math.inf
        self._announced: object = None
        self._clock.watching = False  # The harness moves the clock on purpose.
        try:
            with app._working():
                self._executor.open()
        except BaseException:
            self._executor.close()
            raise

    def work(self) -> float:
        """Run all that is due. Returns the microseconds until something else is."""
        self._announce()
        if not self._sampled_at_start:
            self._sampler.sample()
            self._sampled_at_start = True
        until_tick = self._scheduler.fire() * SECOND
        # The engine paces itself by real time, which says nothing of how far the store's has moved.
        self._pacing.due_at = self._pacing.recover_after = 0.0
        self._renew(recover=True)
        self._give_up_at = time.monotonic() + self._timeout
        with self._app._working():
            self.run(until_idle=True)
        if self._has_run:
            self._has_run = False
            self._sampler.sample(at_one_instant=True)
            # A handler may have stored or resumed a schedule.
            until_tick = min(until_tick, self._scheduler.until_stored() * SECOND)
        return min(until_tick, self._until_due)

    def close(self) -> None:
        self._executor.stop(list(self.running), Stop.SHUTDOWN)
        self._executor.close()

    def _announce(self) -> None:
        """A test may add handlers and schedules at any time, and `explain` and `schedules` must see them."""
        if self._announced == (declared := (len(self._app.handlers), len(self._session.declared_schedules))):
            return
        self._configure(replace(self._config, handlers=local_handlers(self._app)))
        names = self._config.names
        store, slots = self._session.store, self._config.concurrency
        now = validation.moment(key_values.now(store))
        schedules = fingerprints(self._app)
        info = WorkerInfo("harness", "", os.getpid(), sorted(names), None, slots, 0, 0, now, now, schedules)
        key_values.put(store, registry.WORKER, "harness", msgspec.json.encode(info), _FOREVER)
        self._announced = declared

    def _exchange_if_due(self) -> float:
        if time.monotonic() > self._give_up_at:
            jobs = (*self.running.values(), *self._unrecorded.jobs)
            running = ", ".join(sorted({job.name for job in jobs}))
            raise TimeoutError(
                f"tasks were still running after {self._timeout:g} real seconds ({running or 'in a loop'}); "
                "the clock cannot move until they end. If they are only slow, raise timeout"
            )
        # Each exchange does maintenance, or what a test sees would depend on how quickly tasks ran.
        self._pacing.maintain_at = 0.0
        return super()._exchange_if_due()

    def _follow_up(self, reply: Reply, overdue: bool, asked_at: float, now: float) -> None:
        self._has_run |= bool(reply.jobs)
        self._until_due = math.inf if reply.next_at is None else reply.next_at - reply.now
        super()._follow_up(reply, overdue, asked_at, now)

    def _idle(self) -> bool:
        return self._until_due > 0
