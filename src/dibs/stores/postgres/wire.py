"""Arguments and replies as JSON, which any driver can carry. `sql/wire.sql` is the other end."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from dibs.core.records import Exchange, InsertParams, Kind
from dibs.errors import InvalidTask, KeyConflict, StoreUnavailable, unknown_parent

# It must leave in one write, or a client that froze halfway would hold locks.
_MOST_LONE_BYTES = 2_048
_shared = attrgetter(*(field for field in InsertParams.__struct_fields__ if field not in ("id", "payload")))


class Busy(StoreUnavailable):
    """The call lost a wait for a lock and was undone, so it can be made again."""


class Superseded(Exception):
    """The claim ended, or the step was saved, while a handler did its work."""


def encode(args: Sequence[object]) -> bytes:
    try:
        return msgspec.json.encode(args)
    except UnicodeEncodeError as error:
        raise InvalidTask(f"PostgreSQL cannot hold this text: {error.reason}") from None


def inserts(tasks: Sequence[InsertParams]) -> list[tuple[Any, ...]]:
    runs = ((shared, list(run)) for shared, run in groupby(tasks, _shared))
    return [([one.id for one in run], [one.payload for one in run], *shared) for shared, run in runs]


def lone(now: int | None, params: InsertParams) -> list[bytes | None] | None:
    """The arguments of `enqueue_lone`, if it may take this draft."""
    if (
        params.delay
        or params.after
        or params.limits
        or params.unique is not None
        or params.run_at is not None
    ):
        return None
    if len(params.payload) + len(params.spec) > _MOST_LONE_BYTES:
        return None
    values = (
        *(now, params.id, params.name, params.queue, "\\x" + params.payload.hex(), "\\x" + params.spec.hex()),
        *(
            params.priority,
            params.max_attempts,
            params.keep,
            params.digest,
            params.origin,
            params.runs_after_failure,
        ),
        *(params.expires, None if params.limits is None else "[]", params.cost),
    )
    texts = f"{params.id}{params.name}{params.queue}{params.digest}"
    # libpq would cut a text short at a NUL.
    return [None if v is None else str(v).encode() for v in values] if texts.isprintable() else None


def exchange(request: Exchange) -> tuple[Any, ...]:
    settling, outcomes = None, request.outcomes
    if outcomes:
        mixed = {outcome.id for outcome in outcomes if outcome.kind is not Kind.COMPLETED}
        settling = (
            [None if outcome.id in mixed else outcome.id for outcome in outcomes],
            [outcome.token for outcome in outcomes],
            [None if outcome.id in mixed else outcome.data for outcome in outcomes],
            {n: outcome for n, outcome in enumerate(outcomes) if outcome.id in mixed},
        )
    return (
        settling,
        request.renewals,
        request.claim_request,
        request.maintenance,
        request.recover,
        request.linger,
    )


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
