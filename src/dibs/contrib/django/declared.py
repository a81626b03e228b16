"""The tasks that the project declares. A name from the store is only ever looked up here."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import autodiscover_modules

from dibs import Backoff, Debounce, Duration, Limit, Order
from dibs.contrib.django.interface import base

# `@task(...)` takes these beside Django's own keywords, and OPTIONS can give each a default.
TASK_OPTIONS = ("max_attempts", "backoff", "timeout", "keep", "expires", "limit", "fair", "order", "debounce")

known: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DibsTask(base.Task):  # type: ignore[misc]
    max_attempts: int | None = None
    backoff: Duration | Backoff | None = None
    timeout: Duration | None = None
    keep: Duration | None = None
    expires: Duration | None = None
    limit: Limit | tuple[Limit, ...] | None = None
    fair: str | None = None
    order: str | Order | None = None
    debounce: Debounce | None = None
    isolate: bool = False
    retry_on: Any = None
    key: str | None = None

    def using(self, **changes: Any) -> Any:
        keys = {name: changes.pop(name, None) for name in ("key", "fair", "order", "debounce")}
        task = super().using(**changes)
        given = {name: value for name, value in keys.items() if value is not None}
        return dataclasses.replace(task, **given) if given else task


def remember(task: Any) -> None:
    """Register a task under its name. Only the first counts, since later ones are copies made by `using`."""
    known.setdefault(task.module_path, task)


def discover(modules: Iterable[str]) -> None:
    """Import each app's `tasks`, the URLconf and so the views, and the modules that the settings name."""
    autodiscover_modules("tasks")
    names = [*modules, *filter(None, [getattr(settings, "ROOT_URLCONF", None)])]
    for name in names:
        import_module(name)
    # A task declared for another kind of backend has not passed through ours, but `using` can send it here.
    for name in (*names, *(f"{config.name}.tasks" for config in apps.get_app_configs())):
        for value in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
            if issubclass(type(value), base.Task):
                remember(value)
