"""Arguments as the scripts take them. Lua drops a None from a map, and finds 0, "" and () true."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict, fields

from dibs.core.fast_paths import FAST_INSERT_FIELDS, is_plain
from dibs.core.records import Bundle, ClaimRequest, Exchange, InsertParams, Kind, Outcome

_COMPLETED = Kind.COMPLETED
_GENERAL_FIELDS = [(f.name, f.default) for f in fields(InsertParams) if f.name not in FAST_INSERT_FIELDS]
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
            fast or is_plain(t),
            _options(t, fast),
        )
        for t in given
    ]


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


def exchange(request: Exchange) -> tuple[Any, ...]:
    """The outcomes go in columns, with the rest of any that is no completion under its position."""
    ids: list[str] = []
    tokens, data, unusual = [], [], {}
    for outcome in request.outcomes:
        ids.append(outcome.id)
        tokens.append(outcome.token)
        data.append(opaque(outcome.data))
        if outcome.kind is not _COMPLETED:
            unusual[len(ids)] = _unfinished(outcome)
    claim_request = request.claim_request and _claim_request(request.claim_request)
    return (
        ids,
        tokens,
        data,
        unusual,
        request.renewals,
        request.maintenance,
        request.recover,
        request.linger,
        claim_request,
        request.undelivered and _claim_request(request.undelivered),
        request.rewind,
        request.recover_until,
    )


def _unfinished(o: Outcome) -> tuple[Any, ...]:
    more: dict[str, Any] = {"delay": o.delay, "awaits": o.awaits, "hold": o.hold or None, "limits": o.limits}
    more |= {"stopped_by": o.stopped_by, "forget": o.forget}
    return o.kind, o.status, more


def _claim_request(d: ClaimRequest) -> tuple[Any, ...]:
    names = d.names and {name: stamp or 0 for name, stamp in d.names.items()}
    queues = d.queues and dict.fromkeys(d.queues, True)
    return d.requester, d.turn, d.worker, d.lease, d.tokens, names, queues, d.repeat, d.full, d.max_bytes


def bundle(given: Bundle) -> tuple[Any, ...]:
    task = {field: value for field, value in asdict(given.record).items() if value is not False}
    task["plain"] = is_plain(given.record)
    task["after"] = task["after"] or None
    task["spec"] = task["spec"] or None
    data = {field: opaque(task.pop(field)) for field in _USERS_BYTES}
    entries = [asdict(entry) | {"data": opaque(entry.data)} for entry in given.entries]
    steps = [asdict(step) | {"value": opaque(step.value)} for step in given.steps]
    return task, data, entries, steps, given.gathered
