"""When a bulk call starts, and how it shares a worker with other tasks."""

import threading
import time

import pytest

import dibs
from dibs.client.clock import StoreClock
from dibs.core.exchange import Job
from dibs.errors import StoreUnavailable
from dibs.testing import Harness
from dibs.worker.leases import Leases
from tests.support.waiting import wait_until


@pytest.fixture
def harness(url, request):
    with Harness(url=url, concurrency=getattr(request, "param", 1)) as harness:
        yield harness


def recording(app, calls, name="bulk", **options):
    return app.bulk_task(name=name, **options)(lambda items: calls.append(items))


@pytest.mark.parametrize("harness", [1, 16], indirect=True)
def test_full_calls_start_at_once_and_a_partial_one_waits_in_the_store(harness):
    calls = []
    bulk = recording(harness.app, calls, size=4, wait=10)
    refs = [bulk.enqueue(number) for number in range(9)]
    harness.advance(6)
    bulk.enqueue(9)
    harness.advance(3.9)
    assert sorted(calls) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (refs[8].get().status, harness.client.inspect(refs[8]).attempts) == ("queued", [])
    harness.advance(0.1)
    assert calls[2:] == [[8, 9]]


def test_the_wait_counts_from_when_a_task_is_due(harness):
    start, bulk = harness.now, recording(harness.app, [], size=4, wait=10)
    harness.finish(bulk.using(delay=100).enqueue(1))
    assert (harness.now - start).total_seconds() == 110


def test_calls_and_ordinary_tasks_share_a_slot_by_priority_and_then_age(harness):
    ran = []
    bulk = recording(harness.app, ran, size=2)
    ordinary = harness.app.task(name="ordinary")(lambda label: ran.append(label))
    harness.run_until_idle()
    for number in (1, 3):
        ordinary.enqueue(f"before {number}")
        bulk.enqueue(number), bulk.enqueue(number + 1)
    ordinary.enqueue("last")
    ordinary.using(priority=1).enqueue("urgent")
    bulk.using(priority=2).enqueue(5), bulk.using(priority=2).enqueue(6)
    harness.run_until_idle()
    assert ran == [[5, 6], "urgent", "before 1", [1, 2], "before 3", [3, 4], "last"]


@pytest.mark.parametrize("harness", [4], indirect=True)
def test_one_claim_can_begin_calls_of_several_names(harness):
    calls = []
    first, second = (recording(harness.app, calls, name, size=5) for name in "ab")
    for number in range(5):
        first.enqueue(number), second.enqueue(-number)
    harness.run_until_idle()
    assert sorted(calls) == [[0, -1, -2, -3, -4], [0, 1, 2, 3, 4]]


def test_a_call_takes_no_more_tasks_than_their_limit_allows(harness):
    calls, start = [], harness.now
    bulk = recording(harness.app, calls, size=3, wait=0, limit=dibs.Limit("api", rate=1, per=60, burst=2))
    refs = [bulk.enqueue(number) for number in range(3)]
    harness.finish(refs[-1])
    assert (calls, round((harness.now - start).total_seconds())) == ([[0, 1], [2]], 60)


def test_a_call_keeps_its_place_at_a_limit_for_longer_than_a_lane_is_remembered(harness):
    ran, limit = [], dibs.Limit("api", rate=1, per=60)
    bulk = recording(harness.app, ran, size=1, limit=limit)
    ordinary = harness.app.task(name="ordinary", limit=limit)(lambda label: ran.append(label))
    ordinary.enqueue("first"), bulk.enqueue(1), ordinary.enqueue("last")
    harness.advance(59)
    harness.jump(1)
    assert harness.client.claim("another worker", names=["ordinary"]) is None
    harness.advance(61)
    assert ran == ["first", [1], "last"]


def test_tasks_enqueued_by_name_get_the_handlers_limit_and_attempts(harness):
    calls = []
    recording(harness.app, calls, size=3, wait=0, max_attempts=9, limit=dibs.Limit("api", concurrency=2))
    tasks = [harness.client.enqueue("bulk", {"item": number}) for number in range(3)]
    harness.run_until_idle()
    assert (calls, harness.client.get(tasks[0]).max_attempts) == ([[0, 1], [2]], 9)


def test_a_call_takes_one_slot_and_a_running_worker_sees_it_fill(app):
    calls, gate = [], threading.Event()

    @app.bulk_task(size=3, wait=3_600)
    def bulk(items):
        calls.append(items)
        gate.wait(60)

    with dibs.Worker(app, concurrency=2) as worker:
        refs = [bulk.enqueue(number) for number in range(9)]
        wait_until(lambda: len(calls) == 2)
        assert (worker.running, app.client.count(status="queued")) == (6, 3)
        gate.set()
        refs[-1].result(60)
    assert sorted(calls) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_until_idle_waits_for_a_partial_call_on_its_own_queues(app):
    calls = []
    bulk = recording(app, calls, size=2, wait=0.3)
    ref = bulk.enqueue(1)
    bulk.using(queue="other").enqueue(2)
    dibs.Worker(app, queues=["default"]).run(until_idle=True)
    assert calls == [[1]]
    assert (ref.get().started_at - ref.get().run_at).total_seconds() >= 0.3


@pytest.mark.stores("memory")
@pytest.mark.parametrize("took_effect", [False, True])
def test_a_call_starts_as_it_is_if_the_claim_for_its_rest_fails(app, monkeypatch, took_effect):
    calls, failed, store = [], [], app._session.store
    bulk, exchange = recording(app, calls, size=3, wait=0), store.exchange

    def fail_once(request, timeout=None):
        if not failed and request.claim_request and len(request.claim_request.tokens) == 2:
            failed.append(exchange(request, timeout) if took_effect else None)
            raise StoreUnavailable("the reply was lost")
        return exchange(request, timeout)

    monkeypatch.setattr(store, "exchange", fail_once)
    refs = [bulk.enqueue(number) for number in range(3)]
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    assert calls[0] == [0]
    assert sorted(item for call in calls for item in call) == [0, 1, 2]
    assert [ref.get().attempts for ref in refs] == [1, 1, 1]


@pytest.mark.stores("memory")
def test_a_worker_with_no_bulk_handler_never_peeks(app, monkeypatch):
    requests, store = [], app._session.store
    exchange = store.exchange
    monkeypatch.setattr(store, "exchange", lambda *given: requests.append(given[0]) or exchange(*given))
    app.task(name="job")(lambda: None).enqueue()
    dibs.Worker(app).run(until_idle=True)
    assert {request.peek for request in requests} == {None}
    assert all(request.claim_request.tokens for request in requests if request.claim_request)


@pytest.mark.stores("memory")
def test_the_first_tasks_of_a_call_do_not_start_on_a_lease_that_a_renewal_missed(app):
    leases = Leases(app._session, 30, StoreClock())
    first = Job("id", "token", 1, "bulk", "default", b"{}", b"", 1, 3, (), False, True, 1.0)
    asked_at = time.monotonic()
    assert leases.renew()
    assert not leases.add([first], asked_at)
    assert not leases.add([], time.monotonic())  # the claim for the rest of the call
    assert leases.renew()
    assert leases.add([], time.monotonic())
