"""When a schedule ticks. Instants are microseconds since the epoch.

A local time that the clocks skip ticks at the next valid instant. One that they repeat ticks once, the
first time round.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import count, islice, takewhile
from typing import Annotated

from msgspec import Meta, Struct

from dibs.core import validation
from dibs.errors import InvalidTask

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_PLUS = re.compile(r"(?<=\s)\+(?=\S+$)")
_SECOND = timedelta(seconds=1)


class Times(Struct, frozen=True):
    """A cron expression in a time zone, or a fixed interval."""

    cron: str | None
    # The schedule ticks at each multiple of this since the epoch.
    every: Annotated[int, Meta(gt=0, le=validation.MAX_DURATION)] | None
    tz: str

    def check(self, now: int) -> None:
        if not self.upcoming(now, 1):
            raise InvalidTask(f"cron: {self.cron!r} never comes round")

    def upcoming(self, after: int, most: int) -> list[int]:
        return list(_upcoming(self, after, most))

    def latest(self, after: int, until: int, most: int) -> list[int]:
        """Return the last ticks later than `after` and no later than `until`, newest first."""
        return list(_latest(self, after, until, most))

    def _ticks(self, start: int, *, reverse: bool) -> Iterator[int]:
        """Yield the ticks after `start`, or with `reverse` those at or before it."""
        if self.every:
            last = start - start % self.every
            yield from count(last, -self.every) if reverse else count(last + self.every, self.every)
            return
        zone = self.zone()
        here = validation.moment(start).astimezone(zone)
        local = here.replace(tzinfo=None, microsecond=0, fold=0)
        if reverse:
            # In the second pass through a repeated hour, the later local times of that hour have already
            # ticked.
            local += here.astimezone(UTC) - here.replace(fold=0).astimezone(UTC) + _SECOND
        bound = start + 1 if reverse else start
        for naive in self._local_times(local, reverse):
            tick = _instant(naive, zone)
            if tick < bound if reverse else tick > bound:
                bound = tick
                yield tick

    def zone(self) -> tzinfo:
        """Return the zone `tz`. Raises `InvalidTask` if this machine does not know it."""
        from zoneinfo import ZoneInfo

        try:
            return UTC if self.tz == "UTC" else ZoneInfo(self.tz)
        except (KeyError, ValueError, OSError):
            raise InvalidTask(
                f"tz: {self.tz!r} is not a known time zone; write it like 'Europe/Berlin'"
            ) from None

    def _local_times(self, start: datetime, reverse: bool) -> Iterator[datetime]:
        from cronsim import CronSim, CronSimError

        expression = (self.cron or "").strip()
        # A date matches if its day or its weekday does. With a "+" before the weekday, both must.
        plain = _PLUS.sub("", expression)
        try:
            # cronsim gets naive times, so that this module's rule for clock changes applies to every
            # expression.
            times = CronSim(_NICKNAMES.get(expression.lower(), plain), start, reverse)
        except CronSimError as error:
            raise InvalidTask(
                f"cron: {self.cron!r}: {_fault(expression, error)}; write five fields (minute, hour, day, "
                "month and weekday), or six with the second first"
            ) from None
        times.day_and |= plain != expression
        return times


# Schedules that fall due together mostly have the same times, and finding ticks is most of their cost.
@lru_cache(maxsize=128)
def _upcoming(times: Times, after: int, most: int) -> tuple[int, ...]:
    return tuple(islice(times._ticks(after, reverse=False), most))


@lru_cache(maxsize=128)
def _latest(times: Times, after: int, until: int, most: int) -> tuple[int, ...]:
    return tuple(islice(takewhile(lambda tick: tick > after, times._ticks(until, reverse=True)), most))


def _fault(expression: str, error: Exception) -> str:
    count = len(expression.split())
    if count > 6:
        return f"{count} fields are too many, and there is none for the year"
    return str(error).lower()


def _instant(naive: datetime, zone: tzinfo) -> int:
    first = naive.replace(tzinfo=zone).astimezone(UTC)
    # For a time that the clocks skip, the two folds use the offsets from either side of the change. A binary
    # search between them finds the instant of the change.
    before = naive.replace(tzinfo=zone, fold=1).astimezone(UTC)
    while first - before > _SECOND:
        middle = before + (first - before) // _SECOND // 2 * _SECOND
        if middle.astimezone(zone).replace(tzinfo=None) >= naive:
            first = middle
        else:
            before = middle
    return round(first.timestamp()) * 1_000_000
