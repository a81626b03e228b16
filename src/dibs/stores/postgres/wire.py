"""Arguments and replies as JSON, which any driver can carry. `sql/wire.sql` is the other end."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import astuple

from dibs.errors import InvalidTask, KeyConflict, StoreUnavailable, unknown_parent
from dibs.records import Draft


class Busy(StoreUnavailable):
    """The call lost a wait for a lock and was undone, so it can be made again."""


class Superseded(Exception):
    """The claim ended, or the step was saved, while a handler did its work."""


def encode(args: Sequence[object]) -> bytes:
    try:
        return msgspec.json.encode(args)
    except UnicodeEncodeError as error:
        raise InvalidTask(f"PostgreSQL cannot hold this text: {error.reason}") from None


def drafts(tasks: Sequence[Draft]) -> list[tuple[Any, ...]]:
    return [astuple(draft) for draft in tasks]


def decode(reply: bytes | str, shape: Any) -> Any:
    refusal, value = _decoder(shape).decode(reply)
    match refusal:
        case None:
            return value
        case ["key_conflict", task_id]:
            raise KeyConflict(task_id)
        case ["unknown_parent", name, parent]:
            raise unknown_parent(name, parent)
        case ["superseded"]:
            raise Superseded
    raise Busy("PostgreSQL kept a lock too long; look for an open transaction with the same key or unique")


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(tuple[list[str] | None, shape | None])
