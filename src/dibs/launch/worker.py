"""The options of the commands that start a worker, and running one by them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import click
from click import Option
from msgspec.structs import replace

from dibs import App, ConfigError
from dibs.launch.duration import DURATION
from dibs.launch.unix import require_unix
from dibs.worker import WorkerProcess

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


class Launcher:
    """Takes the values of `OPTIONS`, and `log_level` and `log_json`."""

    def __init__(self, *, until_idle: bool, metrics: str | None, reload: bool, **settings: Any) -> None:
        self.process = process = WorkerProcess(**settings)
        self._until_idle, self._metrics, self._reload = until_idle, metrics, reload
        require_unix("a worker")
        if not process.processes and (process.max_tasks or process.max_memory):
            raise click.UsageError(
                "--max-tasks and --max-memory replace children, so they need --processes 1"
            )

    def reload_if_asked(self, arguments: list[str]) -> None:
        """With --reload, rerun Python with these arguments after each edit. Only that process returns."""
        if self._reload:
            self.process.reload_on_change(arguments)

    def use_defaults_of(self, app: App, given: Collection[str]) -> None:
        """Take the app's `worker_defaults` for the options that are not among those `given`."""
        allowed = ("concurrency", "processes", "max_tasks", "max_memory")
        options = {option.name: option for option in OPTIONS if option.name in allowed}
        for name, value in app.worker_defaults.items():
            if name not in options:
                raise ConfigError(f"worker_defaults: {name!r} is not one of {', '.join(allowed)}")
            if name not in given:
                self.process = replace(self.process, **{name: options[name].type(value, options[name])})

    def run(self, app: App, target: str) -> None:
        """Run the worker until it stops. Its children load the app from `target`."""
        worker = self.process.create_worker(app, target)
        with app, contextlib.ExitStack() as stack:
            if self._metrics is not None:
                from dibs.launch.monitor import serving

                stack.enter_context(serving(self._metrics, worker, app.client))
            worker.run(self._until_idle)
