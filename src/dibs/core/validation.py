"""Checks of arguments. Each returns the value in the form that dibs uses, or raises `InvalidTask` with the
field's name and the cause.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from dibs.core.records import DAY, SECOND, Status
from dibs.errors import InvalidTask
from dibs.errors import shown as shown

MAX_NAME = 200
MAX_KEY = 1_000
MAX_DURATION = 36_500 * DAY
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_INSTANT = datetime(2150, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


Duration = float | timedelta
"""A length of time: a number of seconds, or a `timedelta`."""


def text(field: str, value: object, longest: int = MAX_NAME) -> str:
    if not isinstance(value, str):
        raise InvalidTask(f"{field}: expected a string, got {shown(value)}")
    if len(value) > longest:
        raise InvalidTask(f"{field}: {len(value):,} characters is over the limit of {longest:,}")
    if not value or value.isspace():
        raise InvalidTask(f"{field}: must not be empty")
    if not value.isprintable() and not is_storable(value):
        raise InvalidTask(f"{field}: {shown(value)} holds a NUL or a lone surrogate, which no store can keep")
    return str.__str__(value) if type(value) is not str else value


def is_storable(value: str) -> bool:
    return not _UNSTORABLE.search(value)


def texts(field: str, values: str | Iterable[str]) -> list[str]:
    if isinstance(values, str):
        values = [values]
    if not isinstance(values, Iterable):
        raise InvalidTask(f"{field}: expected a list of strings, got {shown(values)}")
    return list(dict.fromkeys(text(field, value) for value in values))


def integer(field: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidTask(f"{field}: expected a whole number, got {shown(value)}")
    if not least <= value <= most:
        raise InvalidTask(f"{field}: must be from {least:,} to {most:,}, got {shown(value)}")
    return int(value)


def number(field: str, value: object, *, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidTask(f"{field}: expected a number, got {shown(value)}")
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidTask(f"{field}: must be a finite number, got {value}")
    if value < 0 or (positive and not value):
        raise InvalidTask(
            f"{field}: must {'be above zero' if positive else 'not be negative'}, got {shown(value)}"
        )
    if value > 1e15:
        raise InvalidTask(f"{field}: {shown(value)} is too large")
    return float(value)


def duration(field: str, value: object, *, positive: bool = False) -> int:
    """Convert seconds or a timedelta to microseconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidTask(f"{field}: expected seconds or a timedelta, got {shown(value)}")
    micros = round(number(field, value, positive=positive) * SECOND)
    if micros > MAX_DURATION:
        raise InvalidTask(f"{field}: must be at most 100 years, got {value} seconds")
    return max(micros, 1) if positive else micros


def seconds(field: str, value: object, *, positive: bool = False) -> float:
    return duration(field, value, positive=positive) / SECOND


def instant(field: str, value: object, *, clamp: bool = False) -> int:
    """Convert an aware datetime to microseconds since the epoch.

    With `clamp`, one that no store can keep, such as `datetime.min`, gives the nearest that they can.
    """
    if not isinstance(value, datetime):
        raise InvalidTask(f"{field}: expected an aware datetime, got {shown(value)}")
    if value.utcoffset() is None:
        raise InvalidTask(f"{field}: {value} is naive; give it a time zone, such as tzinfo=datetime.UTC")
    if clamp:
        value = min(max(value, _EPOCH), _LAST_INSTANT)
    elif not _EPOCH <= value < _LAST_INSTANT:
        raise InvalidTask(f"{field}: must be between the years 1970 and 2149, got {value}")
    return (value - _EPOCH) // _MICROSECOND


def moment(micros: int) -> datetime:
    """Convert microseconds since the epoch to a datetime in UTC."""
    return _EPOCH + _MICROSECOND * micros


def status(value: object) -> Status:
    if isinstance(value, str) and value in Status._value2member_map_:
        return Status(value)
    raise InvalidTask(f"status: {shown(value)} is not one of {', '.join(Status)}")
