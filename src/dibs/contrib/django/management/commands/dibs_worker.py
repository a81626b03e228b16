"""`manage.py dibs_worker`."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from dibs import ConfigError, DibsError, checks
from dibs.contrib.django import project
from dibs.contrib.django.interface import tasks
from dibs.worker import logs, reloader
from dibs.worker.supervisor import Brood, Supervisor

_LEVELS = logging.WARNING, logging.INFO, logging.DEBUG, logging.DEBUG


class Command(BaseCommand):
    help = "Run the project's tasks. SIGTERM or Ctrl-C lets running ones finish; a second one stops them now."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--backend", default="default", metavar="ALIAS", help="Its name in the TASKS setting.")
        add("--queue", action="append", metavar="NAME", help="Repeatable. Default: the backend's QUEUES.")
        add("--concurrency", type=int, default=16, help="Slots in each process. Default: 16.")
        add("--processes", type=int, default=1, help="Children that run tasks. Default: 1.")
        add(
            "--lease", type=float, default=30, help="Seconds that a dead worker keeps its tasks. Default: 30."
        )
        add("--grace", type=float, default=30, help="Seconds that tasks get to end at shutdown. Default: 30.")
        add("--until-idle", action="store_true", help="Exit once nothing is due, running or to be retried.")
        add("--max-tasks", type=int, help="Replace a child after this many tasks.")
        add("--max-memory", type=int, metavar="MB", help="Replace a child that has grown past this.")
        add("--name", help="The name that its claims carry.")
        add("--reload", action="store_true", help="Restart when a Python file below this folder changes.")
        add("--json", action="store_true", help="Log as JSON.")

    def handle(self, *_: Any, **given: Any) -> None:
        level = _LEVELS[given["verbosity"]]
        logs.configure(level, given["json"])
        if given["reload"] and not os.environ.pop(reloader.RELOADED, None):
            sys.exit(reloader.run([sys.executable, *sys.orig_argv[1:]]))
        try:
            self._work(given["backend"], _brood(given, level), given)
        except DibsError as error:
            raise CommandError(str(error)) from None

    def _work(self, alias: str, brood: Brood, given: dict[str, Any]) -> None:
        app = project.load(alias)
        if not app.handlers:
            raise ConfigError(
                "found no tasks; put them in an app's tasks.py, or name their MODULES in OPTIONS"
            )
        allowed = sorted(tasks.task_backends[alias].queues)
        if unknown := [queue for queue in given["queue"] or () if allowed and queue not in allowed]:
            raise ConfigError(f"--queue: {unknown[0]!r} is not in the backend's QUEUES: {', '.join(allowed)}")
        os.environ[project.BACKEND] = alias
        connections.close_all()  # the supervisor runs no task, and would hold them for good
        queues = given["queue"] or allowed or None
        with app:
            worker = Supervisor(
                app, brood, given["concurrency"], queues, given["lease"], given["grace"], given["name"]
            )
            worker.run(given["until_idle"])


def _brood(given: dict[str, Any], level: int) -> Brood:
    processes = checks.integer("--processes", given["processes"], 0)
    max_tasks, max_memory = (
        None if given[name] is None else checks.integer(f"--{name.replace('_', '-')}", given[name], 1)
        for name in ("max_tasks", "max_memory")
    )
    if not processes and (max_tasks or max_memory):
        raise ConfigError("--max-tasks and --max-memory replace children, so they need --processes 1")
    if processes and not getattr(settings, "SETTINGS_MODULE", None):
        raise ConfigError(
            "children need $DJANGO_SETTINGS_MODULE; with settings.configure(), give --processes 0"
        )
    target = f"{project.__name__}:app"
    return Brood(target, processes, level, given["json"], max_tasks, max_memory and max_memory << 20)
