"""What a supervisor and its children say to each other: msgpack, each message after its length."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from dibs.app.observers import FailedAttempt, StackFrame
from dibs.core.exchange import Job, Outcome


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Boot(_Message):
    """A child's settings. They are not on its command line, since the URL may hold a password."""

    target: str
    url: str
    namespace: str
    slots: int
    lease: float
    log_level: int
    log_json: bool
    report_memory: bool
    grace: float = 0
    queues: list[str] | None = None


class Start(_Message):
    jobs: list[Job]


class Drain(_Message):
    """The running handlers are to begin no further step."""


class Halt(_Message):
    tokens: list[str]
    why: str


class HaltMembers(_Message):
    """Some tasks of a bulk call are stopped, but the call goes on."""

    call: str
    tokens: list[str]
    why: str


class Quit(_Message):
    pass


class Failed(_Message):
    """A failure in a child that has died, for this child's observers."""

    attempts: list[FailedAttempt]


class Ready(_Message):
    has_observers: bool = False


class Observed(_Message):
    """Answers a `Failed`, once the observers have been told and have flushed."""


class Overdue(_Message):
    """Where a handler was when its time ran out, in case its child has to be killed."""

    token: str
    stack: tuple[StackFrame, ...]


class Started(_Message):
    """Answers a `Start` before any of its jobs begins, so a job without one has surely not run."""


class Report(_Message):
    outcomes: list[Outcome]
    memory: int


class Withheld(_Message):
    """The outcome of a stopped handler that may have left a subprocess. It waits until that is killed."""

    outcome: Outcome


_Command = Boot | Start | Drain | Halt | HaltMembers | Failed | Quit
Message = _Command | Ready | Started | Report | Withheld | Observed | Overdue

_LONGEST = 1 << 40

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(8) + body


def unframe(buffer: bytearray) -> Iterator[Message]:
    """Take the whole messages off the front of `buffer`. Raises `DecodeError` if it holds anything else."""
    while len(buffer) >= 8:
        if (end := 8 + int.from_bytes(buffer[:8])) > _LONGEST:
            raise msgspec.DecodeError("no message is this long")
        if len(buffer) < end:
            return
        message: Message = _decode(buffer[8:end])
        del buffer[:end]
        yield message
