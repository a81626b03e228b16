"""Sentinels and clusters: finding the primary, losing it, and following a slot that moves."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dibs
from dibs.core.records import Status, Verdict
from dibs.errors import ConfigError, StoreUnavailable
from tests.stores.driver import ids
from tests.stores.redis.manual import permissions
from tests.stores.redis.workers import worker
from tests.support.redis_groups import Cluster, Sentinel, Watched, frozen, tell
from tests.support.redis_server import RedisServer
from tests.support.waiting import free_port, wait_until


def once_available(action):
    """The action's first true result."""

    def attempt():
        with contextlib.suppress(StoreUnavailable):
            return action()

    return wait_until(attempt)


@pytest.mark.parametrize("kind", [Watched, Cluster])
def test_a_failover_under_load_loses_no_acknowledged_task(kind, stack, tmp_path, connect):
    group = kind(stack, tmp_path)
    url = f"{group.url}?wait=1"
    q, client = connect(url), stack.enter_context(dibs.Client(url, timeout=120))
    process = stack.enter_context(worker(tmp_path, url))
    listener = stack.enter_context(contextlib.closing(q.store.listen()))
    assert once_available(lambda: listener.wait(30))
    numbers, acknowledged, enough = itertools.count(), {}, threading.Event()

    def produce():
        while not enough.wait(0.002):
            n = next(numbers)
            acknowledged[client.enqueue("double", {"n": n}).id] = n

    def completed():
        return q.counts()["completed"]

    with ThreadPoolExecutor(2) as pool:
        producers = [pool.submit(produce) for _ in range(2)]
        try:
            once_available(lambda: completed() >= 50)
            group.crash_primary()
            before = len(acknowledged)
            wait_until(lambda: len(acknowledged) >= before + 50, timeout=90)
        finally:
            enough.set()
    assert [producer.result() for producer in producers] == [None, None]

    once_available(lambda: completed() >= len(acknowledged))
    assert {task.id: (task.status, int(task.result)) for task in q.everything()} == {
        task_id: (Status.COMPLETED, 2 * n) for task_id, n in acknowledged.items()
    }
    q.audit()
    assert process.poll() is None

    with pytest.raises(StoreUnavailable, match="cannot listen"):
        wait_until(lambda: listener.wait(0.01) is None)
    assert once_available(lambda: listener.wait(30))
    q.exchange(maintenance=True)
    q.put("last", name="unserved")
    assert listener.wait(30)


def test_a_demoted_primary_is_neither_written_nor_read(stack, tmp_path, connect):
    group = Watched(stack, tmp_path)
    q = connect(f"{group.url}?wait=1")
    job = q.start("a")
    tell(group.replica, "REPLICAOF", "NO", "ONE")
    tell(group.primary, "REPLICAOF", "127.0.0.1", group.replica.port)
    with pytest.raises(StoreUnavailable, match="READONLY"):
        q.complete(job)
    with pytest.raises(StoreUnavailable, match="leads to a replica"):
        q.get("a")

    tell(group.sentinel, "SENTINEL", "REMOVE", "main")
    tell(group.sentinel, "SENTINEL", "MONITOR", "main", "127.0.0.1", group.replica.port, 1)
    assert once_available(lambda: q.complete(job)) is Verdict.OK


def test_a_silent_or_mistaken_sentinel_does_not_hide_the_primary(stack, tmp_path, server, connect):
    gone = stack.enter_context(RedisServer(tmp_path / "gone"))
    silent, mistaken, right = (
        stack.enter_context(Sentinel(tmp_path / f"sentinel{n}", primary))
        for n, primary in enumerate([server, gone, server])
    )
    gone.kill()
    with frozen(silent):
        q = connect(f"redis+sentinel://127.0.0.1:{silent.port},127.0.0.1:{right.port}/main", timeout=3)
        q.put("a")
    q = connect(f"redis+sentinel://127.0.0.1:{mistaken.port},127.0.0.1:{right.port}/main")
    with pytest.raises(StoreUnavailable, match="cannot reach"):
        q.get("a")
    assert q.status("a") is Status.QUEUED


def test_sentinels_have_credentials_of_their_own(stack, tmp_path, serve, connect):
    server = serve("--requirepass", "data-secret")
    lines = ("sentinel auth-pass main data-secret", "requirepass guide-secret")
    users = ("user finder on >user-secret +sentinel|masters", "user narrow on >user-secret +ping")
    sentinel = stack.enter_context(Sentinel(tmp_path / "sentinel", server, *lines, *users))
    place = f"redis+sentinel://:data-secret@127.0.0.1:{sentinel.port}"

    connect(f"{place}/main/2?sentinel_password=guide-secret").put("a")
    assert connect(f"{place}/main/2?sentinel_username=finder&sentinel_password=user-secret").get("a")
    assert connect(f"{place}/main?sentinel_password=guide-secret").get("a") is None
    node, options = f":data-secret@127.0.0.1:{sentinel.port}", "sentinel_password=guide-secret"
    for url in (
        f"valkey+sentinel://{node}/main/2?{options}&socket_timeout=5&client_name=billing",
        f"sentinel://:data-secret@127.0.0.1:{free_port()}/2;sentinel://{node}/2?master_name=main&{options}",
    ):
        assert connect(url).get("a")
    for rest, advice in [
        ("main", "sentinel_password="),
        ("main?sentinel_password=wrong-secret", "sentinel_password="),
        ("main?sentinel_username=narrow&sentinel_password=user-secret", r"\+sentinel\|masters"),
        ("other?sentinel_password=guide-secret", "no primary of that name"),
    ]:
        with pytest.raises(ConfigError, match=advice) as caught:
            connect(f"{place}/{rest}").counts()
        assert "secret" not in str(caught.value)


def test_a_namespace_follows_its_slot_and_outlives_its_seed(stack, tmp_path, connect):
    cluster = Cluster(stack, tmp_path)
    source, target, slot = cluster.primary, cluster.others[0], cluster.slot
    for node in cluster.nodes:
        tell(node, "ACL", "SETUSER", "app", "on", ">secret", *permissions())
        tell(node, "CONFIG", "SET", "cluster-require-full-coverage", "no")
    q = connect(f"redis+cluster://app:secret@127.0.0.1:{source.port}")
    job = q.start("a")
    q.put("b")
    with pytest.raises(ConfigError, match=r"redis\+cluster://"):
        connect(target.url).counts()

    def move(*keys):
        tell(source, "MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "KEYS", *keys)

    def refused(code):
        for action in (lambda: q.put("c"), lambda: q.complete(job), q.claim, q.counts):
            with pytest.raises(StoreUnavailable, match=f"moving this namespace's slot.*{code}"):
                action()

    tell(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", cluster.name(source))
    tell(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", cluster.name(target))
    move("{dibs}:payload")
    refused("TRYAGAIN")
    move(*tell(source, "CLUSTER", "GETKEYSINSLOT", slot, 1_000))
    refused("ASK")
    for node in (target, source, cluster.others[1]):
        tell(node, "CLUSTER", "SETSLOT", slot, "NODE", cluster.name(target))
    assert once_available(lambda: q.complete(job)) is Verdict.OK

    source.kill()
    q.store.close()
    assert once_available(q.counts) == {"completed": 1, "queued": 1}
    assert ids(q.claim()) == ["b"]
    q.audit()

    cluster.others[1].kill()
    tell(target, "CONFIG", "SET", "cluster-require-full-coverage", "yes")
    with pytest.raises(StoreUnavailable, match="CLUSTERDOWN"):
        wait_until(lambda: q.get("a") is None)


def test_an_open_connection_follows_a_slot_that_has_moved(stack, tmp_path, connect):
    cluster = Cluster(stack, tmp_path)
    q = connect(cluster.url)
    assert q.counts() == {}
    # With a lower epoch, the new owner would lose the slot to a message still on its way from the old one.
    tell(cluster.others[0], "CLUSTER", "BUMPEPOCH")
    for node in (*cluster.others, cluster.primary):
        tell(node, "CLUSTER", "SETSLOT", cluster.slot, "NODE", cluster.name(cluster.others[0]))
    with pytest.raises(StoreUnavailable, match="MOVED"):
        q.put("a")
    once_available(lambda: q.put_many(1, "a"))
    assert connect(cluster.others[0].url).status("a0") is Status.QUEUED


def test_a_cluster_that_gives_no_hosts_is_usable_once_it_has_slots(serve, connect):
    options = ("--cluster-port", free_port(), "--cluster-preferred-endpoint-type", "unknown-endpoint")
    node = serve("--cluster-enabled", "yes", *options)
    q = connect(f"redis+cluster://127.0.0.1:{node.port}")
    with pytest.raises(StoreUnavailable, match="serves slot"):
        q.put("a")
    tell(node, "CLUSTER", "ADDSLOTSRANGE", 0, 16_383)
    assert once_available(lambda: q.put_many(1)) == ["t0"]
