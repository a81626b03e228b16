"""The worker of `dibs worker`: it holds the store connection, and its children run the handlers."""

from __future__ import annotations

import asyncio
import logging
import math

from msgspec import Struct

from dibs.app.app import App
from dibs.worker import wire
from dibs.worker.executor import Executor, Local
from dibs.worker.pool import Pool
from dibs.worker.worker import Worker

log = logging.getLogger("dibs.worker")


class Brood(Struct, frozen=True):
    """How the children are made, and when they are replaced."""

    target: str
    processes: int
    log_level: int
    log_json: bool
    max_tasks: int | None = None
    max_memory: int | None = None  # bytes
    directory: str | None = None


class Supervisor(Worker):
    def __init__(
        self,
        app: App,
        brood: Brood,
        concurrency: int,
        queues: list[str] | None,
        lease: float,
        grace: float,
        name: str | None,
    ) -> None:
        super().__init__(app, concurrency, queues, lease, grace, name=name)
        self._brood = brood
        self._pool: Pool | None = None

    def _problem(self) -> str | None:
        return super()._problem() or (self._pool.problem() if self._pool else None)

    def _executor(self, loop: asyncio.AbstractEventLoop | None) -> Executor:
        brood, link = self._brood, self._app._link
        if link.private:
            log.warning(
                "no other process can reach memory://, so no children start; use --url to share a store"
            )
        if not brood.processes or link.private:
            return Local(self._app, self._concurrency, self._lease, loop, owns_process=True)
        boot = wire.Boot(
            *(brood.target, link.settings.url, link.namespace, self._concurrency, self._lease),
            *(brood.log_level, brood.log_json, brood.max_memory is not None, self._grace),
        )
        limits = brood.max_tasks or math.inf, brood.max_memory or math.inf
        self._pool = Pool(
            self._app, boot, brood.processes, self._grace, *limits, lambda: self._signals, brood.directory
        )
        return self._pool
