"""The outcome of a run that raised `Continue`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from dibs.app.definition import Definition
from dibs.core import codec
from dibs.core.exchange import Job, Outcome
from dibs.core.records import Kind, Status
from dibs.core.task_spec import read_spec
from dibs.errors import InvalidState, InvalidTask


def outcome(
    handler: Definition,
    job: Job,
    arguments: Mapping[str, Any] | None,
    signals_read: Iterable[str],
    carried_over: Mapping[str, Any],
) -> Outcome:
    """Return the outcome that starts the next generation. Raises if that could not run."""
    if handler._bulk:
        raise InvalidState("Continue: a bulk handler's tasks have no steps to drop; enqueue another task")
    # The spec is changed as plain JSON, which keeps the fields that only a later version knows.
    spec = {**(codec.decode(job.spec) if job.spec else {}), **carried_over}
    spec["generation"] = read_spec(job.spec).generation + 1
    payload = job.payload
    if arguments is not None:
        payload = _payload(handler, arguments)
        spec.pop("outputs", None)
    return Outcome(
        job.id,
        job.token,
        Kind.CONTINUED,
        Status.QUEUED,
        delay=0,  # It goes behind the tasks that are due already, or one that never ends would starve them.
        forget=tuple(sorted(signals_read)),
        payload=payload,
        spec=msgspec.json.encode(spec),
    )


def _payload(handler: Definition, arguments: Mapping[str, Any]) -> bytes:
    """Encode arguments that are given as `enqueue` takes them, or else in their JSON form."""
    try:
        payload, outputs = handler._encode_replacement(arguments)
    except InvalidTask as error:
        raise InvalidTask(f"Continue: {error}") from None
    if outputs:
        raise InvalidTask("Continue: its payload cannot hold a task's .output; pass the ref, and gather it")
    return payload
