"""What a handler raises to say how its attempt should end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dibs.core import validation
from dibs.core.records import Permit, Status, Wait
from dibs.core.validation import Duration
from dibs.errors import DibsError, InvalidState, InvalidTask, TooLarge, shown


class Retry(DibsError):
    """Raise this in a handler to fail the attempt, and say how long to wait before the next.

    It counts against `max_attempts` as any error does, so on the last attempt it makes a dead letter. It is
    retried whatever `retry_on` says. To run again with no attempt used, raise `Snooze`. In a step that has
    tries left, it fails only that try.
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


class StepInterrupted(DibsError):
    """A step has no tries left, and its last was cut short, as by a crash. It may have had effects."""


class Unstorable(InvalidTask):
    """A step's value cannot be stored or read. There is no retry, since that would repeat the effect."""


class TooManySteps(TooLarge):
    """The task cannot store another step, and could not in a retry either."""


class Diverged(InvalidState):
    """A resumed run cannot take the branch that an earlier run took, and neither could a retry."""


class EndRun(BaseException):
    """Ends a run that has not failed. It is not an `Exception`, so that handlers do not swallow it."""


class Suspend(EndRun):
    """Ends the claim while the task waits."""

    wanted: Permit | None = None

    def __init__(self, status: Status, awaits: str, delay: int | None, wait: Wait | None = None) -> None:
        super().__init__(awaits)
        self.status, self.awaits, self.delay, self.wait = status, awaits, delay, wait


class Gathering(Suspend):
    """Ends the claim until the tasks of a gather have ended. `unfinished` is one that has not."""

    def __init__(self, awaits: str, unfinished: str) -> None:
        super().__init__(Status.WAITING, awaits, None)
        self.unfinished = unfinished


class GiveBack(Suspend):
    """Returns the task to the queue before a step that a worker's shutdown might interrupt."""

    def __init__(self) -> None:
        super().__init__(Status.QUEUED, "another worker", None)


class BackingOff(Suspend):
    """Waits for the next try of a step."""

    def __init__(self, step: str, delay: int) -> None:
        super().__init__(Status.QUEUED, step, delay)


class WantsPermit(Suspend):
    """Waits for a step's limits to have room."""

    def __init__(self, permit: Permit) -> None:
        super().__init__(Status.QUEUED, permit.step, None)
        self.wanted = permit


class Continue(EndRun):
    """Raise this in a handler to start the same task afresh, so that a long run does not pile up steps.

    The task keeps its id, its history, its stream, its positions in channels, its unread signals and its
    place in its order line. Its steps are dropped, its attempts are reset, and it gets new idempotency keys.
    This is not an `Exception`, so `except Exception` lets it through.
    """

    def __init__(self, payload: Mapping[str, Any] | None = None) -> None:
        """Start again with these keyword arguments, by default the same ones.

        If they do not fit the handler, the task becomes a dead letter and keeps its steps. Raises
        `InvalidTask` if `payload` is not a mapping.
        """
        if not (payload is None or isinstance(payload, Mapping)):
            raise InvalidTask(f"Continue: expected a dict of the handler's arguments, got {shown(payload)}")
        super().__init__("the handler asked to start afresh")
        self.payload = payload
        """The arguments of the next generation, or None if they stay the same."""


def combined(own: Suspend, others: list[Suspend]) -> Suspend:
    """Return the suspension for parallel calls that all have to wait, though a task waits for one thing.

    A step must not be held up by a wait beside it, since that wait may be for an answer to the step.
    """
    every = [own, *others]
    if at_once := [one for one in every if isinstance(one, GiveBack | WantsPermit)]:
        return at_once[0]
    if not any(isinstance(one, BackingOff) for one in every):
        return own
    first = min((one for one in every if one.delay is not None), key=lambda one: one.delay or 0)
    for one in every:
        if one.status is Status.WAITING:
            return Suspend(one.status, one.awaits, first.delay, one.wait)
    return first
