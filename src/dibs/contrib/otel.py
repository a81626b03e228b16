"""OpenTelemetry: a span for each enqueue, and one for each attempt that links to it."""

from __future__ import annotations

from collections.abc import Iterator

from dibs import App, AsyncClient, Client, Context, Snooze, drafts
from dibs.errors import missing_extra

try:
    from opentelemetry import propagate, trace
except ImportError as error:
    raise missing_extra("dibs.contrib.otel", "otel", error) from None


def instrument(
    target: App | Client | AsyncClient, tracer_provider: trace.TracerProvider | None = None
) -> None:
    """Trace what `target` enqueues and, if it is an app, what its workers run."""
    tracer = trace.get_tracer("dibs", tracer_provider=tracer_provider)

    def stamp(name: str) -> dict[str, str]:
        carrier: dict[str, str] = {}
        attributes = {"messaging.system": "dibs", "messaging.operation.type": "create", "dibs.name": name}
        with tracer.start_as_current_span(
            f"enqueue {name}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ):
            propagate.inject(carrier)
        return carrier

    def around(ctx: Context) -> Iterator[None]:
        origin = propagate.extract(drafts.spec_or_default(ctx._job.spec).meta)
        enqueue = trace.get_current_span(origin).get_span_context()
        with tracer.start_as_current_span(
            f"process {ctx.name}",
            origin,
            trace.SpanKind.CONSUMER,
            {
                "messaging.system": "dibs",
                "messaging.operation.type": "process",
                "messaging.destination.name": ctx.queue,
                "messaging.message.id": ctx.id,
                "dibs.name": ctx.name,
                "dibs.attempt": ctx.attempt,
            },
            [trace.Link(enqueue)] if enqueue.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as failure:
                if not isinstance(failure, Snooze):
                    span.record_exception(failure)
                    span.set_status(trace.StatusCode.ERROR, type(failure).__name__)
                raise
            finally:
                if ctx._stop:
                    span.set_status(trace.StatusCode.ERROR, f"stopped: {ctx._stop}")

    link = target._client._link if isinstance(target, AsyncClient) else target._link
    link.stampers.append(stamp)
    if isinstance(target, App):
        target.middleware(around)
