"""An exception as it is stored with a task."""

from __future__ import annotations

import traceback

import msgspec

from dibs.core.codec.values import UNREADABLE, encode
from dibs.core.hooks import LOST_AS_JSON
from dibs.core.model import TaskError
from dibs.core.records import EXPIRED, LOST, SPAWNER_CANCELLED, UPSTREAM
from dibs.errors import printable

_MAX_TRACEBACK = 16_000


def message_of(value: object) -> str:
    try:
        return str(value)
    except BaseException:
        return "(its message could not be printed)"


def describe(error: BaseException) -> TaskError:
    """Never raises, whatever the exception's own methods do."""
    try:
        trace = "".join(traceback.format_exception(error))
    except BaseException:
        trace = None
    return TaskError(type(error).__name__, message_of(error), trace)


def encode_error(error: TaskError) -> bytes:
    trace = error.traceback and printable(error.traceback, _MAX_TRACEBACK)
    return encode(TaskError(printable(error.type, 200), printable(error.message), trace))


def decode_error(data: bytes | None) -> TaskError | None:
    if data is None:
        return None
    if data == LOST:
        data = LOST_AS_JSON
    if data == EXPIRED:
        return TaskError("Expired", "it expired before any worker started it")
    try:
        if data[: len(UPSTREAM)] == UPSTREAM:
            return TaskError(
                "UpstreamFailed", f"its parent {data[len(UPSTREAM) :].decode()} did not complete"
            )
        if data[: len(SPAWNER_CANCELLED)] == SPAWNER_CANCELLED:
            spawner = data[len(SPAWNER_CANCELLED) :].decode()
            return TaskError("Cancelled", f"its spawner {spawner} was cancelled with its descendants")
        return msgspec.json.decode(data, type=TaskError)
    except (*UNREADABLE, TypeError):
        return TaskError("Unreadable", "the stored error cannot be read")
