"""Building the `InsertParams` that a store takes, from a name, a payload and options."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from dibs.core import codec, metadata, options, rotation, templates, validation
from dibs.core.ids import digest, keyed_id, new_id, new_origin
from dibs.core.options import MAX_BATCH, ResolvedOptions
from dibs.core.records import ROOT, TAG, InsertParams
from dibs.core.task_spec import Spec
from dibs.errors import InvalidTask, shown

_encode = msgspec.json.Encoder().encode


class Inherited(NamedTuple):
    """What a task takes from the handler that enqueues it."""

    fair: str | None = None
    spawned_by: str | None = None
    root: str | None = None
    tags: tuple[str, ...] = ()
    headers: Mapping[str, str] = {}


NOTHING_INHERITED = Inherited()


def encode_payload(name: str, payload: Any, limit: int) -> tuple[bytes, list[str]]:
    """Encode a payload without annotations. Also return the ids of the tasks whose outputs it holds."""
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
    """Quickly encode the usual payload, which has only scalars. For any other, or a bad one, return None."""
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
    except ValueError:  # It has an unpaired surrogate, or an integer with too many digits.
        return None
    return data if len(data) <= limit else None


def insert_params(
    name: str,
    payload: bytes,
    resolved: ResolvedOptions,
    outputs: Sequence[str] = (),
    meta: dict[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    task_id: str = "",
    inherited: Inherited = NOTHING_INHERITED,
    hooks: Sequence[metadata.EnqueueHook] = (),
) -> InsertParams:
    """Build one task. `defaults` are the handler's, for key templates that name an omitted argument."""
    task = InsertParams(
        task_id or new_id(),
        name,
        resolved.queue,
        payload,
        b"",
        resolved.priority,
        resolved.delay,
        resolved.run_at,
    )
    if resolved is options.DEFAULT and inherited is NOTHING_INHERITED and not (outputs or meta or hooks):
        return task
    if inherited.fair is not None:
        task.fair, task.fair_hash = inherited.fair, rotation.fair_hash(inherited.fair)
    if inherited.root is not None:
        task.spawned_by, task.labels = inherited.spawned_by, (ROOT + inherited.root,)
    task.on_failure = resolved.on_failure
    if task.on_failure and task.on_failure.name == name:
        raise options.hook_loop(name)
    task.max_attempts, task.keep, task.cost = resolved.max_attempts, resolved.keep, resolved.cost
    task.unique, task.expires = resolved.unique, resolved.expires
    task.runs_after_failure = resolved.on_upstream_failure == "run"
    task.after = tuple(dict.fromkeys((*resolved.after, *outputs))) if outputs else resolved.after
    if len(task.after) > MAX_BATCH:
        raise InvalidTask(f"after: {name!r} has over {MAX_BATCH:,} parents; join them in stages")
    if resolved.debounce and outputs:
        raise options.not_with_debounce("another task's .output")
    tags, headers = inherited.tags, {}
    if resolved.has_templates:
        arguments = {**(defaults or {}), **codec.decode(payload)}
        _fill_keys(task, resolved, arguments)
        if resolved.tags:
            tags = metadata.merge_tags(tags, metadata.fill_tags(resolved.tags, arguments))
    if tags:
        task.labels += tuple([TAG + tag for tag in tags])
    if hooks or resolved.headers or inherited.headers:
        headers = metadata.merge_headers(name, inherited.headers, resolved.headers or {}, hooks)
    if resolved.key is not None:
        task.id, task.digest, task.origin = keyed_id(name, resolved.key), digest(payload), new_origin()
    if resolved.key or resolved.backoff or resolved.timeout or outputs or meta or task.labels or headers:
        backoff = msgspec.structs.astuple(resolved.backoff) if resolved.backoff else None
        spec = Spec(resolved.key, backoff, resolved.timeout, bool(outputs), meta or {}, inherited.root)
        task.spec = _encode(replace(spec, tags=tags, headers=headers) if tags or headers else spec)
    return task


def _fill_keys(task: InsertParams, resolved: ResolvedOptions, arguments: Mapping[str, Any]) -> None:
    if resolved.limit is not None:
        task.limits = options.rules(resolved.limit, resolved.cost, arguments)
    if resolved.fair:
        task.fair = templates.fill("fair", resolved.fair, arguments)
        task.fair_hash = rotation.fair_hash(task.fair)
    if order := resolved.order:
        task.order = templates.fill("order", order.key, arguments)
        task.order_skips_dead = order.on_dead == "continue"
    if debounce := resolved.debounce:
        task.debounce = templates.fill("debounce", debounce.key, arguments)
        task.quiet = validation.duration("quiet", debounce.quiet)
        task.max_wait = validation.duration("max_wait", debounce.max_wait)
