"""What a handler raises to say how its attempt should end."""

from __future__ import annotations

from dibs.core import validation
from dibs.core.records import Status
from dibs.core.validation import Duration
from dibs.errors import DibsError, InvalidState, InvalidTask


class Retry(DibsError):
    """Fail this attempt, and make the next after `delay` (None: the task's backoff)."""

    def __init__(self, delay: Duration | None = None, message: str = "the handler asked to be retried"):
        super().__init__(message)
        self._delay = None if delay is None else validation.duration("delay", delay)


class Snooze(DibsError):
    """Run again after `delay`, with no attempt used. `hold` names a limit to stop for as long."""

    def __init__(self, delay: Duration, hold: str | None = None) -> None:
        super().__init__("the handler asked to run later")
        self._delay = validation.duration("delay", delay)
        self.hold = None if hold is None else validation.text("hold", hold, validation.MAX_KEY)


class Fatal(DibsError):
    """Go to the dead letters now, whatever attempts are left."""


class Unstorable(InvalidTask):
    """A step's value cannot be kept or read. A retry would only repeat its effect, so there is none."""


class Diverged(InvalidState):
    """A resumed run cannot take the branch that an earlier run took. A retry could not either."""


class Suspend(BaseException):
    """Ends the claim while the task waits. Not an `Exception`, so that handlers do not swallow it."""

    def __init__(self, status: Status, awaits: str, delay: int | None) -> None:
        super().__init__(awaits)
        self.status, self.awaits, self.delay = status, awaits, delay


class GiveBack(Suspend):
    """Ends the claim before a step that the end of a shutdown's grace might cut short."""

    def __init__(self) -> None:
        super().__init__(Status.QUEUED, "another worker", None)
