"""No amount of data, and nothing that the store refuses, costs a healthy task its lease."""

import os
import threading
from urllib.parse import urlsplit

import pytest

import dibs
from dibs.core.records import Kind
from dibs.errors import StoreUnavailable, TooLarge
from tests.support.relay import Relay
from tests.support.waiting import wait_until

LEASE = 2
servers = pytest.mark.stores("redis", "postgres")


def text(size):
    return os.urandom(size // 2).hex()


@pytest.fixture
def slow(url, namespace, client):
    """An app behind a link of 250 kB/s, which at first gives each call one second."""
    client.count()
    port = urlsplit(url).port
    with Relay(port) as relay:
        relay.throttle(250_000)
        with dibs.App(url.replace(f":{port}", f":{relay.port}"), namespace=namespace, timeout=3) as app:
            yield app


def finish_beside_a_rival(client, tasks):
    """Wait for the tasks to end, while recovering every lease that expires."""
    wait_until(
        lambda: (
            not client.claim(names=[])
            and client.count("completed") + client.count("dead_letter") == len(tasks)
        ),
        timeout=90,
        interval=0.1,
    )
    return {(task.status, task.attempts) for task in client.get_many(tasks)}


@servers
@pytest.mark.parametrize(
    ("direction", "count", "size"),
    [("results", 12, 50_000), ("payloads", 12, 50_000), ("payloads", 1, 600_000)],
)
@pytest.mark.usually("postgres")
def test_values_that_take_longer_than_a_lease_to_cross_cost_no_lease(client, slow, direction, count, size):
    ran, done = [], threading.Event()

    @slow.task(max_attempts=1)
    def work(data: str):
        ran.append(1)
        return text(size) if direction == "results" else None

    @slow.task(max_attempts=1)
    def bystander():
        ran.append(0)
        wait_until(lambda: done.is_set() or dibs.context().cancelled, timeout=100)
        assert not dibs.context().cancelled

    small = client.enqueue("bystander")
    with dibs.Worker(slow, concurrency=20, lease=LEASE, grace=0):
        wait_until(lambda: ran)
        payload = {"data": text(size) if direction == "payloads" else ""}
        tasks = client.enqueue_many([dibs.NewTask("work", payload)] * count)
        assert finish_beside_a_rival(client, tasks) == {("completed", 1)}
        done.set()
        client.result(small, 30)
    assert sum(ran) == count


def intercept(app, monkeypatch, before):
    """Call `before` with each request on its way to the real store."""
    store = app._session.store
    exchange = store.exchange

    def intercepted(request, timeout=None):
        before(request)
        return exchange(request, timeout)

    monkeypatch.setattr(store, "exchange", intercepted)


@pytest.mark.stores("sqlite")
def test_outcomes_go_in_batches_that_are_bounded_in_bytes(app, monkeypatch):
    sizes, together = [], threading.Barrier(16)
    intercept(app, monkeypatch, lambda request: sizes.append(sum(len(o.data) for o in request.outcomes)))
    work = app.task(name="work")(lambda: together.wait(30) < 0 or "x" * 10**6)
    refs = [work.enqueue() for _ in range(16)]
    dibs.Worker(app).run(until_idle=True)
    assert {len(ref.result(0)) for ref in refs} == {10**6}
    assert max(sizes) < 6 * 10**6


@pytest.mark.stores("sqlite", "redis")
def test_a_client_claims_large_payloads_in_rounds_and_gets_them_all(app, monkeypatch):
    rounds = []
    app.client.enqueue_many([dibs.NewTask("job", {"data": "x" * 10**6})] * 12)
    intercept(app, monkeypatch, lambda request: rounds.append(request.claim_request))
    assert len(app.client.claim_many(20)) == 12
    assert len(list(filter(None, rounds))) >= 3


@servers
def test_a_slow_claim_returns_with_its_lease_still_ahead(client, slow):
    task = client.enqueue("job", {"data": text(60_000)})
    (claim,) = slow.client.claim_many(1, lease=1)
    assert claim.expires_at == client.get(task).lease_expires_at
    assert (claim.expires_at - claim.task.started_at).total_seconds() > 1.25


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("error", [TooLarge("too wide"), ZeroDivisionError("too wide")])
def test_an_outcome_that_the_store_refuses_becomes_a_dead_letter(app, monkeypatch, error):
    def refuse(request):
        if any(outcome.data == b"7" for outcome in request.outcomes):
            raise error

    intercept(app, monkeypatch, refuse)
    work = app.task(name="work")(lambda n: n)
    refs = [work.enqueue(n) for n in range(30)]
    dibs.Worker(app).run(until_idle=True)
    dead = refs.pop(7).get()
    assert (dead.status, dead.error.type, "too wide" in dead.error.message) == (
        "dead_letter",
        "OutcomeRefused",
        True,
    )
    assert {(task.status, task.attempts) for task in app.client.get_many(refs)} == {("completed", 1)}


@pytest.mark.stores("sqlite")
def test_a_task_whose_every_outcome_is_refused_is_left_to_its_lease(app, monkeypatch):
    def refuse(request):
        if request.outcomes:
            raise TooLarge("never")

    intercept(app, monkeypatch, refuse)
    ref = app.task(name="work", max_attempts=1)(lambda: None).enqueue()
    dibs.Worker(app, lease=1).run(until_idle=True)
    assert ref.get().error.type == "LeaseExpired"


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("part", ["outcome", "claim", "maintenance"])
def test_a_part_that_keeps_failing_holds_up_no_other_and_loses_nothing(app, monkeypatch, part):
    mended = threading.Event()

    def fail(request):
        failing = {
            "outcome": any(o.kind is Kind.COMPLETED and o.data == b'"bad"' for o in request.outcomes),
            "claim": request.claim_request and "bad" in request.claim_request.names,
            "maintenance": request.maintenance,
        }
        if failing[part] and not mended.is_set():
            raise StoreUnavailable("not now")

    intercept(app, monkeypatch, fail)
    bad = app.task(name="bad")(lambda: "bad").enqueue()
    good = app.task(name="good")(lambda: "good")
    with dibs.Worker(app, concurrency=1):
        assert [good.enqueue().result(30) for _ in range(3)] == ["good"] * 3
        mended.set()
        assert (bad.result(30), bad.get().attempts) == ("bad", 1)
