"""What the processes of a run write down outside the queue.

Instants are microseconds on this machine's wall clock. The store's clock is the same one, give or take a
whole number of `STEP`s, so `unstepped` can put any of the store's stamps in its true place.
"""

import functools
import operator
import os
import re
import time
from pathlib import Path

import msgspec

LEASE = 2.0
GRACE = 0.3
STEP = 86_400  # The size of a clock step in seconds. A run must take less than half of this.
BYSTANDERS = 4
BOOTH_SLOTS = 2  # of the limit that steps use
STEP_TRIES = 3
STORY = list(range(9))  # the chunks of a finished stream
MIXED = 50  # About this many tasks of each batch are drawn from all of the shapes.
ACCOUNTS = 8  # On one row, credits would queue for its lock in every slot, each on a connection of its own.
DELAY, EXPIRY, TIMEOUT = 0.3, 0.6, 0.2  # seconds, for the tasks that have these options
SIDE_QUEUE = "side"  # The operator pauses and resumes this queue,
SCHEDULE = "stored"  # and this schedule.
SERVER = "server"
# A member may start while its clock is stepped, so it is told the true time.
EPOCH = int(os.environ.get("CHAOS_EPOCH") or time.time_ns() // 1_000)


def unstepped(instant, epoch=EPOCH):
    step = STEP * 1_000_000
    return instant and instant - round((instant - epoch) / step) * step


def now():
    return unstepped(time.time_ns() // 1_000)


class _Groups(dict):
    def __missing__(self, key):
        return ()  # A `defaultdict` would grow by a list for each of a million tasks.


def grouped(items, key):
    groups = _Groups()
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Event(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Acked(Event):
    """An enqueue returned."""

    id: str
    label: str
    at: int = 0


class Sending(Event):
    """An enqueue is about to be sent. Tasks that are sent together have the same `at`."""

    label: str
    at: int
    index: int = 0  # among those tasks


class Granted(Event):
    """A worker heard that a claim is its own."""

    id: str
    token: str
    fence: int
    at: int


class Started(Event):
    id: str
    token: str
    pid: int
    at: int


class Raised(Event):
    """A handler ended with an exception of this class."""

    token: str
    error: str
    at: int


class Wrote(Event):
    """The store answered a write under a token."""

    id: str
    token: str
    what: str  # "renewal", the kind of outcome, or "step" for any other write
    accepted: bool
    sent: int
    expiry: int = 0


class StepRan(Event):
    id: str
    step: str
    fence: int


class StepGave(Event):
    """A step returned the value that was made under this fence."""

    id: str
    step: str
    fence: int


class Branched(Event):
    """A handler went on past a step that may fail, by this branch."""

    id: str
    branch: str
    fence: int


class Received(Event):
    """A handler was given a large value, or one item of a bulk call."""

    id: str
    what: str
    intact: bool


class Indexed(Event):
    """A debounced handler was given the payload with this label."""

    id: str
    label: str
    fence: int


class Lingered(Event):
    """A handler that had been told to stop was still running."""

    token: str
    at: int


class Deleting(Event):
    """A task is about to be deleted. `task` is its `evidence.Kept`, as JSON."""

    task: bytes
    at: int


class Weighted(Event):
    """A fair key has been given this weight. The keys of one flood are the same up to the slash."""

    key: str
    weight: float


class Changed(Event):
    """An override or a pause is about to be set, or with no `value` lifted. Noted again with `ended`."""

    key: str  # of a limit, or the name of a queue or a schedule
    value: int | None  # the concurrency, or 1 for a pause
    began: int
    ended: int | None = None


class Published(Event):
    """A producer is about to publish a message, or has been answered."""

    channel: str
    message: int
    at: int
    answered: bool


class Logged(Event):
    """What a channel holds at the end of the run."""

    channel: str
    messages: list[int]


class Streamed(Event):
    """What a reader was left with when a stream ended. A `live` one began before the task did."""

    id: str
    chunks: list[int | None]
    live: bool


class Felled(Event):
    """A cancel of this task and its descendants returned."""

    id: str
    at: int


class Tried(Event):
    """A try of a step began, with this idempotency key."""

    id: str
    key: str


class Held(Event):
    """A step with a limit was running for this time."""

    token: str
    began: int
    ended: int


class Fleeting(Event):
    """A task that is kept only briefly is about to complete."""

    id: str


class Found(Event):
    """What a search for a tag finds at the end of the run."""

    tag: str
    ids: list[str]


class Ordered(Event):
    """A row of the program's own table is there at the end of the run, or has been rolled back."""

    label: str
    kept: bool


class Stalled(Event):
    """A worker got no processor, or no answer from the store."""

    worker: str
    began: int
    ended: int


class Fault(Event):
    """Something that the run did to its victim. Not every kind may cost a lease: see causes.py."""

    kind: str
    victim: str
    began: int
    ended: int
    pid: int = 0


_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(functools.reduce(operator.or_, Event.__subclasses__()))


class History:
    """One process's file. Nothing is buffered, so a kill loses nothing that `write` returned from."""

    def __init__(self, folder=None):
        if folder:
            self.open(folder)

    def open(self, folder):
        self.folder = Path(folder)
        path = self.folder / f"{os.getpid()}-{now()}.history"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, *events):
        if events:
            os.write(self._file, _encoder.encode_lines(events))

    def close(self):
        os.close(self._file)


def read(folder, only=None):
    """Yield every event, or those of one class."""
    for path in Path(folder).glob("*.history"):
        # What follows the last newline is empty, or was torn by a kill.
        lines = path.read_bytes().rpartition(b"\n")[0]
        if only:
            lines = b"\n".join(re.findall(rb'\["%b",.*' % only.__name__.encode(), lines))
        yield from _decoder.decode_lines(lines)
