"""Declaring the entries of `beat_schedule`, to which `add_periodic_task` adds, as dibs schedules."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from kombu.exceptions import EncodeError

import dibs
from dibs.contrib.celery.beat import ticks
from dibs.contrib.celery.beat.times import times
from dibs.contrib.celery.values import pack

# `relative` rounds an interval to the clock, which dibs always does.
_KEYS = {"task", "schedule", "args", "kwargs", "options", "relative"}
_LONGEST_NAME = 200


def declare(app: Any, declared: set[str]) -> None:
    """Declare the entries that are not in `declared`, and add them to it. Raises `ConfigError`."""
    for name, entry in app.conf.beat_schedule.items():
        if name in declared:
            continue
        try:
            when = checked_times(app, entry)
            handler, payload = ticks.handler_for(app, entry["task"], entry), _payload(name, entry)
            app.dibs.schedule(handler, name=schedule_name(name), payload=payload, **when)
        except (dibs.Unsupported, dibs.InvalidTask) as error:
            raise dibs.ConfigError(f"beat_schedule {name!r}: {error}") from None
        declared.add(name)


def checked_times(app: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the times of an entry. Raises `Unsupported` if any part of it cannot be honoured."""
    if unknown := entry.keys() - _KEYS:
        raise dibs.Unsupported(f"dibs does not honour its key {min(unknown)!r}; remove that")
    if not isinstance(entry.get("task"), str) or "schedule" not in entry:
        raise dibs.Unsupported("give it a 'schedule', and a task's name as 'task'")
    return times(entry["schedule"], app.timezone)


def schedule_name(name: str) -> str:
    """An entry that `add_periodic_task` was given no name for is named by its call, which may be long."""
    if len(name) <= _LONGEST_NAME and name.isprintable():
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
    return f"{' '.join(name.split())[: _LONGEST_NAME - 13]} {digest}"


def _payload(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    call = {key: entry[key] for key in ("args", "kwargs", "options") if entry.get(key)}
    try:
        # With the whole call in the tick, a worker of another app, or of an older deploy, can send it.
        return {"task": entry["task"], "call": pack(call)}
    except EncodeError:  # It holds code, such as a `BeatLazyFunc`.
        return {"task": entry["task"], "entry": name}
