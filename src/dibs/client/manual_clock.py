"""`ManualClock`: a store's time in tests."""

from __future__ import annotations

import time
from datetime import datetime, timedelta

from dibs.core import validation
from dibs.core.validation import Duration
from dibs.errors import InvalidTask

_EPOCH = validation.moment(0)
_MICROSECOND = timedelta(microseconds=1)


class ManualClock:
    """A clock that stands still until `now` is set. It starts at `start`, or at the present second.

    Raises `InvalidTask` if `start` is not an aware datetime.
    """

    def __init__(self, start: datetime | None = None) -> None:
        offset = int(time.time()) * 1_000_000 if start is None else validation.instant("start", start)
        self.now: datetime = validation.moment(offset)
        """The time that the store sees. Set it to move the clock."""

    def target(self, by: Duration | datetime, argument: str = "by") -> datetime:
        """Return the time after a duration, or an instant in UTC. The clock does not move.

        Raises `InvalidTask`, which names `argument`, for any other value and for one in the past.
        """
        if not isinstance(by, datetime):
            return self.now + _MICROSECOND * validation.duration(argument, by)
        if (target := validation.moment(validation.instant(argument, by))) < self.now:
            raise InvalidTask(
                f"{argument}: the clock is at {self.now} and cannot go back; give an earlier start"
            )
        return target

    def _microseconds(self) -> int:
        return (self.now - _EPOCH) // _MICROSECOND
