"""The Sentry event for a failure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sentry_sdk
from sentry_sdk.utils import event_from_exception

from dibs.app.introspection import FailedAttempt, StackFrame
from dibs.contrib.sentry.tracing import IS_VERSION_2

if TYPE_CHECKING:
    from sentry_sdk._types import Event, Hint

_MECHANISM = {"type": "dibs", "handled": False}


def tags(task_id: str, name: str, queue: str) -> dict[str, str]:
    return {"dibs.task_id": task_id, "dibs.task": name, "dibs.queue": queue}


def build(
    attempts: Sequence[FailedAttempt], exception: BaseException | None, send_payloads: bool
) -> tuple[Event, Hint]:
    first = attempts[0]
    event, hint = _from_error(first) if exception is None else _from_exception(exception)
    task: dict[str, Any] = {
        "id": first.task_id,
        "name": first.name,
        "queue": first.queue,
        "attempt": first.attempt,
        "max_attempts": first.max_attempts,
    }
    if len(attempts) > 1:
        task |= {"task_count": len(attempts), "task_ids": [attempt.task_id for attempt in attempts]}
    if send_payloads:
        task |= {"payload": first.payload, "headers": first.headers}
    # A child that is killed just as it reports a failure makes the supervisor report it too. Sentry keeps
    # only one event with this id.
    event["event_id"] = first.id
    event["transaction"] = first.name
    event["contexts"] = {"dibs": task}
    event["tags"] = {"dibs.dead_letter": str(any(attempt.is_dead_letter for attempt in attempts)).lower()}
    return event, hint


def _from_exception(exception: BaseException) -> tuple[Event, Hint]:
    # Without the options, version 2 would send local variables even where the app has turned that off.
    options: dict[str, Any] = {"client_options": sentry_sdk.get_client().options} if IS_VERSION_2 else {}
    event, hint = event_from_exception(exception, mechanism=dict(_MECHANISM), **options)
    for value in event["exception"]["values"]:
        for frame in value.get("stacktrace", {}).get("frames", ()):
            # The variables of dibs's own frames hold payloads, tokens and the store's URL.
            if (frame.get("module") or "").partition(".")[0] == "dibs":
                frame.pop("vars", None)
    return event, hint


def _from_error(attempt: FailedAttempt) -> tuple[Event, Hint]:
    error = attempt.error
    value: dict[str, Any] = {"type": error.type, "value": error.message, "mechanism": dict(_MECHANISM)}
    if attempt.stack:
        value["stacktrace"] = {"frames": [_frame(frame) for frame in attempt.stack]}
    # Sentry would group by the message, which all handlers share, or by wherever the time happened to end.
    fingerprint = ["dibs", error.type, attempt.name]
    return {"level": "error", "exception": {"values": [value]}, "fingerprint": fingerprint}, {}


def _frame(frame: StackFrame) -> dict[str, Any]:
    return {
        "module": frame.module,
        "abs_path": frame.path,
        "filename": frame.path,
        "function": frame.function,
        "lineno": frame.line,
    }
