import asyncio
import sys
from urllib.parse import urlsplit

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import dibs
from dibs.contrib.otel import instrument
from tests.support.waiting import wait_until


def traced(app):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(app, provider)
    return provider, exporter


def test_each_attempt_links_to_its_enqueue_and_a_child_stays_in_the_trace(app):
    provider, exporter = traced(app)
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


@pytest.mark.parametrize("typed", [False, True])
def test_spans_carry_what_the_messaging_conventions_require(app, url, typed):
    _, exporter = traced(app)
    mail = app.task(name="mail", queue="slow")(lambda: None)
    task = mail.enqueue() if typed else app.client.enqueue("mail", queue="slow")
    dibs.Worker(app).run(until_idle=True)

    enqueue, process = (dict(span.attributes) for span in exporter.get_finished_spans())
    shared = {"messaging.system": "dibs", "messaging.destination.name": "slow", "dibs.name": "mail"}
    if port := urlsplit(url).port:
        shared |= {"server.address": urlsplit(url).hostname, "server.port": port}
    assert enqueue == {**shared, "messaging.operation.name": "enqueue", "messaging.operation.type": "create"}
    assert process == {
        **shared,
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.message.id": task.id,
        "dibs.attempt": 1,
    }


@pytest.mark.stores("memory")
def test_error_type_is_set_when_an_attempt_fails_and_only_then(app):
    _, exporter = traced(app)

    @app.task(max_attempts=1, timeout=0.2)
    async def slow():
        await asyncio.Event().wait()

    @app.task(max_attempts=1)
    def ends(how: str):
        if how == "exit":
            sys.exit(3)
        raise {
            "builtin": KeyError(),
            "fatal": dibs.Fatal("no"),
            "snooze": ExceptionGroup("", [dibs.Snooze(600)]),
        }[how]

    refs = [slow.enqueue(), *map(ends.enqueue, ("exit", "builtin", "fatal", "snooze"))]
    with dibs.Worker(app):
        wait_until(lambda: len(exporter.get_finished_spans()) == 2 * len(refs))
    spans = {span.attributes.get("messaging.message.id"): span for span in exporter.get_finished_spans()}
    kinds = [spans[ref.id].attributes.get("error.type") for ref in refs]
    assert kinds == ["timeout", "SystemExit", "KeyError", f"{dibs.Fatal.__module__}.Fatal", None]
    assert [spans[ref.id].status.is_ok for ref in refs] == [kind is None for kind in kinds]


@pytest.mark.stores("memory")
def test_baggage_reaches_the_handler_and_its_children_and_no_other_task(app):
    traced(app)

    @app.task
    async def child() -> str | None:
        return baggage.get_baggage("tenant")

    @app.task
    def parent() -> tuple[str | None, str]:
        return baggage.get_baggage("tenant"), child.enqueue().id

    attached = context.attach(baggage.set_baggage("tenant", "acme & co"))
    first = parent.enqueue()
    context.detach(attached)
    second = parent.enqueue()
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    for ref, tenant in ((first, "acme & co"), (second, None)):
        seen, child_id = ref.result(0)
        assert seen == child.ref(child_id).result(0) == tenant
