"""`dibs worker`, and all that Django's `dibs_worker` shares with it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Any

import click
from click import Option
from msgspec import Struct, field

from dibs import App, ConfigError
from dibs.app.loading import load_app, working_directory
from dibs.cli.shared import DURATION, store_options
from dibs.cli.systems import require_unix
from dibs.client.session import DEFAULT_URL
from dibs.stores.urls import absolute, sqlite_file
from dibs.worker import exiting, log_setup, reloader, streams

_POSITIVE = click.IntRange(min=1)

OPTIONS = [
    Option(["--concurrency"], type=_POSITIVE, default=16, show_default=True, help="Slots in each process."),
    Option(
        ["--processes"],
        type=click.IntRange(min=0),
        default=1,
        show_default=True,
        help="Children that run handlers. With 0 they run in the worker itself, and cannot be killed.",
    ),
    Option(["--queue", "queues"], multiple=True, metavar="NAME", help="Serve only this queue. Repeatable."),
    Option(
        ["--lease"],
        type=DURATION,
        default="30",
        show_default=True,
        help="How long a dead worker keeps its tasks.",
    ),
    Option(
        ["--grace"],
        type=DURATION,
        default="30",
        show_default=True,
        help="How long tasks get to end at shutdown.",
    ),
    Option(["--until-idle"], is_flag=True, help="Exit once nothing is due, running or to be retried."),
    Option(["--max-tasks"], type=_POSITIVE, help="Replace a child after this many tasks."),
    Option(["--max-memory"], type=_POSITIVE, metavar="MB", help="Replace a child that has grown past this."),
    Option(["--name"], help="The name that its claims carry.  [default: from host and process id]"),
    Option(["--metrics"], metavar="[HOST:]PORT", help="Serve /healthz and /metrics."),
    Option(["--reload"], is_flag=True, help="Restart when a Python file below this folder changes."),
]


class Flags(Struct, frozen=True):
    """The values of `OPTIONS`, how to log, and where the worker was started."""

    concurrency: int
    processes: int
    queues: tuple[str, ...]
    lease: float
    grace: float
    until_idle: bool
    max_tasks: int | None
    max_memory: int | None
    name: str | None
    metrics: str | None
    reload: bool
    level: int
    as_json: bool
    directory: str = field(default_factory=working_directory)

    def __post_init__(self) -> None:
        require_unix("a worker")
        if not self.processes and (self.max_tasks or self.max_memory):
            raise click.UsageError(
                "--max-tasks and --max-memory replace children, so they need --processes 1"
            )


@click.command(params=[*OPTIONS])
@click.argument("target", metavar="MODULE:APP")
@click.option("--quiet", "-q", is_flag=True, help="Log only warnings and errors.")
@click.option("--verbose", "-v", is_flag=True, help="Log in detail.")
@store_options
def worker(
    target: str, quiet: bool, verbose: bool, url: str | None, namespace: str | None, **given: Any
) -> None:
    """Run an app's handlers.

    SIGTERM, SIGHUP or Ctrl-C lets running tasks finish within the grace. A further SIGTERM or Ctrl-C stops
    them now.
    """
    flags = Flags(**given, level=logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
    reload_if_asked(flags, ["-m", "dibs", *sys.argv[1:]])
    streams.protect()  # before the app's log handlers take hold of the streams
    app = load_app(target)
    if not app.handlers:
        raise ConfigError(f"app: {target!r} has no handlers; import the modules that define them")
    app.configure(url and absolute(url, flags.directory), namespace=namespace)
    try:
        run(app, target, flags)
    finally:
        exiting.limit_exit(flags.grace)


def reload_if_asked(flags: Flags, arguments: list[str]) -> None:
    """With --reload, run Python with these arguments, anew after each edit, and never return."""
    if not flags.reload:
        return
    if os.environ.pop(reloader.RELOADED, None):
        reloader.pass_hangups_on()
        return
    streams.protect()
    log_setup.configure(flags.level, flags.as_json)
    sys.exit(reloader.run([sys.executable, *arguments], flags.directory))


def run(app: App, target: str, flags: Flags) -> None:
    """Children load the app from `target`."""
    # Imported late, because `dibs --help` must work on systems that cannot run a supervisor.
    from dibs.worker.supervisor import PoolConfig, Supervisor

    streams.protect()
    log_setup.configure(flags.level, flags.as_json)
    _export_absolute_url(app)
    memory = flags.max_memory and flags.max_memory << 20
    pool_config = PoolConfig(
        target, flags.processes, flags.level, flags.as_json, flags.max_tasks, memory, flags.directory
    )
    queues = list(flags.queues) or None
    supervisor = Supervisor(app, pool_config, flags.concurrency, queues, flags.lease, flags.grace, flags.name)
    with app, contextlib.ExitStack() as stack:
        if flags.metrics is not None:
            from dibs.cli.monitor import serving

            stack.enter_context(serving(flags.metrics, supervisor, app.client))
        supervisor.run(flags.until_idle)


def _export_absolute_url(app: App) -> None:
    """Let a program that a handler starts in another directory find the same SQLite file."""
    given = os.environ.get("DIBS_URL")
    url = absolute(given or DEFAULT_URL, app._session._folder)
    if sqlite_file(url) and (given or url == app._session.settings.url):
        os.environ["DIBS_URL"] = url
