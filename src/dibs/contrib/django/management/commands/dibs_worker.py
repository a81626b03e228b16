"""`manage.py dibs_worker`."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

import click
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections
from msgspec.structs import replace

from dibs import App, ConfigError, DibsError
from dibs.client import admin
from dibs.contrib.django import config, project, testing
from dibs.contrib.django.interface import tasks
from dibs.launch.worker import OPTIONS, Launcher

_LEVELS = logging.WARNING, logging.INFO, logging.DEBUG, logging.DEBUG


class Command(BaseCommand):
    help = "Run the project's tasks. SIGTERM or Ctrl-C lets running ones finish; a second one stops them now."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--backend", default="default", metavar="ALIAS", help="Its name in the TASKS setting.")
        for option in OPTIONS:
            about = f"{option.help}  [default: {option.default}]" if option.show_default else option.help
            if option.is_flag:
                add(*option.opts, dest=option.name, action="store_true", help=about)
            else:
                action = "append" if option.multiple else "store"
                add(*option.opts, dest=option.name, action=action, metavar=option.metavar, help=about)
        add("--json", action="store_true", help="Log as JSON.")

    def handle(self, *_: Any, **given: Any) -> None:
        try:
            level = _LEVELS[given["verbosity"]]
            launcher = Launcher(**_checked(given), log_level=level, log_json=given["json"])
            launcher.reload_if_asked(sys.orig_argv[1:])
            try:
                _work(
                    given["backend"], launcher, [name for name, value in given.items() if value is not None]
                )
            finally:
                if self._called_from_command_line:  # type: ignore[attr-defined]
                    launcher.process.limit_exit()
        except click.UsageError as error:
            raise CommandError(error.format_message()) from None
        except (DibsError, ImproperlyConfigured) as error:
            raise CommandError(str(error)) from None


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """Converted here and not by the parser, which the keywords of `call_command` do not go through."""
    values = {name: value for name, value in given.items() if value is not None}
    command = click.Command("dibs_worker", params=[*OPTIONS])
    return command.make_context(command.name, [], default_map=values).params


def _uses_test_store(alias: str) -> bool:
    """Return whether dibs has chosen the store for a test, which other processes know nothing of."""
    given = config.current(alias)
    return testing.is_active() and not (given and given.test_location)


def _check_reach(alias: str, app: App, children: int) -> None:
    """Refuse a worker that could not see the tasks, or whose handlers would see another database."""
    given = config.current(alias)
    if _uses_test_store(alias):
        if children:
            raise ConfigError(
                "a worker's children would load the real settings, and not use the test database; in a test, "
                "leave --processes out, or use dibs.testing.Harness"
            )
    elif given and given.database and admin.is_in_memory(app.client):
        raise ConfigError(
            f"DATABASES[{given.database!r}] is in memory, where no other process can enqueue or run a task; "
            "give it the NAME of a file"
        )


def _work(alias: str, launcher: Launcher, given: list[str]) -> None:
    app = project.load(alias)
    launcher.use_defaults_of(app, given)
    if _uses_test_store(alias) and "processes" not in given:
        launcher.process = replace(launcher.process, processes=0)
    process = launcher.process
    _check_reach(alias, app, process.processes)
    if process.processes and not getattr(settings, "SETTINGS_MODULE", None):
        raise ConfigError(
            "children need $DJANGO_SETTINGS_MODULE; with settings.configure(), give --processes 0"
        )
    if not app.handlers:
        raise ConfigError("found no tasks; put them in an app's tasks.py, or name their MODULES in OPTIONS")
    allowed = tuple(sorted(tasks.task_backends[alias].queues))
    if unknown := [queue for queue in process.queues if allowed and queue not in allowed]:
        raise ConfigError(f"--queue: {unknown[0]!r} is not in the backend's QUEUES: {', '.join(allowed)}")
    os.environ[project.BACKEND] = alias
    for db in connections.all(initialized_only=True):
        if not db.in_atomic_block:
            db.close()  # The supervisor runs no task, and would hold it for good.
    launcher.process = replace(process, queues=process.queues or allowed)
    launcher.run(app, f"{project.__name__}:app")
