"""Checking a schedule that the code declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dibs.app.handler import Handler
from dibs.core import building, schedules
from dibs.core.cron import Times
from dibs.core.schedules import Schedule
from dibs.errors import InvalidTask, shown


def declare(
    handler: Handler[Any, Any, Any],
    times: Times,
    payload: Mapping[str, Any] | None,
    catch_up: int,
    skip_if_running: bool,
) -> Callable[[], Schedule]:
    """Check the arguments of `App.schedule`, and return a function that builds their schedule.

    It is built when it is needed, because the handler's `on_failure` may name one that is registered later.
    """
    if not isinstance(handler, Handler):
        raise InvalidTask(f"handler: expected a function marked @app.task, got {shown(handler)}")
    if handler._options.key or handler._options.connection is not None:
        raise InvalidTask("key: every tick is a task of its own, so a schedule takes no key or connection")
    if payload is not None and not isinstance(payload, Mapping):
        raise InvalidTask(f"payload: expected a dict of keyword arguments, got {shown(payload)}")
    data, outputs = handler._signature.encode(payload or {}, handler._app._session.max_payload)
    if outputs:
        raise InvalidTask("payload: a schedule cannot take another task's .output")

    def build() -> Schedule:
        resolved = handler._with_known_hook(handler._options)
        params = building.insert_params(handler.name, data, resolved, defaults=handler._signature.defaults)
        return schedules.define(times, params, catch_up, bool(skip_if_running), stored=False)

    build()  # This refuses a key that cannot be filled now, and not at the first tick.
    return build
