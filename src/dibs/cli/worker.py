"""`dibs worker`."""

from __future__ import annotations

import contextlib
import logging
import os
import sys

import click

from dibs.cli.shared import DURATION, store_options
from dibs.errors import ConfigError
from dibs.loading import load_app
from dibs.worker import logs, reloader
from dibs.worker.supervisor import Brood, Supervisor

_POSITIVE = click.IntRange(min=1)


@click.command()
@click.argument("target", metavar="MODULE:APP")
@click.option("--concurrency", type=_POSITIVE, default=16, show_default=True, help="Slots in each process.")
@click.option(
    "--processes",
    type=click.IntRange(min=0),
    default=1,
    show_default=True,
    help="Children that run handlers. With 0 they run in the worker itself, and cannot be killed.",
)
@click.option("--queue", "queues", multiple=True, metavar="NAME", help="Serve only this queue. Repeatable.")
@click.option(
    "--lease", type=DURATION, default="30", show_default=True, help="How long a dead worker keeps its tasks."
)
@click.option(
    "--grace", type=DURATION, default="30", show_default=True, help="How long tasks get to end at shutdown."
)
@click.option("--until-idle", is_flag=True, help="Exit once nothing is due, running or to be retried.")
@click.option("--max-tasks", type=_POSITIVE, help="Replace a child after this many tasks.")
@click.option("--max-memory", type=_POSITIVE, metavar="MB", help="Replace a child that has grown past this.")
@click.option("--name", help="The name that its claims carry.  [default: from host and process id]")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve /healthz and /metrics.")
@click.option("--reload", is_flag=True, help="Restart when a Python file below this folder changes.")
@click.option("--quiet", "-q", is_flag=True, help="Log only warnings and errors.")
@click.option("--verbose", "-v", is_flag=True, help="Log in detail.")
@store_options
def worker(
    target: str,
    concurrency: int,
    processes: int,
    queues: tuple[str, ...],
    lease: float,
    grace: float,
    until_idle: bool,
    max_tasks: int | None,
    max_memory: int | None,
    name: str | None,
    metrics: str | None,
    reload: bool,
    quiet: bool,
    verbose: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Run an app's handlers.

    SIGTERM or Ctrl-C lets running tasks finish within the grace; a second one stops them now.
    """
    if not processes and (max_tasks or max_memory):
        raise click.UsageError("--max-tasks and --max-memory replace children, so they need --processes 1")
    level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
    if reload and not os.environ.pop(reloader.RELOADED, None):
        logs.configure(level, as_json)
        sys.exit(reloader.run([sys.executable, "-m", "dibs", *sys.argv[1:]]))
    app = load_app(target)
    if not app.handlers:
        raise ConfigError(f"app: {target!r} has no handlers; import the modules that define them")
    app.configure(url, namespace=namespace)
    logs.configure(level, as_json)
    brood = Brood(target, processes, level, as_json, max_tasks, max_memory and max_memory << 20)
    supervisor = Supervisor(app, brood, concurrency, list(queues) or None, lease, grace, name)
    with app, contextlib.ExitStack() as stack:
        if metrics is not None:
            from dibs.cli.monitor import serving

            stack.enter_context(serving(metrics, supervisor, app.client))
        supervisor.run(until_idle)
