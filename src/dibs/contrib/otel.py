"""OpenTelemetry: a span for each enqueue, and one for each attempt that links to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from dibs import App, AsyncClient, Client, Context
from dibs.app.introspection import enqueue_metadata, is_suspension
from dibs.client import admin
from dibs.errors import missing_extra

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise missing_extra("dibs.contrib.otel", "otel", error) from None

__all__ = ["instrument"]


def instrument(
    target: App | Client | AsyncClient, tracer_provider: trace.TracerProvider | None = None
) -> None:
    """Trace what `target` enqueues and, if it is an app, what its workers run.

    Call it once, in producers and in workers. Spans go to `tracer_provider`, or else to the global one.
    """
    tracer = trace.get_tracer("dibs", tracer_provider=tracer_provider)
    client = target.client if isinstance(target, App) else admin.sync_client(target)

    def on_enqueue(name: str, queue: str | None) -> dict[str, str]:
        carrier: dict[str, str] = {}
        attributes = _attributes(client, "enqueue", "create", name, queue)
        with tracer.start_as_current_span(
            f"enqueue {name}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ):
            propagate.inject(carrier)
        return carrier

    def trace_attempt(ctx: Context) -> Iterator[None]:
        origin = propagate.extract(enqueue_metadata(ctx))
        enqueue = trace.get_current_span(origin).get_span_context()
        attributes = _attributes(client, "process", "process", ctx.name, ctx.queue)
        attributes |= {"messaging.message.id": ctx.id, "dibs.attempt": ctx.attempt}
        # The context is attached, and not only made the span's parent, so that the handler sees its baggage.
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

    admin.add_enqueue_hook(client, on_enqueue)
    if isinstance(target, App):
        target.middleware(trace_attempt)


def _attributes(
    client: Client, operation: str, kind: str, name: str, queue: str | None
) -> dict[str, str | int]:
    """Return the attributes that OpenTelemetry's messaging conventions ask of every span."""
    found: dict[str, str | int | None] = {
        "messaging.system": "dibs",
        "messaging.operation.name": operation,
        "messaging.operation.type": kind,
        "messaging.destination.name": queue,
        "dibs.name": name,
    }
    # A file has no server, and a URL that lists several hosts has no single one.
    with suppress(ValueError):
        address = urlsplit(client.url)
        if not address.scheme.startswith(("sqlite", "memory")) and "," not in address.netloc:
            found |= {"server.address": address.hostname, "server.port": address.port}
    return {key: value for key, value in found.items() if value is not None}


def _recording_failure(span: trace.Span, ctx: Context) -> Iterator[None]:
    try:
        yield
    except BaseException as failure:
        if not is_suspension(failure) and (isinstance(failure, Exception) or not ctx.stop_reason):
            kind = type(failure)
            span.record_exception(failure)
            span.set_attribute(
                "error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            )
            span.set_status(trace.StatusCode.ERROR, kind.__name__)
        raise
    finally:
        if ctx.stop_reason:
            span.set_attribute("error.type", str(ctx.stop_reason))
            span.set_status(trace.StatusCode.ERROR, f"stopped: {ctx.stop_reason}")
