"""A schedule as the code declares it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from dibs.app.handler import Handler
from dibs.core import building, validation
from dibs.core.cron import Times
from dibs.core.ids import derive, digest
from dibs.core.records import InsertParams
from dibs.core.validation import Duration
from dibs.errors import InvalidTask, shown


class Schedule(Struct, frozen=True):
    name: str
    handler: Handler[Any, Any, Any]
    times: Times
    payload: bytes
    catch_up: int
    skip_if_running: bool

    @property
    def fingerprint(self) -> str:
        """A digest of the definition, by which workers notice that it has changed."""
        return derive(self.handler.name, repr(self.times), digest(self.payload))

    def params(self, tick: int) -> InsertParams:
        """Return the task to enqueue for one tick."""
        resolved = self.handler._with_known_hook(self.handler._options)
        defaults = self.handler._signature.defaults
        params = building.insert_params(
            self.handler.name, self.payload, resolved, (), {"tick": str(tick)}, defaults
        )
        params.run_at = tick + resolved.delay
        return params


def declare(
    handler: Handler[Any, Any, Any],
    cron: str | None,
    every: Duration | None,
    tz: str,
    name: str | None,
    payload: Mapping[str, Any] | None,
    catch_up: int,
    skip_if_running: bool,
) -> Schedule:
    """Check the arguments of `App.schedule`, and return the schedule that they describe."""
    if not isinstance(handler, Handler):
        raise InvalidTask(f"handler: expected a function marked @app.task, got {shown(handler)}")
    if (cron is None) == (every is None):
        raise InvalidTask("cron: give either cron or every")
    if handler._options.key or handler._options.connection is not None:
        raise InvalidTask("key: every tick is a task of its own, so a schedule takes no key or connection")
    if payload is not None and not isinstance(payload, Mapping):
        raise InvalidTask(f"payload: expected a dict of keyword arguments, got {shown(payload)}")
    times = Times(
        None if cron is None else validation.text("cron", cron),
        None if every is None else validation.duration("every", every, positive=True),
        validation.text("tz", getattr(tz, "key", tz)),
    )
    times.check(time.time_ns() // 1_000)
    data, outputs = handler._signature.encode(payload or {}, handler._app._session.max_payload)
    if outputs:
        raise InvalidTask("payload: a schedule cannot take another task's .output")
    schedule = Schedule(
        handler.name if name is None else validation.text("name", name),
        handler,
        times,
        data,
        validation.integer("catch_up", catch_up, 0, 1_000),
        skip_if_running,
    )
    schedule.params(0)  # This refuses a key that cannot be filled now, and not at the first tick.
    return schedule
