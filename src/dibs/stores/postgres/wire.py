"""Arguments and replies as JSON, which any driver can carry. `sql/wire.sql` is the other end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import asdict

from dibs.core.exchange import ClaimRequest, Exchange
from dibs.core.fast_paths import GROUP_FIELDS, RUN_FIELDS, allows_fast_insert, allows_fast_insert_in_group
from dibs.core.key_values import KeyValueWrite
from dibs.core.records import InsertParams, Kind, Record, Step, Stored, Verdict
from dibs.errors import InvalidTask, KeyConflict, StoreUnavailable, unknown_parent
from dibs.stores.contract import StepWrite, Store, read_answers

Args = Mapping[str, object]
# The headers of `enqueue_reply` and `save_step` in the SQL describe these two.
EnqueueReply = tuple[int, list[tuple[Record, bool] | str | None]]
StepReply = tuple[Verdict, Step | None, bool]

# A fast insert must leave in one write, or a client that froze halfway would hold locks.
_FAST_INSERT_BYTES = 2_048
_EXTRAS = sorted(RUN_FIELDS | GROUP_FIELDS)
_shared = attrgetter(*(field for field in InsertParams.__struct_fields__ if field not in ("id", "payload")))


class Busy(StoreUnavailable):
    """The call lost a wait for a lock and was undone, so it can be made again."""


class Superseded(Exception):
    """The claim ended, or the step was saved, while a handler did its work."""


class UnknownSubscription(Exception):
    """The server has forgotten the names and queues of a claim's subscription. The call was undone."""


def encode(args: Args) -> bytes:
    try:
        return msgspec.json.encode(args)
    except UnicodeEncodeError as error:
        raise InvalidTask(f"PostgreSQL cannot hold this text: {error.reason}") from None


def inserts(tasks: Sequence[InsertParams]) -> list[tuple[Any, ...]]:
    """New tasks, in runs that differ only in id and payload, so that the other fields are sent once."""
    runs = ((shared, list(run)) for shared, run in groupby(tasks, _shared))
    return [([task.id for task in run], [task.payload for task in run], *shared) for shared, run in runs]


def fast_insert(now: int | None, task: InsertParams) -> list[bytes | None] | None:
    """The arguments of `enqueue_one`, or None if the task needs the general call."""
    if allows_fast_insert(task):
        extras = None
    elif allows_fast_insert_in_group(task):
        extras = encode({name: value for name in _EXTRAS if (value := getattr(task, name)) is not None})
    else:
        return None
    if len(task.payload) + len(task.spec) + len(extras or b"") > _FAST_INSERT_BYTES:
        return None
    # libpq would cut a text short at a NUL.
    if not f"{task.id}{task.name}{task.queue}{task.digest}".isprintable():
        return None
    values = (
        *(now, task.id, task.name, task.queue, "\\x" + task.payload.hex(), "\\x" + task.spec.hex()),
        *(task.priority, task.max_attempts, task.keep, task.digest, task.origin),
    )
    return [*(None if value is None else str(value).encode() for value in values), extras]


def stored(store: Store, tasks: Sequence[InsertParams], reply: EnqueueReply) -> Stored:
    """The reply to an enqueue, with the payloads and the tasks that the server left out."""
    now, answers = reply
    records: list[Record | str | None] = []
    for task, answer in zip(tasks, answers, strict=True):
        if isinstance(answer, tuple):
            record, same_payload = answer
            if same_payload:
                record.payload = task.payload
            records.append(record)
        else:
            records.append(answer)
    return Stored(now, read_answers(store, records))


def step_write(step: StepWrite) -> Args:
    return {"write": step.write, "inserts": inserts(step.inserts), "messages": list(step.messages)}


def key_value_writes(writes: Sequence[KeyValueWrite]) -> list[Args]:
    return [asdict(write) | {"inserts": inserts(write.inserts)} for write in writes]


def saved_step(reply: StepReply, value: bytes = b"") -> tuple[Verdict, Step | None]:
    """The server does not send back a `value` that it has just written, so this puts it in."""
    verdict, step, written = reply
    if step and written:
        step.value = value
    return verdict, step


def exchange(request: Exchange, with_names: bool = True) -> Args:
    """The request, with its outcomes in the form that the header of `settle` in the SQL describes.

    It has only the parts that are asked for.
    Without `with_names`, its claim names only its subscription, and `UnknownSubscription` may be raised.
    """
    columns, outcomes = None, request.outcomes
    if outcomes:
        others = {outcome.id for outcome in outcomes if outcome.kind is not Kind.COMPLETED}
        columns = {
            "ids": [None if outcome.id in others else outcome.id for outcome in outcomes],
            "tokens": [outcome.token for outcome in outcomes],
            "results": [None if outcome.id in others else outcome.data for outcome in outcomes],
            "others": {n: asdict(outcome) for n, outcome in enumerate(outcomes) if outcome.id in others},
        }
    fields = asdict(request) | {
        "outcomes": columns,
        "renewals": request.renewals or None,
        "claim_request": request.claim_request and _claim_request(request.claim_request, with_names),
        "undelivered": request.undelivered and _claim_request(request.undelivered, with_names=False),
    }
    return {name: value for name, value in fields.items() if value is not None and value is not False}


def _claim_request(request: ClaimRequest, with_names: bool) -> Args:
    fields = asdict(request) | {"subscription": request.subscription_id()}
    if not with_names:
        del fields["names"], fields["queues"]
    return fields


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
        case ["unknown_subscription"]:
            raise UnknownSubscription
    raise Busy("PostgreSQL kept a lock too long; look for an open transaction with the same key or unique")


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(tuple[list[str] | None, shape | None])
