"""Arguments as the scripts take them. Lua drops a None from a map, and finds 0, "" and () true."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict

from dibs.core.records import Bundle, ClaimRequest, Exchange, InsertParams, Kind, Outcome

_COMPLETED = Kind.COMPLETED
_USERS_BYTES = ("payload", "spec", "result", "error", "progress")


def opaque(data: bytes | None) -> str | Raw | None:
    """Bytes as a msgpack string, since the server's cmsgpack knows no binary type and checks no encoding."""
    if data is None:
        return None
    return data.decode() if data.isascii() else Raw(b"\xdb" + len(data).to_bytes(4) + data)


def lone(d: InsertParams) -> tuple[bytes | str | int, ...] | None:
    """The draft as words, unless it has an option that these leave out."""
    words = d.id, d.name, d.queue, d.payload
    if d == InsertParams(*words):
        return words
    if d != InsertParams(*words, d.spec, d.priority, max_attempts=d.max_attempts, keep=d.keep):
        return None
    most, keep = ("" if number is None else number for number in (d.max_attempts, d.keep))
    return *words, d.spec, d.priority, most, keep


def inserts(given: Sequence[InsertParams]) -> list[tuple[Any, ...]]:
    return [
        (d.id, d.name, d.queue, opaque(d.payload), d.priority, d.delay, d.origin, _rare(d)) for d in given
    ]


def _rare(params: InsertParams) -> dict[str, Any] | None:
    """The fields that differ from their defaults."""
    rare: dict[str, Any] = {}
    if params.spec:
        rare["spec"] = opaque(params.spec)
    if params.run_at is not None:
        rare["run_at"] = params.run_at
    if params.max_attempts is not None:
        rare["max_attempts"] = params.max_attempts
    if params.keep is not None:
        rare["keep"] = params.keep
    if params.digest is not None:
        rare["digest"] = params.digest
    if params.after:
        rare["after"] = params.after
    if params.runs_after_failure:
        rare["runs_after_failure"] = True
    if params.unique:
        rare["unique"] = params.unique
    if params.expires is not None:
        rare["expires"] = params.expires
    if params.limits is not None:
        rare["limits"] = params.limits
    if params.cost != 1:
        rare["cost"] = params.cost
    return rare or None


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
    task["after"] = task["after"] or None
    task["spec"] = task["spec"] or None
    data = {field: opaque(task.pop(field)) for field in _USERS_BYTES}
    entries = [asdict(entry) | {"data": opaque(entry.data)} for entry in given.entries]
    steps = [asdict(step) | {"value": opaque(step.value)} for step in given.steps]
    return task, data, entries, steps, given.gathered
