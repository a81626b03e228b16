"""The values that channels, `Context.select` and streams give to users."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct


class Message(Struct, frozen=True):
    """One message of a channel."""

    cursor: str
    """Its place in the channel. Pass it as `after` to read the messages that follow."""
    value: Any
    """What was published, as JSON values."""
    at: datetime
    """When it was published, in UTC."""


class Selected(Struct, frozen=True):
    """The event that won a `Context.select`."""

    kind: Literal["signal", "channel", "task"]
    """What sort of event it was."""
    source: Any
    """The name of the signal or channel, or the task as it was passed in `tasks`."""
    value: Any
    """The signal's value, the message or the task's result. For a task with none, it is a `TaskFailed`."""


class Chunk(Struct, frozen=True):
    """One value that a handler emitted, or a reset, which withdraws earlier ones."""

    cursor: str
    """Its place in the stream. Pass it as `after` to go on from there."""
    value: Any
    """What was emitted, as JSON values. It is None in a reset."""
    step: str | None = None
    """The name of the step that it was emitted in, or whose chunks it withdraws. It is None outside steps."""
    reset: bool = False
    """Whether this withdraws earlier chunks, because the code that emitted them did not finish."""
    part: str | None = None
    """Identifies the chunks that count or are withdrawn together, such as those of one try of a step.

    It is None in a reset that withdraws every earlier chunk, as after a replay with `fresh=True`.
    """

    def withdraws(self, earlier: Chunk) -> bool:
        """Return whether this is a reset that withdraws `earlier`."""
        return self.reset and self.part in (None, earlier.part)
