"""The worker of `dibs worker`: it holds the store connection, and its children run the handlers."""

from __future__ import annotations

import asyncio
import logging
import math

from msgspec import Struct

from dibs.app.app import App
from dibs.worker import wire
from dibs.worker.executor import Executor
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

    def _executor(self, loop: asyncio.AbstractEventLoop | None) -> Executor:
        brood, link = self._brood, self._app._link
        if link.private:
            log.warning(
                "no other process can reach memory://, so no children start; use --url to share a store"
            )
        if not brood.processes or link.private:
            return super()._executor(loop)
        boot = wire.Boot(
            *(brood.target, link.settings.url, link.namespace, self._concurrency, self._lease),
            *(brood.log_level, brood.log_json, brood.max_memory is not None),
        )
        limits = brood.max_tasks or math.inf, brood.max_memory or math.inf
        return Pool(self._app, boot, brood.processes, self._grace, *limits, lambda: self._signals)
