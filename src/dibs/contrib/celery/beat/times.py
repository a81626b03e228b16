"""From one of Celery's schedule objects to the times of a dibs schedule."""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import groupby
from typing import Any

from celery import schedules

import dibs

SOLAR = "dibs has no solar schedules; have a daily task find the time, and call apply_async(eta=...)"

# A subclass that overrides one of these has times of its own.
_TIMING_METHODS = ("is_due", "remaining_delta", "remaining_estimate", "now")


def times(schedule: Any, zone: tzinfo) -> dict[str, Any]:
    """Return `cron` and `tz`, or `every`, for `App.schedule`. Raises `Unsupported` if there are none."""
    if isinstance(schedule, int | float | timedelta) and not isinstance(schedule, bool):
        return {"every": schedule}
    if isinstance(schedule, schedules.solar):
        raise dibs.Unsupported(SOLAR)
    base = next(
        (kind for kind in (schedules.crontab, schedules.schedule) if isinstance(schedule, kind)), None
    )
    kind = type(schedule)
    if base is None or any(getattr(kind, name, 0) is not getattr(base, name, 0) for name in _TIMING_METHODS):
        raise dibs.Unsupported(
            f"the schedule is a {kind.__name__}, and dibs can read only a crontab, a timedelta or a number "
            "of seconds; use one of those, and have the task return early when it is not due"
        )
    if base is schedules.schedule:
        return {"every": schedule.run_every}
    if schedule.nowfun is not None:
        raise dibs.Unsupported(
            "dibs goes by the store's clock, and cannot call nowfun; for a time zone other than the app's, "
            "use `dibs put-schedule --tz`"
        )
    return crontab_times(schedule, zone)


def crontab_times(crontab: Any, zone: tzinfo) -> dict[str, Any]:
    """Celery has already expanded each field to a set, so its own reading of the syntax holds."""
    day, weekday = _field(crontab.day_of_month, 1, 31), _field(crontab.day_of_week, 0, 6)
    hour, month = _field(crontab.hour, 0, 23), _field(crontab.month_of_year, 1, 12)
    # In Celery a date must match both the day and the weekday, where cron takes either.
    both = "+" if "*" not in (day, weekday) else ""
    # dibs passes over the hour that the end of summer time repeats, but Celery fires in it. UTC has none.
    same_in_utc = hour == day == month == weekday == "*" and _same_minutes_in_utc(crontab.minute, zone)
    return {
        "cron": f"{_field(crontab.minute, 0, 59)} {hour} {day} {month} {both}{weekday}",
        "tz": "UTC" if same_in_utc else _zone_name(zone),
    }


def _field(values: Collection[int], lowest: int, highest: int) -> str:
    ordered = sorted(values)
    if not ordered:
        raise dibs.Unsupported("a field of its crontab is empty, so it never comes round")
    if len(ordered) == highest - lowest + 1:
        return "*"
    step = ordered[1] - ordered[0] if len(ordered) > 2 else 1
    if step > 1 and ordered == list(range(lowest, highest + 1, step)):
        return f"*/{step}"
    runs = [[value for _, value in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _same_minutes_in_utc(minutes: Collection[int], zone: tzinfo) -> bool:
    year = datetime.now(UTC).year
    offsets = {datetime(year, month, 1, tzinfo=UTC).astimezone(zone).utcoffset() for month in range(1, 13)}
    shifts = {(offset or timedelta()) // timedelta(minutes=1) for offset in offsets}
    return all((minute - shift) % 60 in minutes for minute in minutes for shift in shifts)


def _zone_name(zone: tzinfo) -> str:
    # zoneinfo calls the name a key, and pytz a zone.
    name = "UTC" if zone is UTC else getattr(zone, "key", None) or getattr(zone, "zone", None)
    if not name:
        raise dibs.Unsupported(
            "its time zone has no name, and workers on other machines must agree on it; set the app's "
            "`timezone` to one such as 'Europe/Berlin'"
        )
    return str(name)
