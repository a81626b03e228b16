from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import dibs
from dibs.contrib.otel import instrument


def test_each_attempt_links_to_its_enqueue_and_a_child_stays_in_the_trace(app):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(app, provider)
    mail = app.task(name="mail")(lambda: None)

    @app.task(backoff=0)
    async def charge():
        ctx = dibs.context()
        await ctx.asleep("pause", 1e-6)
        if ctx.attempt == 1:
            raise OSError
        await mail.aenqueue()

    with provider.get_tracer("shop").start_as_current_span("checkout") as request:
        ref = charge.enqueue()
    with dibs.Worker(app):
        ref.result(20)
    dibs.Worker(app).run(until_idle=True)

    spans = exporter.get_finished_spans()
    (enqueue,) = [span for span in spans if span.name == "enqueue charge"]
    attempts = [span for span in spans if span.name == "process charge"]
    assert [(span.attributes["dibs.attempt"], span.status.is_ok) for span in attempts] == [
        (1, True),
        (1, False),
        (2, True),
    ]
    assert {span.links[0].context.span_id for span in attempts} == {enqueue.context.span_id}
    assert {"enqueue mail", "process mail"} <= {span.name for span in spans}
    assert {span.context.trace_id for span in spans} == {request.get_span_context().trace_id}
