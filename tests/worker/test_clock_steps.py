"""The store's clock steps under live workers, dead workers and clients."""

import threading
import time

import pytest

import dibs
from dibs.client import key_values
from dibs.worker.scheduler import Scheduler
from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared


@pytest.fixture
def connect(stepped_url, store_kind, wall_clock, monkeypatch):
    """Makes apps on a store whose clock is `wall_clock`."""
    if store_kind == "sqlite":
        real = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: real() + wall_clock.offset * 10**9)
    apps = []
    yield lambda: apps.append(dibs.App(stepped_url)) or apps[-1]
    for app in apps:
        app.close()


def test_a_step_forward_costs_no_live_worker_its_task_whoever_looks_first(connect, wall_clock):
    app, rival, known, done = connect(), connect(), connect(), threading.Event()
    ref = app.task(name="work", max_attempts=1)(lambda: done.wait(60)).enqueue()
    ping = rival.task(name="ping")(lambda: None)
    with dibs.Worker(app, grace=0), dibs.Worker(rival):
        wait_until(lambda: ref.get().status == "running")
        known.client.claim(names=[])
        for look in (
            lambda: known.client.claim(names=[]),
            lambda: connect().client.claim(names=[]),
            lambda: ping.enqueue().result(30),
        ):
            wall_clock.step(60)
            look()
            assert ref.get().status == "running"
            wait_until(lambda: ref.get().lease_expires_at.timestamp() > wall_clock.time())
        done.set()
        assert ref.result(30) is True


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("fresh", [False, True])
def test_a_lease_that_nobody_renews_is_still_recovered_after_a_step_forward(connect, wall_clock, fresh):
    client = connect().client
    task = client.enqueue("job")
    client.claim()
    wall_clock.step(60)
    claim = connect().client.claim(lease=1) if fresh else wait_until(lambda: client.claim(lease=1))
    assert (claim.task.id, claim.task.attempts) == (task.id, 2)


@pytest.mark.stores("sqlite")
def test_a_first_claim_gives_the_holder_of_an_expired_lease_time_to_renew(connect, wall_clock, monkeypatch):
    holder, newcomer, looks = connect().client, connect().client, []
    holder.enqueue("job")
    claim = holder.claim()
    wall_clock.step(60)
    exchange = newcomer._session.store.exchange

    def renew_after_the_second_look(request):
        looks.append(exchange(request))
        if len(looks) == 2:
            holder.renew(claim.task, claim.token)
        return looks[-1]

    monkeypatch.setattr(newcomer._session.store, "exchange", renew_after_the_second_look)
    assert newcomer.claim() is None
    holder.complete(claim.task, claim.token)


@pytest.mark.stores("sqlite")
def test_a_first_claim_that_waits_for_live_workers_keeps_what_it_took(connect):
    client = connect().client
    expired, ready = client.enqueue_many([dibs.NewTask("job")] * 2)
    client.claim(lease=0.001)
    wait_until(lambda: client.explain(expired).reason == "lease_expired")
    claims = connect().client.claim_many(2, lease=1)
    assert [(claim.task.id, claim.task.attempts) for claim in claims] == [(ready.id, 1), (expired.id, 2)]


def test_rates_and_schedules_go_on_after_a_step_back(connect, wall_clock):
    app, rated, ticks = connect(), [], []
    work = app.task(name="rated", limit=dibs.Limit("api", rate=10, burst=1))(lambda: rated.append(1))
    app.schedule(app.task(name="tick")(lambda: ticks.append(dibs.context().tick)), every=0.2)
    app.client.enqueue_many(work.new_task({}) for _ in range(400))
    with dibs.Worker(app):
        wait_until(lambda: rated and ticks)
        wall_clock.step(-3_600)
        before = len(rated), len(ticks)
        wait_until(lambda: len(rated) > before[0] + 5 and len(ticks) > before[1] + 3)
    assert len(set(ticks)) == len(ticks)


def test_a_dead_workers_task_returns_after_a_step_back_that_nobody_saw(connect, wall_clock):
    app = connect()
    work, client = app.task(name="work")(lambda: "done"), app.client
    with dibs.Worker(app, name="dead"):
        (announcement,) = wait_until(lambda: key_values.every(app._session.store, "worker")[1])
    # A worker that is killed leaves its announcement behind, and its claims.
    key_values.put(app._session.store, "worker", announcement.name, announcement.value, 30 * 10**6)
    ref, promised = work.enqueue(), client.enqueue("other")
    client.claim("dead", lease=1, names=["work"])
    expiry = client.renew(promised, client.claim("a client", lease=1, names=["other"]).token, 600)
    wall_clock.step(-3_600)
    with dibs.Worker(app):
        assert ref.result(30) == "done"
    assert client.get(promised).lease_expires_at == expiry


@pytest.mark.parametrize("times", [{"every": 60}, {"cron": "* * * * *"}])
def test_no_tick_fires_twice_however_the_clock_jumps(url, namespace, clock, times):
    with dibs.App(url, namespace=namespace) as app:
        app._session.clock = clock
        start = clock.now = clock.now // (60 * 10**6) * 60 * 10**6
        app.schedule(app.task(name="tick")(lambda: None), **times)
        scheduler = Scheduler(app._session)
        for minute in (0, 1, 2, 3, 1_000, 1, 2, 3, 4, -60, -59, 1, 4, 5, 1_000, 1_001):
            clock.now = start + minute * 60 * 10**6
            scheduler.fire()
        fired = [round(task.run_at.timestamp() - start / 10**6) // 60 for task in app.client.list()]
        app._session.store.drop()
    assert [minute for minute in reversed(fired) if minute not in (0, 999)] == [
        1,
        2,
        3,
        1_000,
        4,
        -59,
        5,
        1_001,
    ]
