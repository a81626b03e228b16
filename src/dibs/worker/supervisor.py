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


class PoolConfig(Struct, frozen=True):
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
        pool_config: PoolConfig,
        concurrency: int,
        queues: list[str] | None,
        lease: float,
        grace: float,
        name: str | None,
    ) -> None:
        super().__init__(app, concurrency, queues, lease, grace, name=name)
        self._pool_config = pool_config
        self._pool: Pool | None = None

    @property
    def problem(self) -> str | None:
        """Why it or its children cannot run tasks, or None if they can."""
        return super().problem or (self._pool.problem() if self._pool else None)

    def _executor(self, loop: asyncio.AbstractEventLoop | None) -> Executor:
        pool_config, session = self._pool_config, self._app._session
        if session.private:
            log.warning(
                "no other process can reach memory://, so no children start; use --url to share a store"
            )
        if not pool_config.processes or session.private:
            return Local(
                self._app, self._concurrency, self._lease, loop, owns_process=True, queues=self._queues
            )
        boot = wire.Boot(
            target=pool_config.target,
            url=session.settings.url,
            namespace=session.namespace,
            slots=self._concurrency,
            lease=self._lease,
            log_level=pool_config.log_level,
            log_json=pool_config.log_json,
            report_memory=pool_config.max_memory is not None,
            grace=self._grace,
            queues=self._queues,
        )
        self._pool = Pool(
            self._app,
            boot,
            processes=pool_config.processes,
            max_tasks=pool_config.max_tasks or math.inf,
            max_memory=pool_config.max_memory or math.inf,
            signals=lambda: self._signals,
            directory=pool_config.directory,
        )
        return self._pool
