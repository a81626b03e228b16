"""Arguments as the scripts take them. Lua drops a None from a map, and finds 0, "" and () true."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict

from dibs.records import Bundle, Demand, Draft, Kind, Outcome

_USERS_BYTES = ("payload", "spec", "result", "error", "progress")


def opaque(data: bytes | None) -> Raw | None:
    """Bytes as a msgpack string, since the server's cmsgpack knows no binary type and checks no encoding."""
    return None if data is None else Raw(b"\xdb" + len(data).to_bytes(4) + data)


def drafts(given: Sequence[Draft]) -> list[tuple[Any, ...]]:
    return [
        (d.id, d.name, d.queue, opaque(d.payload), d.priority, d.delay, d.origin, _rare(d)) for d in given
    ]


def _rare(draft: Draft) -> dict[str, Any] | None:
    """The fields that differ from their defaults."""
    rare: dict[str, Any] = {}
    if draft.spec:
        rare["spec"] = opaque(draft.spec)
    if draft.run_at is not None:
        rare["run_at"] = draft.run_at
    if draft.max_attempts is not None:
        rare["max_attempts"] = draft.max_attempts
    if draft.keep is not None:
        rare["keep"] = draft.keep
    if draft.digest is not None:
        rare["digest"] = draft.digest
    if draft.after:
        rare["after"] = draft.after
    if draft.tolerant:
        rare["tolerant"] = True
    if draft.unique:
        rare["unique"] = draft.unique
    if draft.expires is not None:
        rare["expires"] = draft.expires
    if draft.limits is not None:
        rare["limits"] = draft.limits
    if draft.cost != 1:
        rare["cost"] = draft.cost
    return rare or None


def outcomes(given: Sequence[Outcome]) -> list[tuple[Any, ...]]:
    completed = Kind.COMPLETED
    return [(o.id, o.token, opaque(o.data)) if o.kind is completed else _unfinished(o) for o in given]


def _unfinished(o: Outcome) -> tuple[Any, ...]:
    more: dict[str, Any] = {"delay": o.delay, "awaits": o.awaits, "hold": o.hold or None, "limits": o.limits}
    more |= {"stopped_by": o.stopped_by, "forget": o.forget}
    return o.id, o.token, opaque(o.data), o.kind, o.status, more


def demand(given: Demand) -> dict[str, Any]:
    fields = asdict(given)
    fields["again"] = fields.pop("repeat")  # a keyword in Lua
    if given.names is not None:
        fields["names"] = {name: stamp or 0 for name, stamp in given.names.items()}
    if given.queues is not None:
        fields["queues"] = dict.fromkeys(given.queues, True)
    return fields


def bundle(given: Bundle) -> tuple[Any, ...]:
    task = {field: value for field, value in asdict(given.record).items() if value is not False}
    task["after"] = task["after"] or None
    task["spec"] = task["spec"] or None
    data = {field: opaque(task.pop(field)) for field in _USERS_BYTES}
    entries = [asdict(entry) | {"data": opaque(entry.data)} for entry in given.entries]
    steps = [asdict(step) | {"value": opaque(step.value)} for step in given.steps]
    return task, data, entries, steps, given.gathered
