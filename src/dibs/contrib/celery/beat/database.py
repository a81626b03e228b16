"""Importing django-celery-beat's periodic tasks as stored schedules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from typing import Any, Literal

from kombu.utils import json
from msgspec import Struct

import dibs
from dibs.contrib.celery.beat import ticks
from dibs.contrib.celery.beat.entries import schedule_name
from dibs.contrib.celery.beat.times import SOLAR, crontab_times
from dibs.contrib.celery.values import pack

Result = Literal["imported", "skipped", "refused", "stale"]

_PAGE = 500


class Row(Struct, frozen=True):
    """What became of one periodic task."""

    name: str
    result: Result
    detail: str = ""


def import_rows(app: Any, *, dry_run: bool = False) -> Iterator[Row]:
    """Store a schedule for each periodic task that can have one, and yield what became of each.

    Last come the schedules of earlier imports that no longer have such a row. They are left as they are.
    """
    imported = set()
    for model in _periodic_tasks():
        try:
            row = _import(app, model, dry_run)
        except (dibs.Unsupported, dibs.InvalidTask, ValueError) as error:
            row = Row(model.name, "refused", str(error))
        if row.result == "imported":
            imported.add(schedule_name(model.name))
        yield row
    after = None
    while page := app.dibs.client.schedules(upcoming=1, limit=_PAGE, after=after):
        after = page[-1].name
        for one in page:
            if one.stored and one.task == ticks.TICK and one.name not in imported:
                yield Row(one.name, "stale", "an earlier import stored it; `dibs delete-schedule` removes it")


def _periodic_tasks() -> Iterator[Any]:
    try:
        from django.apps import apps

        model = apps.get_model("django_celery_beat", "PeriodicTask")
    except Exception as error:
        raise dibs.ConfigError(
            f"django-celery-beat's models cannot be loaded ({error}); keep it in INSTALLED_APPS for the "
            "import, and set DJANGO_SETTINGS_MODULE"
        ) from None
    rows = model.objects.select_related("interval", "crontab", "solar", "clocked").order_by("name")
    yield from rows.iterator()


def _import(app: Any, model: Any, dry_run: bool) -> Row:
    if reason := _why_skipped(app, model):
        return Row(model.name, "skipped", reason)
    when, call = _times(app, model), _call(model)
    payload = {"task": model.task, "call": pack(call)}
    bounds = {"not_before": model.start_time, "not_after": model.expires}
    payload |= {key: _aware(app, moment) for key, moment in bounds.items() if moment}
    handler, name = ticks.handler_for(app, model.task, call), schedule_name(model.name)
    notes = (
        [] if model.task in app.tasks else [f"this app has no task {model.task!r}, so another must run it"]
    )
    # A dry run stores into memory, so that it meets every check of a real one.
    with dibs.Client("memory://") if dry_run else nullcontext(app.dibs.client) as client:
        _refuse_taken(app.dibs.client, name)
        stored = client.put_schedule(name, handler, payload=payload, **when)
        if not model.enabled:
            client.pause_schedule(name)
            notes.append("paused, since it is disabled")
        elif stored.paused:
            notes.append("it stays paused until `dibs resume-schedule`")
    return Row(model.name, "imported", "; ".join(notes))


def _why_skipped(app: Any, model: Any) -> str | None:
    if model.name in app.conf.beat_schedule:  # The database scheduler copies those into its table.
        return "beat_schedule declares it, so workers fire it already"
    if model.task == "celery.backend_cleanup":
        return "dibs deletes old results by itself"
    if model.expires and _aware(app, model.expires) <= datetime.now(UTC):
        return "it has expired"
    if model.one_off and (model.total_run_count or not model.enabled):
        return "it runs only once, and has run or is disabled"
    return None


def _times(app: Any, model: Any) -> dict[str, Any]:
    if model.one_off or model.clocked:
        raise dibs.Unsupported("it runs only once, and a schedule repeats; send it with apply_async(eta=...)")
    if model.solar:
        raise dibs.Unsupported(SOLAR)
    if model.interval:
        return {"every": model.interval.schedule.run_every}
    if model.crontab:
        crontab = model.crontab.schedule
        # With DJANGO_CELERY_BEAT_TZ_AWARE off, the row's own zone does not count.
        return crontab_times(crontab, vars(crontab).get("tz") or app.timezone)
    raise dibs.Unsupported("it has no schedule")


def _call(model: Any) -> dict[str, Any]:
    options = {name: getattr(model, name) for name in ("queue", "exchange", "routing_key", "priority")}
    options["expires"] = model.expires or model.expire_seconds
    options["headers"] = _parsed(model, "headers", dict) | {"periodic_task_name": model.name}
    return {
        "args": _parsed(model, "args", list),
        "kwargs": _parsed(model, "kwargs", dict),
        "options": {name: value for name, value in options.items() if value not in (None, "")},
    }


def _parsed(model: Any, field: str, kind: type) -> Any:
    try:
        value = json.loads(getattr(model, field) or "null")
    except ValueError as error:
        raise dibs.InvalidTask(f"its {field} are not JSON: {error}") from None
    if value and not isinstance(value, kind):
        raise dibs.InvalidTask(f"its {field} are not a JSON {'array' if kind is list else 'object'}")
    return value or kind()


def _aware(app: Any, moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=app.timezone)


def _refuse_taken(client: dibs.Client, name: str) -> None:
    with suppress(dibs.ScheduleNotFound):
        if (task := client.get_schedule(name).task) != ticks.TICK:
            raise dibs.InvalidTask(f"a schedule of {task!r} already has this name; rename one of them")
