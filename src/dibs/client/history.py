"""A task's history: its handler's lines and its attempts."""

from __future__ import annotations

from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from dibs.core import codec
from dibs.core.model import Attempt, LogEntry
from dibs.core.queries import Detail
from dibs.core.records import Entry, Kind, Status
from dibs.core.validation import moment
from dibs.errors import InvalidTask, shown

_LEVELS = ("debug", "info", "warning", "error", "critical")
_MAX_DATA = 16_384
_MAX_FIELDS = 100
_MAX_PLAIN_TEXT = 1_000
_encode = msgspec.json.Encoder().encode

_EVENTS = {
    Kind.COMPLETED: ("info", "completed"),
    Kind.FAILED: ("error", "failed"),
    Kind.CRASHED: ("error", "crashed"),
    Kind.LOST: ("warning", "recovered after its lease expired"),
    Kind.RELEASED: ("info", "released, with no attempt used"),
    Kind.SUSPENDED: ("info", "suspended, with no attempt used"),
    Kind.CONTINUED: ("info", "continued: its steps are dropped, and it starts afresh"),
    Kind.CANCELLED: ("warning", "cancelled"),
    Kind.EXPIRED: ("warning", "cancelled"),
    Kind.UPSTREAM_FAILED: ("error", "skipped"),
    Kind.REPLAYED: ("info", "replayed"),
    Kind.REVIVED: ("info", "revived by the replay of a task that had stopped it"),
    Kind.NOT_REVIVED: ("warning", "not revived, since another task has its unique string or debounce key"),
}


class _Line(msgspec.Struct, array_like=True):
    level: str
    message: str
    data: dict[str, Any]


def encode_line(message: object, level: str, data: dict[str, Any]) -> bytes:
    """Encode a log line. It is never refused for its content: what JSON cannot hold is kept as its repr."""
    if not isinstance(level, str) or level.lower() not in _LEVELS:
        raise InvalidTask(f"level: must be one of {', '.join(_LEVELS)}, got {shown(level)}")
    if type(message) is str and len(message) <= _MAX_PLAIN_TEXT and message.isascii() and _are_plain(data):
        return _encode(_Line(level.lower(), message, data))
    kept: dict[str, Any] = {}
    room = _MAX_DATA
    for name, value in islice(data.items(), _MAX_FIELDS):
        try:
            encoded = codec.PLAIN.encode(value, name, room)
        except InvalidTask:
            encoded = msgspec.json.encode(codec.printable(shown(value)))
        kept[codec.printable(name, 200)] = msgspec.Raw(encoded)
        room = max(room - len(encoded), 64)
    if len(data) > _MAX_FIELDS:
        kept["..."] = f"{len(data) - _MAX_FIELDS:,} fields left out"
    return msgspec.json.encode(_Line(level.lower(), codec.printable(codec.message_of(message)), kept))


def _are_plain(data: dict[str, Any]) -> bool:
    """Whether these are a few small scalars, which can be encoded as they are."""
    for name, value in data.items():
        if not (len(name) <= 200 and name.isascii() and codec.PLAIN.is_plain(value, _MAX_DATA // 10)):
            return False
    return len(data) <= 10


def _entries(detail: Detail) -> list[Entry]:
    """Return the stored entries, and one for the completion, which a store keeps only on the task itself."""
    task = detail.record
    entries = [entry for entry in detail.entries if entry.kind is not Kind.UNSTARTED]
    if task.status is Status.COMPLETED:
        ended_at = task.finished_at or detail.now
        entries.append(Entry(ended_at, Kind.COMPLETED, None, task.attempts, task.worker, task.started_at))
    return entries


def attempts(detail: Detail) -> list[Attempt]:
    found = [
        Attempt(
            e.attempt, e.worker or "", moment(e.started_at), moment(e.at), e.kind, codec.decode_error(e.data)
        )
        for e in _entries(detail)
        if e.started_at is not None
    ]
    task = detail.record
    if task.status is Status.RUNNING:
        found.append(Attempt(task.attempts, task.worker or "", moment(task.started_at or 0), None, "running"))
    return found


def logs(detail: Detail) -> list[LogEntry]:
    task = detail.record
    lines = [LogEntry(moment(task.created_at), "info", f"enqueued on {task.queue}", {}, "enqueued")]
    # A claim has no entry of its own, so it is inserted before the lines that its attempt wrote. This is the
    # index at which the lines of the current attempt may begin.
    attempt_start = 1

    def add_claim(at: int, attempt: int, worker: str | None) -> None:
        where = len(lines)
        while where > attempt_start and lines[where - 1].at >= moment(at):
            where -= 1
        data = {"worker": worker, "attempt": attempt}
        lines.insert(
            where, LogEntry(moment(at), "info", f"claimed by {worker}, attempt {attempt}", data, "claimed")
        )

    for entry in _entries(detail):
        if entry.kind is Kind.LINE:
            lines.append(_line(entry))
            continue
        if entry.started_at is not None:
            add_claim(entry.started_at, entry.attempt, entry.worker)
        lines.append(_event(entry))
        attempt_start = len(lines)
    if task.status is Status.RUNNING:
        add_claim(task.started_at or 0, task.attempts, task.worker)
    if task.status is Status.DEAD_LETTER:
        at = moment(task.finished_at or detail.now)
        lines.append(LogEntry(at, "error", "moved to the dead letters", {}, "dead_letter"))
    return sorted(lines, key=lambda line: line.at)


def _line(entry: Entry) -> LogEntry:
    try:
        line = msgspec.json.decode(entry.data or b"", type=_Line)
    except codec.UNREADABLE:
        line = _Line("warning", "(a line that cannot be read)", {})
    return LogEntry(moment(entry.at), line.level, line.message, line.data)


def _event(entry: Entry) -> LogEntry:
    if entry.kind is Kind.EDITED:  # `client/editing.py` wrote its data as a line.
        return replace(_line(entry), event=entry.kind.value)
    level, message = _EVENTS[entry.kind]
    data: dict[str, Any] = {}
    if entry.started_at is not None:
        message = f"attempt {entry.attempt} {message}"
        data = {"worker": entry.worker, "attempt": entry.attempt}
    if error := codec.decode_error(entry.data):
        message += f": {error if entry.kind in (Kind.FAILED, Kind.CRASHED) else error.message}"
        data["error"] = error.type
    return LogEntry(moment(entry.at), level, message, data, entry.kind.value)
