"""OpenTelemetry: a span for each enqueue, and one for each attempt that links to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from dibs import App, AsyncClient, Client, Context, Snooze
from dibs.app.control import Suspend
from dibs.client.session import StoreSession
from dibs.core.task_spec import spec_or_default
from dibs.errors import missing_extra
from dibs.stores.urls import redact

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise missing_extra("dibs.contrib.otel", "otel", error) from None


def instrument(
    target: App | Client | AsyncClient, tracer_provider: trace.TracerProvider | None = None
) -> None:
    """Trace what `target` enqueues and, if it is an app, what its workers run."""
    tracer = trace.get_tracer("dibs", tracer_provider=tracer_provider)
    session = target._client._session if isinstance(target, AsyncClient) else target._session

    def stamp(name: str, queue: str | None) -> dict[str, str]:
        carrier: dict[str, str] = {}
        attributes = _attributes(session, "enqueue", "create", name, queue)
        with tracer.start_as_current_span(
            f"enqueue {name}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ):
            propagate.inject(carrier)
        return carrier

    def around(ctx: Context) -> Iterator[None]:
        origin = propagate.extract(spec_or_default(ctx._job.spec).meta)
        enqueue = trace.get_current_span(origin).get_span_context()
        attributes = _attributes(session, "process", "process", ctx.name, ctx.queue)
        attributes |= {"messaging.message.id": ctx.id, "dibs.attempt": ctx.attempt}
        # Attached, and not only made the span's parent, so that the handler sees its baggage too.
        attached = context.attach(origin)
        try:
            with tracer.start_as_current_span(
                f"process {ctx.name}",
                kind=trace.SpanKind.CONSUMER,
                attributes=attributes,
                links=[trace.Link(enqueue)] if enqueue.is_valid else [],
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                yield from _recording_failure(span, ctx)
        finally:
            context.detach(attached)

    session.enqueue_hooks.append(stamp)
    if isinstance(target, App):
        target.middleware(around)


def _attributes(
    session: StoreSession, operation: str, kind: str, name: str, queue: str | None
) -> dict[str, str | int]:
    """What the messaging conventions ask of every span."""
    found: dict[str, str | int | None] = {
        "messaging.system": "dibs",
        "messaging.operation.name": operation,
        "messaging.operation.type": kind,
        "messaging.destination.name": queue,
        "dibs.name": name,
    }
    # A file has no server, and a URL that lists several hosts has no single one.
    with suppress(ValueError):
        address = urlsplit(redact(session.settings.url))
        if not address.scheme.startswith(("sqlite", "memory")) and "," not in address.netloc:
            found |= {"server.address": address.hostname, "server.port": address.port}
    return {key: value for key, value in found.items() if value is not None}


def _recording_failure(span: trace.Span, ctx: Context) -> Iterator[None]:
    try:
        yield
    except BaseException as failure:
        if _is_failure(failure) and (isinstance(failure, Exception) or not ctx._stop):
            kind = type(failure)
            span.record_exception(failure)
            span.set_attribute(
                "error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            )
            span.set_status(trace.StatusCode.ERROR, kind.__name__)
        raise
    finally:
        if ctx._stop:
            span.set_attribute("error.type", str(ctx._stop))
            span.set_status(trace.StatusCode.ERROR, f"stopped: {ctx._stop}")


def _is_failure(raised: BaseException) -> bool:
    """A snooze or a wait only pauses the task, even when a task group has wrapped it."""
    if isinstance(raised, BaseExceptionGroup):
        return any(map(_is_failure, raised.exceptions))
    return not isinstance(raised, Snooze | Suspend)
