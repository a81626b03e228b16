"""The spans of an enqueue and of a run.

Version 3 of the SDK streams spans. Version 2 has transactions, and another API, unless it is set to stream.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import sentry_sdk

from dibs import Context

IS_VERSION_2 = sentry_sdk.VERSION.startswith("2.")

_ORIGIN = "auto.queue.dibs"
# The baggage is not stored under the name of its header, which OpenTelemetry's uses.
_TRACE, _BAGGAGE = "sentry-trace", "sentry-baggage"

_run_span: ContextVar[Any] = ContextVar("dibs_sentry_span", default=None)


def _streams() -> bool:
    return not IS_VERSION_2 or sentry_sdk.get_client().options.get("trace_lifecycle") == "stream"


def _api() -> Any:
    return import_module("sentry_sdk.traces") if _streams() else sentry_sdk


def publish(name: str, queue: str | None) -> dict[str, str]:
    """Record an enqueue in the current span, if any, and return what lets a run continue the trace."""
    api, attributes = _api(), _attributes(queue)
    with contextlib.ExitStack() as stack:
        if api.get_current_span() is not None and _streams():
            attributes |= {"sentry.op": "queue.publish", "sentry.origin": _ORIGIN}
            stack.enter_context(api.start_span(name=name, attributes=attributes))
        elif api.get_current_span() is not None:
            span = stack.enter_context(api.start_span(name=name, op="queue.publish", origin=_ORIGIN))
            _set_data(span, attributes)
        found = {_TRACE: sentry_sdk.get_traceparent(), _BAGGAGE: sentry_sdk.get_baggage()}
    return {key: value for key, value in found.items() if value}


def continue_trace(metadata: Mapping[str, str], **transaction: str) -> Any:
    """Put the scope in the trace of an enqueue, or in a new one. Returns version 2's transaction."""
    headers = {"sentry-trace": metadata.get(_TRACE), "baggage": metadata.get(_BAGGAGE)}
    sentry_sdk.get_isolation_scope().set_new_propagation_context()
    return _api().continue_trace({key: value for key, value in headers.items() if value}, **transaction)


@contextlib.contextmanager
def processing(ctx: Context, metadata: Mapping[str, str]) -> Iterator[None]:
    """Enclose a run in a span that continues the trace of its enqueue."""
    attributes = _attributes(ctx.queue)
    attributes |= {"messaging.message.id": ctx.id, "messaging.message.retry.count": ctx.attempt - 1}
    if _streams():
        continue_trace(metadata)
        attributes |= {"sentry.op": "queue.process", "sentry.origin": _ORIGIN}
        attributes["sentry.segment.name.source"] = "task"
        span = _api().start_span(name=ctx.name, attributes=attributes, parent_span=None)
    else:
        settings = {"name": ctx.name, "op": "queue.process", "source": "task", "origin": _ORIGIN}
        span = _api().start_transaction(continue_trace(metadata, **settings))
        span.set_status("ok")
        _set_data(span, attributes)
    _run_span.set(span)  # Each run has context variables of its own.
    with span:
        yield


def mark_failed() -> bool:
    """Mark the span of the current run as failed. Returns False outside a run."""
    if (span := _run_span.get()) is None:
        return False
    if _streams():
        span.status = "error"
    else:
        span.set_status("internal_error")
    return True


def _attributes(queue: str | None) -> dict[str, str | int]:
    return {"messaging.system": "dibs", **({"messaging.destination.name": queue} if queue else {})}


def _set_data(span: Any, attributes: Mapping[str, str | int]) -> None:
    for key, value in attributes.items():
        span.set_data(key, value)
