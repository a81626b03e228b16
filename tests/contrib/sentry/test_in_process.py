"""Sentry with a worker in this process."""

import asyncio
import contextlib
import json
import logging
import threading
import time

import pytest
import sentry_sdk

import dibs
from dibs.app import observers
from dibs.contrib.sentry import DibsIntegration
from tests.contrib.sentry import recording
from tests.contrib.sentry.recording import IS_VERSION_2, error, functions
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usually("sqlite")


@pytest.fixture
def work(app, tmp_path):
    def work():
        dibs.Worker(app).run(until_idle=True)
        return recording.items(tmp_path / "sent", "event")

    return work


def divide():
    return 1 / 0


@pytest.mark.parametrize("is_async", [False, True])
def test_each_failed_attempt_is_one_event_with_its_stack(app, sentry, work, is_async):
    def plain():
        divide()

    async def coroutine():
        divide()

    sentry()
    ref = app.task(name="job", max_attempts=2, backoff=0, queue="q")(
        coroutine if is_async else plain
    ).enqueue()
    first, second = work()
    assert error(first)["type"] == "ZeroDivisionError" and not error(first)["mechanism"]["handled"]
    assert functions(first) == ["coroutine" if is_async else "plain", "divide"]
    tags = {"dibs.task_id": ref.id, "dibs.task": "job", "dibs.queue": "q"}
    assert first["tags"] == tags | {"dibs.dead_letter": "false"}
    assert second["tags"] == tags | {"dibs.dead_letter": "true"}
    assert [event["contexts"]["dibs"]["attempt"] for event in (first, second)] == [1, 2]
    assert first["event_id"] != second["event_id"]


def test_a_payload_or_a_result_that_does_not_fit_is_an_event(app, sentry, work):
    @app.task
    def typed(number: int):
        return object()

    sentry()
    ids = {app.client.enqueue("typed", {"number": "one"}).id, typed.enqueue(1).id}
    events = work()
    assert len(events) == 2 and {event["tags"]["dibs.task_id"] for event in events} == ids


@pytest.mark.parametrize("how", ["polls", "awaits", "blocks_the_loop"])
def test_a_timeout_is_one_event_that_shows_where_the_handler_was(app, sentry, work, how):
    def spin():
        while dibs.context().stop_reason is None:
            time.sleep(0.01)

    async def nap():
        await asyncio.sleep(60)

    def polls():
        spin()

    async def awaits():
        await nap()

    async def blocks_the_loop():
        spin()

    sentry()
    app.task(timeout=0.3, max_attempts=1)(locals()[how]).enqueue()
    (event,) = work()
    assert error(event)["type"] == "TimeoutError"
    assert functions(event)[:2] == [how, "nap" if how == "awaits" else "spin"]


def test_a_bulk_call_has_one_event_for_each_exception(app, sentry, work):
    @app.bulk_task(size=3, max_attempts=1)
    def raises(items: list[int]) -> None:
        divide()

    @app.bulk_task(size=3, max_attempts=1)
    async def returns(items: list[int]) -> list[int | Exception]:
        return [KeyError(item) if item else item for item in items]

    sentry()
    together = [raises.enqueue(item).id for item in range(3)]
    alone = [returns.enqueue(item).id for item in range(3)]
    found = sorted((error(event)["value"], event["tags"]["dibs.task_id"], event) for event in work())
    assert [one[:2] for one in found] == [("1", alone[1]), ("2", alone[2]), ("division by zero", together[0])]
    assert found[2][2]["contexts"]["dibs"]["task_ids"] == together


def test_waits_snoozes_continues_and_the_tries_of_steps_are_no_events(app, sentry, work):
    pending = [dibs.Snooze(0), dibs.Continue()]
    tries = [divide, int]

    @app.task
    def patient():
        ctx = dibs.context()
        if pending:
            raise pending.pop()
        ctx.using(max_attempts=2, backoff=0).step("flaky", lambda: tries.pop(0)())
        ctx.receive("go")

    sentry()
    ref = patient.enqueue()
    assert work() == []
    assert app.client.get(ref.id).status == "waiting" and not tries


@pytest.mark.parametrize("notices_by", ["a stop", "a refused step"])
def test_a_cancel_is_no_event(app, sentry, work, notices_by):
    @app.task(max_attempts=1)
    def cancelled():
        ctx = dibs.context()
        app.client.cancel(ctx.id)
        if notices_by == "a stop":
            wait_until(lambda: ctx.cancelled)
        else:
            ctx.step("late", int)
        raise ValueError("told to stop")

    sentry()
    ref = cancelled.enqueue()
    assert work() == []
    assert app.client.get(ref.id).status == "cancelled"


@pytest.mark.parametrize("max_attempts", [1, 2])
def test_an_expired_lease_is_one_event_from_the_worker_that_recovers_it(app, sentry, work, max_attempts):
    sentry()
    ref = app.task(name="job", max_attempts=max_attempts)(lambda: None).enqueue()
    app.client.claim(lease=0.05)
    with dibs.Worker(app, lease=2):
        wait_until(lambda: app.client.get(ref.id).finished_at)
    (event,) = work()
    assert (error(event)["type"], event["contexts"]["dibs"]["attempt"]) == ("LeaseExpired", 1)
    assert event["tags"]["dibs.dead_letter"] == ("true" if max_attempts == 1 else "false")
    assert sentry_sdk.get_traceparent().startswith(event["contexts"]["trace"]["trace_id"])


def test_other_errors_that_are_logged_are_still_events(app, sentry, work):
    app.on_shutdown(divide)
    app.task(name="noisy")(lambda: logging.getLogger("shop").error("out of stock")).enqueue()
    sentry()
    own, worker = work()
    assert (own["logger"], own["tags"]["dibs.task"], worker["logger"]) == ("shop", "noisy", "dibs.worker")


def test_concurrent_tasks_have_their_own_scopes_which_start_from_the_apps(app, sentry, work):
    arrived, lock = [], threading.Lock()

    def arrive(who):
        sentry_sdk.set_tag(who, "yes")
        sentry_sdk.add_breadcrumb(message=who, category="mine")
        with lock:
            arrived.append(who)

    @app.task(max_attempts=1)
    def plain(who):
        arrive(who)
        wait_until(lambda: len(arrived) == 4)
        raise ValueError(who)

    @app.task(max_attempts=1)
    async def coroutine(who):
        arrive(who)
        while len(arrived) < 4:
            await asyncio.sleep(0.01)
        raise ValueError(who)

    plain.enqueue("a"), plain.enqueue("b"), coroutine.enqueue("c"), coroutine.enqueue("d")
    sentry()
    sentry_sdk.set_tag("region", "eu")
    events = work()
    for event in events:
        who = error(event)["value"]
        assert {tag for tag in event["tags"] if not tag.startswith("dibs.")} == {who, "region"}
        assert [one["message"] for one in event["breadcrumbs"]["values"] if one["category"] == "mine"] == [
            who
        ]
    assert len({event["contexts"]["trace"]["trace_id"] for event in events}) == 4


def test_the_trace_continues_from_the_enqueue(app, sentry, work):
    job = app.task(name="job", max_attempts=1)(divide)
    path = sentry(traces_sample_rate=1.0)
    with (sentry_sdk.start_transaction if IS_VERSION_2 else sentry_sdk.start_span)(name="view") as view:
        job.enqueue()
    (event,) = work()
    spans = recording.spans(path)
    publish, process = spans["queue.publish"], spans["queue.process"]
    assert (publish["parent_span_id"], process["parent_span_id"]) == (view.span_id, publish["span_id"])
    assert event["contexts"]["trace"]["trace_id"] == process["trace_id"] == view.trace_id
    assert process["status"] in ("error", "internal_error")


def test_payloads_and_headers_are_sent_only_when_asked_for(app, sentry, work):
    @contextlib.contextmanager
    def around(ctx):
        yield

    @app.task(max_attempts=1)
    def charge(card):
        del card
        dibs.context().step("charge", divide)

    app.middleware(around)
    card, who = "4242" * 4, "ann" + "@example.com"
    asked = [{"integration": DibsIntegration(send_payloads=True)}] + [
        {"send_default_pii": True}
    ] * IS_VERSION_2
    for options in ({}, *asked):
        sentry(**options)
        charge.using(headers={"who": who}).enqueue(card)
        event = work()[-1]
        own = [frame for frame in error(event)["stacktrace"]["frames"] if frame["module"].startswith("dibs.")]
        assert own and not any("vars" in frame for frame in own)
        assert (card in json.dumps(event), who in json.dumps(event)) == (bool(options), bool(options))


def test_an_observer_that_raises_changes_no_outcome(app, caplog):
    class Broken(observers.Observer):
        def running(self, ctx):
            raise RuntimeError("running")

        def failed(self, attempts, exception):
            raise RuntimeError("failed")

    observers.observers.append(Broken())
    try:
        ref = app.task(max_attempts=1)(divide).enqueue()
        dibs.Worker(app).run(until_idle=True)
    finally:
        observers.observers.pop()
    assert app.client.get(ref.id).error.type == "ZeroDivisionError"
    assert caplog.messages.count("an observer failed") == 2
