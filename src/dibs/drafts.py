"""From a name, a payload and a plan to the draft that a store takes."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from dibs import codec, options
from dibs.checks import shown
from dibs.errors import InvalidTask
from dibs.options import MAX_BATCH, Backoff, Plan
from dibs.records import Draft


class Spec(Struct, frozen=True, omit_defaults=True):
    """The options that no store needs to read."""

    key: str | None = None
    backoff: tuple[float, float, float, float] | None = None
    timeout: float | None = None
    outputs: bool = False  # the payload has placeholders for its parents' results
    meta: dict[str, str] = {}

    def backoff_or(self, declared: Backoff | None) -> Backoff:
        if self.backoff:
            # Damage to what is stored must not keep a failure from being recorded.
            with suppress(InvalidTask):
                return Backoff(*self.backoff)
        return declared or _DEFAULT_BACKOFF


NO_SPEC = Spec()
_DEFAULT_BACKOFF = Backoff()
_decode_spec = msgspec.json.Decoder(Spec).decode
_encode = msgspec.json.Encoder().encode


def read_spec(data: bytes) -> Spec:
    return _decode_spec(data) if data else NO_SPEC


def spec_or_default(data: bytes) -> Spec:
    try:
        return read_spec(data)
    except codec.UNREADABLE:
        return NO_SPEC


def new_id() -> str:
    # Time first, so that new ids land together in an index.
    return ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10)).hex()


def new_ids(count: int) -> list[str]:
    """As `new_id`, with one look at the clock and one call for randomness."""
    now = f"{time.time_ns() // 1_000_000:012x}"
    return [now + rest for rest in os.urandom(10 * count).hex(" ", 10).split()]


def derive(*parts: str) -> str:
    """32 hex digits that stand for these strings, none of which holds a NUL."""
    return sha256("\0".join(parts).encode()).hexdigest()[:32]


def keyed_id(name: str, key: str) -> str:
    return derive("key", name, key)


def new_origin() -> int:
    return int.from_bytes(os.urandom(6)) + 1


def new_tokens(count: int) -> list[str]:
    # A resent claim must find the tasks it already took, so tokens are made here and not in the store.
    return os.urandom(16 * count).hex(" ", 16).split()


def digest(payload: bytes) -> str:
    """The same for payloads that differ only in the order of their keys."""
    return sha256(msgspec.json.encode(codec.decode(payload), order="sorted")).hexdigest()[:32]


def encode_payload(name: str, payload: Any, limit: int) -> tuple[bytes, list[str]]:
    """A payload that no annotation describes, and the tasks whose outputs it holds."""
    outputs: list[str] = []
    if payload is None:
        return b"{}", outputs
    if type(payload) is not dict:
        if not isinstance(payload, Mapping):
            raise InvalidTask(
                f"payload of {name!r} must be a dict of the handler's keyword arguments, got {shown(payload)}"
            )
        payload = dict(payload)
    data = _encode_flat(payload, limit) or codec.PLAIN.encode(payload, f"payload of {name!r}", limit, outputs)
    return data, outputs


def _encode_flat(payload: dict[Any, Any], limit: int) -> bytes | None:
    """The usual payload, of scalars alone. None leaves it to the codec, which can name a fault."""
    room = limit
    for key, value in payload.items():
        kind = type(value)
        if kind is str:
            room -= len(value)
        elif not (kind is int or kind is bool or value is None or (kind is float and math.isfinite(value))):
            return None
        if room < 0 or type(key) is not str:
            return None
    try:
        data = _encode(payload)
    except ValueError:  # a lone surrogate, or an integer with too many digits
        return None
    return data if len(data) <= limit else None


def draft(
    name: str,
    payload: bytes,
    plan: Plan,
    outputs: Sequence[str] = (),
    meta: dict[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    task_id: str = "",
) -> Draft:
    """`defaults` are the handler's own, for limit keys that name an argument which was left out."""
    task = Draft(task_id or new_id(), name, plan.queue, payload, b"", plan.priority, plan.delay, plan.run_at)
    if plan is options.DEFAULT and not outputs and not meta:
        return task
    task.max_attempts, task.keep, task.cost = plan.max_attempts, plan.keep, plan.cost
    task.unique, task.expires = plan.unique, plan.expires
    task.tolerant = plan.on_upstream_failure == "run"
    task.after = tuple(dict.fromkeys((*plan.after, *outputs))) if outputs else plan.after
    if len(task.after) > MAX_BATCH:
        raise InvalidTask(f"after: {name!r} has over {MAX_BATCH:,} parents; join them in stages")
    if plan.limit is not None:
        task.limits = options.rules(plan.limit, plan.cost, {**(defaults or {}), **codec.decode(payload)})
    if plan.key is not None:
        task.id, task.digest, task.origin = keyed_id(name, plan.key), digest(payload), new_origin()
    if plan.key or plan.backoff or plan.timeout or outputs or meta:
        backoff = msgspec.structs.astuple(plan.backoff) if plan.backoff else None
        task.spec = msgspec.json.encode(Spec(plan.key, backoff, plan.timeout, bool(outputs), meta or {}))
    return task
