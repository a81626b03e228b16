"""A worker whose store goes away. Servers are reached through a faulty relay; SQLite is locked."""

import contextlib
import resource
import sqlite3
import sys
import threading
import time
from urllib.parse import urlsplit

import pytest
import redis

import dibs
from dibs.errors import StoreUnavailable
from tests.support.redis_server import RedisServer
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.shared


class Route:
    """The worker's way to the store."""

    def __init__(self, url):
        self.url, self.relay = url, None
        if port := urlsplit(url).port:
            self.relay = Relay(port)
            self.url = url.replace(f":{port}", f":{self.relay.port}")

    @contextlib.contextmanager
    def down(self):
        if self.relay:
            self.relay.silence()
            yield
            self.relay.heal()
        else:
            path = self.url.removeprefix("sqlite:///")
            with contextlib.closing(sqlite3.connect(path, 30, isolation_level=None)) as lock:
                lock.execute("BEGIN IMMEDIATE")
                yield


@pytest.fixture
def route(url):
    route = Route(url)
    yield route
    if route.relay:
        route.relay.close()


@pytest.fixture
def remote(route, namespace, client):
    """An app that uses the route, and gives up on a call quickly."""
    with dibs.App(route.url, namespace=namespace, timeout=1.5) as app:
        yield app


def test_an_outcome_is_kept_until_the_store_is_back(client, route, remote):
    runs, release = [], threading.Event()

    @remote.task
    def work():
        runs.append(1)
        release.wait(60)
        return "done"

    task = client.enqueue("work")
    with dibs.Worker(remote) as worker:
        wait_until(lambda: runs and worker.healthy)
        with route.down():
            release.set()
            wait_until(lambda: not worker.healthy)
        assert client.result(task, 60) == "done"
        wait_until(lambda: worker.healthy)
    assert runs == [1]


def test_an_outcome_from_before_the_lease_ran_out_is_sent_however_late(client, route, remote):
    release = threading.Event()
    remote.task(name="work")(lambda: release.wait(60))
    task = client.enqueue("work")
    with dibs.Worker(remote, lease=2):
        wait_until(lambda: client.get(task).status == "running")
        with route.down():
            release.set()
            wait_until(lambda: client.explain(task).reason == "lease_expired")
        client.result(task, 60)
    assert client.get(task).attempts == 1


@pytest.mark.usually("postgres")
@pytest.mark.parametrize("name", ["polite", "stubborn"])
def test_code_stops_before_its_lease_ends_and_runs_again_afterwards(client, route, fleet, name):
    task = client.enqueue(name)
    fleet.start("--lease", 2, url=route.url)
    child = fleet.wait(name)
    with route.down():
        wait_until(lambda: fleet.pids("ended") or not fleet.alive(child))
    fleet.wait(name, 2)
    fleet.flag("go")
    client.result(task, 60)
    assert client.get(task).attempts == 2


@pytest.mark.stores("redis", "postgres")
def test_cut_connections_and_lost_replies_neither_lose_nor_repeat_a_task(client, route, remote):
    runs = []
    remote.task(name="work", max_attempts=1)(lambda n: runs.append(n))
    with dibs.Worker(remote):
        for n in range(12):
            route.relay.cut() if n % 3 == 0 else route.relay.swallow_reply()
            client.result(client.enqueue("work", {"n": n}), 60)
    assert (runs, route.relay.swallowed > 0) == (list(range(12)), True)


@pytest.mark.stores("redis", "postgres")
def test_batches_of_hundreds_outlast_cut_connections_and_lost_replies(client, route, remote):
    runs, total = [], 4_000

    @remote.task(name="work", max_attempts=1)
    async def work(n: int):
        runs.append(n)
        if n % 400 == 399:
            route.relay.cut() if n % 1_200 == 399 else route.relay.swallow_reply()

    client.enqueue_many([dibs.NewTask("work", {"n": n}) for n in range(total)])
    with dibs.Worker(remote, concurrency=256):
        wait_until(lambda: client.count("completed") == total, timeout=60)
    assert (sorted(runs), route.relay.swallowed > 0) == (list(range(total)), True)


@pytest.mark.usually("sqlite")
def test_a_worker_cut_off_at_any_call_of_a_claim_leaves_the_task_whole(app, monkeypatch):
    """Each exchange takes effect in the real store, and then its first reply is lost."""
    runs, store = [], app._session.store
    exchange, lost = store.exchange, set()

    def lossy(request, timeout=None):
        reply = exchange(request, timeout)
        effect = (*(job.token for job in reply.jobs), "/", *(outcome.token for outcome in request.outcomes))
        if effect not in lost:
            lost.add(effect)
            raise StoreUnavailable("the reply was lost")
        return reply

    work = app.task(name="work", max_attempts=1)(lambda n: runs.append(n))
    refs = [work.enqueue(n) for n in range(10)]
    monkeypatch.setattr(store, "exchange", lossy)
    dibs.Worker(app, concurrency=3).run(until_idle=True)
    assert sorted(runs) == list(range(10))
    assert {task.status for task in app.client.get_many(refs)} == {"completed"}


@pytest.mark.usually("redis")
def test_a_worker_that_starts_or_stops_without_its_store_does_not_hang(client, route, remote):
    release = threading.Event()
    remote.task(name="work")(lambda: release.wait(60))
    task, worker = client.enqueue("work"), dibs.Worker(remote, grace=0)
    with contextlib.ExitStack() as running:
        with route.down():
            running.enter_context(worker)
            assert not worker.healthy
        wait_until(lambda: client.get(task).status == "running" and worker.healthy)
        with route.down():
            release.set()
            running.close()
            assert client.get(task).status == "running"


@pytest.mark.stores("redis", "postgres")
@pytest.mark.parametrize("shift", [-300, 300])
def test_the_stores_clock_decides_whatever_the_machines_says(app, monkeypatch, shift):
    real, real_ns = time.time, time.time_ns
    monkeypatch.setattr(time, "time", lambda: real() + shift)
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + shift * 10**9)
    ref = app.task(name="work")(lambda: None).using(delay=0.3).enqueue()
    with dibs.Worker(app, lease=5):
        ref.result(30)
    task = ref.get()
    assert (task.attempts, (task.run_at - task.created_at).total_seconds()) == (1, 0.3)
    assert task.started_at >= task.run_at


def test_a_worker_that_cannot_kill_tells_its_handler_before_the_lease_ends(client, route, remote):
    seen = []

    @remote.task(max_attempts=1)
    def work():
        seen.append(dibs.context())
        wait_until(lambda: dibs.context().cancelled)

    task = client.enqueue("work")
    with dibs.Worker(remote, lease=1, grace=0):
        wait_until(lambda: seen)
        with route.down():
            wait_until(lambda: seen[0].cancelled)
        wait_until(lambda: client.get(task).status.final)
    assert client.get(task).status == "dead_letter"


def test_after_an_outage_other_workers_get_time_to_send_their_outcomes(app, client, monkeypatch):
    def away(*_):
        raise StoreUnavailable("away")

    work, theirs = app.task(name="work")(lambda: None), client.enqueue("theirs")
    with dibs.Worker(app, lease=3600) as worker:
        wait_until(lambda: worker.healthy)
        with monkeypatch.context() as outage:
            outage.setattr(app._session.store, "exchange", away)
            worker._engine.notify()
            wait_until(lambda: not worker.healthy)
            claim = client.claim("other", lease=0.01)
            wait_until(lambda: client.explain(theirs).reason == "lease_expired")
        for _ in range(3):
            work.enqueue().result(30)
        client.complete(theirs, claim.token, "late")
    assert client.result(theirs, 0) == "late"


@pytest.mark.stores("sqlite")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process's files")
def test_an_outcome_is_kept_while_the_disk_is_full(client, fleet):
    task = client.enqueue("stubborn", max_attempts=1)
    worker = fleet.start()
    child = fleet.wait("stubborn")
    roomy = resource.prlimit(worker.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (4096, roomy[1]))
    fleet.flag("go")
    wait_until(lambda: "outcomes are kept" in fleet.log and fleet.pids("ended"))
    assert client.get(task).status == "running"
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, roomy)
    assert client.result(task, 60) == child


def test_a_worker_starts_on_a_full_redis_and_drains_it(tmp_path):
    with RedisServer(tmp_path) as server, dibs.App(server.url) as app, redis.from_url(server.url) as admin:
        work = app.task(name="work")(lambda: "done")
        refs = [work.enqueue() for _ in range(3)]
        admin.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            work.enqueue()
        dibs.Worker(app).run(until_idle=True)
        assert [ref.result(0) for ref in refs] == ["done"] * 3


def test_a_worker_whose_listener_is_cut_says_so_works_on_and_listens_again(tmp_path, caplog):
    with RedisServer(tmp_path) as server, dibs.App(server.url) as app, redis.from_url(server.url) as admin:
        work = app.task(name="work")(lambda: "done")
        with dibs.Worker(app) as worker:
            wait_until(lambda: work.enqueue() and worker._engine.listening)
            admin.client_kill_filter(_type="pubsub")
            wait_until(lambda: "notifications have stopped" in caplog.text)
            assert work.enqueue().result(30) == "done"
            wait_until(lambda: work.enqueue() and worker._engine.listening)
