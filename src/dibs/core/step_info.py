"""What is stored beside a step's value, for those who inspect the task."""

from __future__ import annotations

import msgspec
from msgspec import Struct

# Two kinds of record are stored among a task's steps, but only serve its runs.
REACHED = "reached:"  # the whole name of the record that says how far the latest run got
TRYING = "trying:"  # the prefix of a step that is between its tries, as in "trying:0:step:card"


class StepDetails(Struct, array_like=True, omit_defaults=True, gc=False):
    """The content of `Step.info`."""

    # Microseconds from the start of its first try to `Step.at`. So its start is by the store's clock too.
    duration: int
    tries: int = 1
    error: tuple[str, str] | None = None  # the type and message of the latest try that failed


encode_info = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(StepDetails).decode


def read_info(info: bytes) -> StepDetails | None:
    """Return the details, or None for a record that has none, such as a signal."""
    try:
        return _decode(info) if info else None
    except (msgspec.DecodeError, UnicodeError):
        return None


def is_bookkeeping(name: str) -> bool:
    """Whether the record of this name is neither a step that has ended, nor a wait, nor a signal."""
    return name.startswith((REACHED, TRYING))
