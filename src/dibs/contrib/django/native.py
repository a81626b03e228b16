"""`dibs.contrib.django.app`: the project's own dibs handlers, beside its `django.tasks` tasks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import dibs
from dibs.app import introspection
from dibs.contrib.django import config, framework, running
from dibs.contrib.django.interface import Task


class DjangoApp(dibs.App):
    """A `dibs.App` that is set up from the `TASKS` setting. Import the project's as `app`.

    A handler's name is its dotted path, and the backend's `OPTIONS` give its options their defaults.
    """

    def __init__(self, alias: str) -> None:
        """Share the handlers and the store of the backend `TASKS[alias]`."""
        self._framework = framework.of(alias)
        # The backend's `dibs_app` stays a plain app, since stored tasks have the short names that it gives.
        vars(self).update(vars(self._framework.app))
        introspection.set_declaration_hook(self, self._name_and_options)

    def _name_and_options(
        self, function: Any, name: str | None, options: dibs.Options
    ) -> tuple[str | None, dibs.Options]:
        if name is None and hasattr(function, "__qualname__"):
            name = f"{function.__module__}.{function.__qualname__}"
        given = config.current(self._framework.alias)
        merged: Any = {**(given.defaults if given else {}), **options}
        queue = merged.get("queue") or "default"
        if given and given.queues and queue not in given.queues:
            raise dibs.InvalidTask(
                f"queue: {queue!r} is not in the backend's QUEUES, so dibs_worker would not serve {name!r}; "
                "add it there"
            )
        return name, merged

    def schedule(
        self,
        handler: dibs.Handler[Any, Any, Any] | Task[Any, Any],
        cron: str | None = None,
        *,
        every: dibs.Duration | None = None,
        tz: str = "UTC",
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        catch_up: int = 1,
        skip_if_running: bool = False,
    ) -> None:
        """Do what `App.schedule` does, and raise the same, for a handler or a `django.tasks` task.

        For either, `payload` holds the keyword arguments.
        """
        if isinstance(handler, Task):
            payload = running.payload_of(handler, payload)
            handler = running.handler_of(self._framework, handler)
        super().schedule(
            handler,
            cron,
            every=every,
            tz=tz,
            name=name,
            payload=payload,
            catch_up=catch_up,
            skip_if_running=skip_if_running,
        )


@functools.cache
def default_app() -> DjangoApp:
    return DjangoApp("default")
