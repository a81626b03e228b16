"""A store that fails one kind of request, or slows down, neither wedges a worker nor makes it spin."""

import asyncio
import threading
import time

import pytest

import dibs
from dibs.errors import StoreUnavailable
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def intercept(app, monkeypatch):
    """Calls the given function with each of the app's exchanges, before the store gets it."""
    exchange = app._session.store.exchange

    def install(before):
        def intercepted(request, timeout=None):
            before(request)
            return exchange(request, timeout)

        monkeypatch.setattr(app._session.store, "exchange", intercepted)

    return install


def abandon_a_task(client):
    task = client.enqueue("theirs")
    client.claim("dead", lease=0.05, names=["theirs"])
    return task


def test_a_refused_outcome_is_singled_out_although_other_exchanges_succeed_meanwhile(app, intercept):
    total, started, ended, release, refused = 128, [], [], threading.Event(), []

    @app.task
    async def work():
        started.append(1)
        while not release.is_set():
            await asyncio.sleep(0.01)
        ended.append(1)

    def refuse_the_first_outcome(request):
        if len(started) == total and not release.is_set():
            release.set()  # All of them end during this exchange, so they make one batch.
            wait_until(lambda: len(ended) == total)
        refused.extend(outcome.id for outcome in request.outcomes[:1] if not refused)
        if any(outcome.id in refused for outcome in request.outcomes):
            raise StoreUnavailable("not that one")
        worker._engine.notify()  # as when other workers keep the namespace busy

    app.client.enqueue_many([dibs.NewTask("work")] * total)
    worker = dibs.Worker(app, concurrency=total, grace=0)
    intercept(refuse_the_first_outcome)
    with worker:
        wait_until(lambda: app.client.count("completed") == total - 1)
        refused[0] = None
    assert app.client.count("completed") == total


@pytest.mark.parametrize("notified", [False, True])
def test_a_worker_whose_maintenance_fails_works_on_without_spinning(app, intercept, notified):
    work, failures, others = app.task(name="work")(lambda: "done"), [], []

    def fail_maintenance(request):
        (failures if request.maintenance else others).append(request)
        if notified:
            worker._engine.notify()
        if request.maintenance:
            raise StoreUnavailable("no maintenance")

    worker = dibs.Worker(app)
    intercept(fail_maintenance)
    with worker:
        wait_until(lambda: len(failures) >= 7)
        assert len(others) < 30
        assert work.enqueue().result(30) == "done"


def test_a_worker_whose_claims_fail_still_recovers_expired_leases(app, intercept):
    def fail_claims(request):
        if request.claim_request and broken:
            raise StoreUnavailable("no claims")

    app.task(name="work")(lambda: None)
    task, broken = abandon_a_task(app.client), True
    intercept(fail_claims)
    with dibs.Worker(app, lease=2):
        try:
            wait_until(lambda: app.client.get(task).status != "running")
        finally:
            broken = False
    assert app.client.get(task).error.type == "LeaseExpired"


def test_expired_leases_are_recovered_after_the_way_to_the_store_has_slowed(app, intercept):
    app.task(name="work")(lambda: None)
    with dibs.Worker(app) as worker:
        wait_until(lambda: worker.healthy)
        intercept(lambda _: threading.current_thread().name.startswith("dibs") and time.sleep(0.3))
        task = abandon_a_task(app.client)
        wait_until(lambda: app.client.get(task).status != "running")
    assert app.client.get(task).error.type == "LeaseExpired"


@pytest.mark.parametrize("ending", ["returns", "waits", "continues"])
@pytest.mark.parametrize(("timeout", "lease"), [(0.3, 30), (None, 0.5)], ids=["stopped", "out of patience"])
def test_a_run_whose_chunks_are_given_up_after_it_has_ended_runs_again(
    app, monkeypatch, ending, timeout, lease
):
    write, runs = app._session.store.write, []

    @app.task(timeout=timeout, backoff=0, max_attempts=10)
    async def speak(continued: bool = False):
        runs.append(continued)
        if continued:
            return
        dibs.context().emit("word")
        if ending == "waits":
            await dibs.context().asleep("rest", 0.05)
        elif ending == "continues":
            raise dibs.Continue({"continued": True})

    def refuse_the_first_runs_chunk(batch):
        if len(runs) == 1 and any(one.appends for one in batch.writes):
            raise StoreUnavailable("not now")
        return write(batch)

    monkeypatch.setattr(app._session.store, "write", refuse_the_first_runs_chunk)
    with dibs.Worker(app, lease=lease):
        ref = speak.enqueue()
        ref.result(timeout=30)
    assert [chunk.value for chunk in ref.stream()] == ["word"]
    assert runs[:2] == [False, False]
