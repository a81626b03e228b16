"""Records as the scripts take them.

Lua counts 0, "" and an empty array as true, so a value that a script only tests for is sent as None.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict, fields

from dibs.core.exchange import ClaimRequest, Exchange, Outcome
from dibs.core.fast_paths import FAST_INSERT_FIELDS, is_plain
from dibs.core.key_values import KeyValueWrite
from dibs.core.records import Bundle, InsertParams, Kind, Step
from dibs.core.writes import LogPage, NewMessage, Write

_COMPLETED = Kind.COMPLETED
_GENERAL_FIELDS = [(f.name, f.default) for f in fields(InsertParams) if f.name not in FAST_INSERT_FIELDS]
_NO_OPTIONS = (0, 0, None, None, None)
_RARE_WRITE_FIELDS = ("forget", "unwatch", "corrections", "release", "acquire")
_USERS_BYTES = ("payload", "spec", "result", "error", "progress")


def opaque(data: bytes | None) -> str | Raw | None:
    """Bytes as a msgpack string, since the server's cmsgpack knows no binary type and checks no encoding."""
    if data is None:
        return None
    return data.decode() if data.isascii() else Raw(b"\xdb" + len(data).to_bytes(4) + data)


def inserts(given: Sequence[InsertParams], *, fast: bool = False) -> list[tuple[Any, ...]]:
    """New tasks as rows. `fast` says that they all allow a fast insert, which saves checking each."""
    return [
        (
            t.id,
            t.name,
            t.queue,
            opaque(t.payload),
            t.priority,
            t.origin,
            (fast and t.limits is None) or is_plain(t),
            _options(t, fast),
        )
        for t in given
    ]


def single_insert(task: InsertParams) -> tuple[tuple[Any, ...], tuple[bytes, ...]]:
    """The arguments of enqueue_one.lua: those to be packed, and the rest."""
    options = (task.priority, task.origin, task.max_attempts, task.keep, task.digest)
    arguments = (task.id, task.name, task.queue, *(() if options == _NO_OPTIONS else options))
    return arguments, (task.payload, task.spec) if task.spec else (task.payload,)


def _options(task: InsertParams, fast: bool) -> dict[str, Any] | None:
    """The fields that have no place in the row, if they differ from their defaults."""
    options: dict[str, Any] = {}
    if task.spec:
        options["spec"] = opaque(task.spec)
    if task.max_attempts is not None:
        options["max_attempts"] = task.max_attempts
    if task.keep is not None:
        options["keep"] = task.keep
    if task.digest is not None:
        options["digest"] = task.digest
    if not fast:
        for name, default in _GENERAL_FIELDS:
            if (value := getattr(task, name)) != default:
                options[name] = value
        return options or None
    if task.labels:
        options["labels"] = task.labels
    if task.fair is not None:
        options["fair"] = task.fair
    if task.fair_hash:
        options["fair_hash"] = task.fair_hash
    if task.limits is not None:
        options["limits"] = task.limits
    if task.cost != 1:
        options["cost"] = task.cost
    return options or None


def exchange(request: Exchange, subscription: str, *, with_names: bool) -> tuple[Any, ...]:
    """The arguments of exchange.lua. Outcomes go in columns, so Lua needs no table for a completion.

    `subscription` is the id of the claim's names and queues, which are themselves sent only `with_names`.
    """
    ids: list[str] = []
    tokens, data, non_completions = [], [], {}
    for outcome in request.outcomes:
        ids.append(outcome.id)
        tokens.append(outcome.token)
        data.append(opaque(outcome.data))
        if outcome.kind is not _COMPLETED:
            non_completions[len(ids)] = _non_completion(outcome)
    claim, peek = request.claim_request, request.peek
    return (
        ids,
        tokens,
        data,
        non_completions,
        request.renewals,
        request.maintenance,
        request.recover,
        request.linger,
        claim and (*_claim_request(claim), subscription, _names_and_queues(claim) if with_names else None),
        request.undelivered and _claim_request(request.undelivered),
        request.rewind,
        request.recover_until,
        peek and (peek.names, _as_map(peek.queues)),
        request.deletion_slack,
    )


def _non_completion(outcome: Outcome) -> tuple[Any, ...]:
    details = {
        "delay": outcome.delay,
        "awaits": outcome.awaits,
        "hold": outcome.hold or None,
        "limits": outcome.limits,
        "stopped_by": outcome.stopped_by,
        "forget": outcome.forget,
        "wait": outcome.wait,
        "wanted": outcome.wanted,
        "payload": opaque(outcome.payload),
        "spec": opaque(outcome.spec or None),
    }
    return outcome.kind, outcome.status, details


def _claim_request(r: ClaimRequest) -> tuple[Any, ...]:
    return r.requester, r.turn, r.worker, r.lease, r.tokens, r.repeat, r.full, r.max_bytes


def _names_and_queues(request: ClaimRequest) -> tuple[Any, ...]:
    # Lua drops a None from a map, so a name with no max_attempts of its own gets 0.
    names = request.names and {name: max_attempts or 0 for name, max_attempts in request.names.items()}
    return names, _as_map(request.queues)


def _as_map(queues: list[str] | None) -> dict[str, int] | None:
    return None if queues is None else dict.fromkeys(queues, 1)


def write(one: Write) -> tuple[Any, ...]:
    """A write as include/writes.lua takes it. The fields that few writes have go in a map at the end."""
    rest = None
    if one.forget or one.unwatch or one.corrections or one.release or one.acquire:
        rest = {name: value for name in _RARE_WRITE_FIELDS if (value := getattr(one, name))}
    return (
        one.task_id,
        one.token,
        [(s.name, opaque(s.value), opaque(s.info or None), s.at or None) for s in one.steps] or None,
        [opaque(line) for line in one.lines] or None,
        [part for name, data in one.appends for part in (name, opaque(data))] or None,
        opaque(one.progress),
        rest,
    )


def messages(given: Sequence[NewMessage]) -> list[tuple[Any, ...]]:
    return [(m.request, m.channel, opaque(m.data), m.keep) for m in given]


def log_page(page: LogPage) -> tuple[Any, ...]:
    """The arguments of logs/load.lua."""
    items = [(item.position, item.at, item.expires_at, opaque(item.data)) for item in page.items]
    return page.log.task_id, page.log.name, page.dropped, items


def key_value_write(one: KeyValueWrite) -> dict[str, Any]:
    return asdict(one) | {"value": opaque(one.value), "inserts": inserts(one.inserts)}


def _step(step: Step) -> dict[str, Any]:
    data = {"value": opaque(step.value), "info": opaque(step.info or None)}
    return asdict(step) | data | {"position": step.position or step.at}


def bundle(given: Bundle) -> tuple[Any, ...]:
    """An exported task as transfer/load.lua takes it."""
    task = {field: value for field, value in asdict(given.record).items() if value is not False}
    task["plain"] = is_plain(given.record)
    for field in ("after", "spec", "labels", "permits"):
        task[field] = task[field] or None
    data = {field: opaque(task.pop(field)) for field in _USERS_BYTES}
    entries = [asdict(entry) | {"data": opaque(entry.data)} for entry in given.entries]
    return task, data, entries, list(map(_step, given.steps)), given.gathered, given.ancestors
