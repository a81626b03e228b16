"""The values that cross the store contract for running handlers and for logs. Units are as in `records`."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from dibs.core.records import DAY, Permit, Status, Step, Verdict

# A caller keeps a `WriteBatch` within this many rows and `EXCHANGE_BYTES`, unless it has only one `Write`.
WRITE_ROWS = 4_000
KEEP_MESSAGES = 7 * DAY
# A channel with no messages is remembered for this long, so that a reader can tell that it missed none.
KEEP_EMPTY_CHANNEL = 30 * DAY


class NewStep(Struct, array_like=True, gc=False):
    """A `Step` that is to be stored."""

    name: str
    value: bytes
    info: bytes = b""
    at: int = 0  # For a step that a fork copies: when the original was stored. Its position is still new.


class Write(Struct, gc=False, omit_defaults=True):
    """What one running handler has to store. It takes effect whole or not at all, in the order below."""

    task_id: str
    # None is for an operator, who may add lines to any task, and steps to one that has never been claimed.
    token: str | None
    lines: list[bytes] = []
    progress: bytes | None = None
    appends: list[tuple[str, bytes]] = []  # each the name of one of the task's logs, and an entry for it
    forget: list[str] = []  # the names of the steps to delete
    steps: list[NewStep] = []  # A step that exists is left as it is.
    # Few writes have these, so their defaults need no allocation.
    unwatch: Sequence[str] = ()  # the gathered tasks whose edges to delete
    corrections: Sequence[tuple[str, float]] = ()  # each a limit's key, and the tokens to take from it
    release: Sequence[str] = ()  # the steps whose permits to give up
    acquire: Sequence[Permit] = ()


class WriteBatch(Struct):
    """The writes of one process's handlers, at most one for each task."""

    # These two identify the batch when it is resent. A writer has one batch in flight, and counts them.
    writer: str
    number: int
    writes: list[Write]


class Written(Struct, array_like=True, gc=False):
    """The store's answer to one `Write`."""

    verdict: Verdict
    # Those of its steps that existed already. A resend may get any of its steps here.
    existing: list[Step] = []
    # For each permit asked for: 0 if the task now holds it, or else when there may be room, or None if that
    # depends on other tasks.
    permits: list[int | None] = []


class NewMessage(Struct, array_like=True, gc=False):
    """An entry for a channel."""

    request: str  # identifies it when it is resent
    channel: str
    data: bytes
    keep: int = KEEP_MESSAGES


class LogId(Struct, frozen=True, array_like=True):
    """Names a log: one of a task's own, or a channel."""

    task_id: str  # empty for a channel
    name: str


class LogItem(Struct, array_like=True, gc=False):
    """One entry of a log."""

    position: int
    at: int
    expires_at: int | None  # None in a task's log, which is kept as long as the task
    data: bytes


class LogQuery(Struct, array_like=True):
    """Which entries to read."""

    log: LogId
    after: int = 0
    limit: int = 100


class LogPage(Struct, array_like=True):
    """Part of a log. A log that does not exist has no items, and zeros."""

    log: LogId
    items: list[LogItem]
    dropped: int  # The log has no entry at or before this position.
    last: int  # the position of its latest entry, or `dropped` if it is empty
    # Of the log's task, or None if that is gone. If it is final, `last` includes all that the task wrote.
    status: Status | None = None
