"""One listener wakes all of a client's waiters, and the reads that it causes are rationed."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dibs
from dibs.client import notifications, watch
from tests.support.relay import Relay
from tests.support.waiting import wait_until


def listener_of(client):
    return wait_until(lambda: getattr(watch._watches.get(client._session), "_listener", None))


@pytest.fixture
def no_poll(monkeypatch):
    for name in ("_INTERVALS", "_SLOW_INTERVALS"):
        monkeypatch.setattr(watch, name, [1e6])


@pytest.mark.shared
def test_another_client_s_writes_wake_waiters_with_no_poll(client, url, namespace, no_poll):
    task = client.enqueue("job")
    with ThreadPoolExecutor() as pool, dibs.Client(url, namespace=namespace) as other:
        message = pool.submit(client.read, "box", wait=60)
        wait_until(lambda: listener_of(client).is_listening)
        result = pool.submit(client.result, task, 60)
        other.publish("box", 1)
        assert message.result(20)[0].value == 1
        other.complete(task, other.claim().token, 2)
        assert result.result(20) == 2
    listener = listener_of(client)
    client.close()
    assert listener.closed.is_set()
    wait_until(lambda: listener not in notifications._open)


@pytest.mark.stores("memory")
def test_the_listener_ends_a_while_after_the_last_waiter(client, monkeypatch):
    monkeypatch.setattr(notifications, "_WAIT", 0.01)
    client.read("box", wait=0.05)
    listener = listener_of(client)
    client.read("box", wait=0.05)
    assert listener_of(client) is listener and not listener.closed.is_set()
    monkeypatch.setattr(watch, "_LINGER", 0)
    wait_until(listener.closed.is_set)


@pytest.mark.stores("memory")
def test_waiters_share_reads_and_a_busy_namespace_causes_few(app, no_poll, monkeypatch):
    reads, store = [], app._session.store
    read_logs = store.read_logs
    monkeypatch.setattr(store, "read_logs", lambda queries: reads.append(len(queries)) or read_logs(queries))

    async def main():
        waiting = asyncio.gather(*(app.aclient.read("quiet", wait=60) for _ in range(50)))
        while not (reads and listener_of(app.client).is_listening):
            await asyncio.sleep(0.005)
        reads.clear()
        began = time.monotonic()
        for _ in range(200):
            app.client.publish("busy")
            await asyncio.sleep(0.001)
        assert len(reads) <= 2 + (watch._ALLOWANCE + time.monotonic() - began) / watch._SWEEP_COST
        app.client.publish("quiet", 1)
        return await asyncio.wait_for(waiting, 20)

    assert {found[0].value for found in asyncio.run(main())} == {1}
    assert set(reads) == {1}


@pytest.mark.stores("redis")
def test_the_listener_comes_back_after_an_outage(client, namespace, redis_server, no_poll):
    with (
        Relay(redis_server.port) as relay,
        dibs.Client(f"redis://127.0.0.1:{relay.port}", namespace=namespace) as reader,
        ThreadPoolExecutor() as pool,
    ):
        message = pool.submit(reader.read, "box", wait=60)
        wait_until(lambda: listener_of(reader).is_listening)
        relay.cut()
        client.publish("box", 1)
        assert message.result(20)[0].value == 1
