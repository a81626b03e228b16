"""`WorkerProcess`: the steps that make a whole process a worker, as `dibs worker` does."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Sequence

from msgspec import Struct, field

from dibs.app.app import App
from dibs.app.loading import load_app, working_directory
from dibs.client import metrics
from dibs.client.session import DEFAULT_URL
from dibs.client.sync import Client
from dibs.errors import DibsError
from dibs.stores.urls import absolute, sqlite_file
from dibs.worker import exiting, log_setup, reloader, streams
from dibs.worker.worker import Worker


class WorkerProcess(Struct, frozen=True, kw_only=True):
    """The settings of a worker that has a process to itself, and runs handlers in child processes.

    Its methods take over the process's logging, standard streams and exit. They need Unix.
    """

    concurrency: int = 16
    """The slots in each child."""
    processes: int = 1
    """The number of children. With 0, handlers run in this process, and cannot be killed."""
    queues: tuple[str, ...] = ()
    """The queues to serve, or all if it is empty."""
    lease: float = 30
    """Seconds for which a dead worker keeps its tasks."""
    grace: float = 30
    """Seconds that running tasks get to finish at shutdown."""
    name: str | None = None
    """The name that its claims carry. By default it is made from the host and the process id."""
    max_tasks: int | None = None
    """A child is replaced after this many tasks."""
    max_memory: int | None = None
    """A child is replaced once it has grown past this many megabytes."""
    log_level: int = logging.INFO
    """The lowest level that is logged."""
    log_json: bool = False
    """Whether each log record is a line of JSON."""
    directory: str = field(default_factory=working_directory)
    """Where children start, and where relative paths begin. By default, the working directory."""

    def reload_on_change(self, arguments: Sequence[str]) -> None:
        """Run Python with these arguments, and restart it whenever a Python file in `directory` changes.

        The arguments must lead to this call again. It returns in the process that it started, and raises
        `SystemExit` in this one once that has ended.
        """
        if os.environ.pop(reloader.RELOADED, None):
            reloader.pass_hangups_on()
            return
        self._set_up_output()
        sys.exit(reloader.run([sys.executable, *arguments], self.directory))

    def load_app(self, target: str, *, url: str | None = None, namespace: str | None = None) -> App:
        """Import and return the app at `MODULE:APP`, set to the store and namespace if they are given.

        Raises `ConfigError` if there is no such app.
        """
        # The app may set up log handlers as it is imported, and those must get the protected streams.
        streams.protect()
        app = load_app(target)
        app.configure(url and absolute(url, self.directory), namespace=namespace)
        return app

    def create_worker(self, app: App, target: str) -> Worker:
        """Set up logging, and return the worker to run. Its children import the app from `target`.

        Raises `InvalidTask` if a setting is refused.
        """
        # It is imported late, because `dibs --help` must work on systems that cannot run a supervisor.
        from dibs.worker.supervisor import PoolConfig, Supervisor

        self._set_up_output()
        _export_absolute_url(app)
        pool_config = PoolConfig(
            target=target,
            processes=self.processes,
            log_level=self.log_level,
            log_json=self.log_json,
            max_tasks=self.max_tasks,
            max_memory=self.max_memory and self.max_memory << 20,
            directory=self.directory,
        )
        return Supervisor(
            app,
            pool_config,
            concurrency=self.concurrency,
            queues=list(self.queues) or None,
            lease=self.lease,
            grace=self.grace,
            name=self.name,
        )

    def limit_exit(self) -> None:
        """Keep a leftover thread, or an exit hook that hangs, from holding up this process's exit."""
        exiting.limit_exit(self.grace)

    def _set_up_output(self) -> None:
        streams.protect()
        log_setup.configure(self.log_level, self.log_json)


def _export_absolute_url(app: App) -> None:
    """Let a program that a handler starts in another directory find the same SQLite file."""
    given = os.environ.get("DIBS_URL")
    url = absolute(given or DEFAULT_URL, app._session._folder)
    if sqlite_file(url) and (given or url == app._session.settings.url):
        os.environ["DIBS_URL"] = url


def worker_metrics(worker: Worker, client: Client) -> str:
    """Return a worker's figures in Prometheus's text format. While it is healthy, the namespace's follow."""
    labels, healthy = {"worker": worker.name}, worker.healthy
    text = metrics.family(
        "dibs_worker_healthy",
        "gauge",
        "1 while the store answers and tasks can run.",
        [("", labels, healthy)],
    )
    text += metrics.family("dibs_worker_running", "gauge", "Tasks it holds.", [("", labels, worker.running)])
    # The worker's own figures matter most during an outage, so they are served without the store's.
    with contextlib.suppress(DibsError):
        text += metrics.exposition(client) if healthy else ""
    return text
