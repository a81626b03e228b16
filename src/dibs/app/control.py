"""What a handler raises to say how its attempt should end."""

from __future__ import annotations

from dibs.core import validation
from dibs.core.records import Status, Wait
from dibs.core.validation import Duration
from dibs.errors import DibsError, InvalidState, InvalidTask, TooLarge


class Retry(DibsError):
    """Raise this in a handler to fail the attempt, and say how long to wait before the next.

    It counts against `max_attempts` as any error does, so on the last attempt it makes a dead letter. It is
    retried whatever `retry_on` says. To run again with no attempt used, raise `Snooze`.
    """

    def __init__(self, delay: Duration | None = None, message: str = "the handler asked to be retried"):
        """Retry after `delay`, by default the task's backoff. `message` is recorded as the error."""
        super().__init__(message)
        self._delay = None if delay is None else validation.duration("delay", delay)


class Snooze(DibsError):
    """Raise this in a handler to run it again later, with no attempt used."""

    def __init__(self, delay: Duration, hold: str | None = None) -> None:
        """Run again after `delay`. `hold` is the key of a limit that is to start no task for as long."""
        super().__init__("the handler asked to run later")
        self._delay = validation.duration("delay", delay)
        self.hold = None if hold is None else validation.text("hold", hold, validation.MAX_KEY)
        """The key of the limit to hold, as it was declared or with its arguments filled in."""


class Fatal(DibsError):
    """Raise this in a handler to make the task a dead letter at once, whatever attempts it has left."""


class Unstorable(InvalidTask):
    """A step's value cannot be stored or read. There is no retry, since that would repeat the effect."""


class TooManySteps(TooLarge):
    """The task cannot store another step, and could not in a retry either."""


class Diverged(InvalidState):
    """A resumed run cannot take the branch that an earlier run took, and neither could a retry."""


class Suspend(BaseException):
    """Ends the claim while the task waits. It is not an `Exception`, so that handlers do not swallow it."""

    def __init__(self, status: Status, awaits: str, delay: int | None, wait: Wait | None = None) -> None:
        super().__init__(awaits)
        self.status, self.awaits, self.delay, self.wait = status, awaits, delay, wait


class GiveBack(Suspend):
    """Returns the task to the queue before a step that a worker's shutdown might interrupt."""

    def __init__(self) -> None:
        super().__init__(Status.QUEUED, "another worker", None)
