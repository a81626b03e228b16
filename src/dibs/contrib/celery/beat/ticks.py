"""The dibs task that a tick makes. It calls `apply_async`, as beat does.

So a periodic task gets its routes, its base class and the publish signals, like any other call.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import dibs
from dibs.contrib.celery.values import unpack

TICK = "dibs.celery.beat"
# A tick overtakes its queue, so that the task which it sends waits there only once.
_PRIORITY = 1_000_000


def register(app: Any, dibs_app: dibs.App) -> None:
    """Give `dibs_app` the handler of ticks."""

    @dibs_app.task(name=TICK, priority=_PRIORITY)
    def tick(
        task: str,
        call: Any = None,
        entry: str | None = None,
        not_before: datetime | None = None,
        not_after: datetime | None = None,
    ) -> str | None:
        """Send `task` as the packed `call` says, or else this `entry` of `beat_schedule`. Returns its id."""
        ctx = dibs.context()
        at = ctx.tick or datetime.now(UTC)
        if (not_before and at < not_before) or (not_after and at >= not_after):
            return None
        app.set_current()
        given = unpack(call) if entry is None else app.conf.beat_schedule[entry]
        # What a step enqueues is stored together with the step, so a crash cannot send the task twice.
        return ctx.step("send", _send, app, task, given, at)


def handler_for(app: Any, task: str, given: Mapping[str, Any]) -> Any:
    """Return the handler of ticks, set to the task's own queue, since some worker must serve that."""
    known = app.tasks.get(task)
    options = {name: getattr(known, name, None) for name in ("queue", "exchange", "routing_key")}
    options = {name: value for name, value in options.items() if value} | dict(given.get("options") or {})
    route = app.amqp.router.route(options, task, given.get("args") or (), given.get("kwargs") or {}, known)
    queue = route.get("queue") or app.amqp.default_queue
    return app.dibs.handlers[TICK].using(queue=queue.name)


def _send(app: Any, name: str, given: Mapping[str, Any], at: datetime) -> str | None:
    args = [_evaluated(value) for value in given.get("args") or ()]
    kwargs = {key: _evaluated(value) for key, value in (given.get("kwargs") or {}).items()}
    options = dict(given.get("options") or {})
    options["headers"] = {**(options.get("headers") or {}), "celery_beat_task": True}
    task = app.tasks.get(name)
    # Beat would have sent it at the tick, so the time that the tick waited for a worker counts.
    if isinstance(expires := options.get("expires", task and task.expires), int | float):
        options["expires"] = at + timedelta(seconds=expires)
    sent = task.apply_async(args, kwargs, **options) if task else app.send_task(name, args, kwargs, **options)
    return getattr(sent, "id", None)


def _evaluated(value: Any) -> Any:
    from celery.beat import BeatLazyFunc  # It is slow to import, and producers never need it.

    return value() if isinstance(value, BeatLazyFunc) else value
