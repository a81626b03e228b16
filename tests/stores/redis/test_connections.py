"""Lost replies, silence, threads and forks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from dibs.core.exchange import Exchange
from dibs.core.records import Status, Verdict
from dibs.errors import StoreUnavailable
from dibs.stores.redis import listener as listening
from tests.stores.driver import claim_request, ids
from tests.support.redis_groups import frozen
from tests.support.waiting import wait_until


@pytest.mark.parametrize("options", ["", "?retry_on_timeout=true&retry_on_error=ConnectionError"])
def test_a_lost_reply_is_reported_and_only_the_caller_resends(connect, relay, admin, options):
    q = connect(relay.url + options)
    q.put_many(2)
    q.claim(0)
    asked = claim_request()
    admin.config_resetstat()
    relay.swallow_reply()
    with pytest.raises(StoreUnavailable):
        q.exchange(claim_request=asked)
    assert admin.info("commandstats")["cmdstat_evalsha"]["calls"] == 1

    assert ids(q.exchange(claim_request=replace(asked, repeat=True)).jobs) == ["t0"]
    assert q.status("t0", "t1") == [Status.RUNNING, Status.QUEUED]


def test_silence_ends_at_the_deadline_and_the_late_reply_answers_nothing(connect, relay):
    q = connect(relay.url)
    q.put("a")
    q.claim(0)
    relay.silence()
    for _ in ("on the open connection", "on a new one"):
        with pytest.raises(StoreUnavailable, match="in time"):
            q.store.exchange(Exchange(), timeout=0.1)
    relay.heal()
    assert q.get("a").id == "a"


def test_a_send_to_a_server_that_reads_nothing_ends_at_the_deadline(connect, server):
    q, hasty = connect(server.url), connect(server.url, timeout=0.3)
    payload = b"x" * 20_000_000
    with contextlib.suppress(StoreUnavailable):
        hasty.counts()
    with frozen(server), pytest.raises(StoreUnavailable, match="in time"):
        hasty.put("a", payload=payload)
    assert q.start("a", payload=payload).payload == payload


def test_a_reply_that_trickles_in_ends_at_the_deadline(connect, relay):
    q = connect(relay.url)
    q.put("a", payload=b"x" * 200_000)
    relay.throttle(20_000)
    q.claim(0)  # The relay cuts replies into small pieces only from its next read on.
    with pytest.raises(StoreUnavailable, match="in time"):
        q.store.exchange(Exchange(claim_request=claim_request()), timeout=0.5)


def test_a_socket_whose_deadline_has_passed_is_unavailable(connect, tmp_path):
    with pytest.raises(StoreUnavailable, match="in time"):
        connect(f"unix://{tmp_path}/r", timeout=1e-9).counts()


def test_a_silent_address_leaves_time_for_the_hosts_next(connect, server, stack, monkeypatch):
    # With its backlog full, a listening socket leaves further connections unanswered.
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(socket.create_connection(silent.getsockname()))
    places = [silent.getsockname(), ("127.0.0.1", server.port)]
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", place) for place in places]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert connect(server.url, timeout=3).counts() == {}


def test_a_small_call_does_not_wait_for_another_threads_large_one(connect, relay):
    q = connect(f"{relay.url}?max_connections=1")
    job = q.start("a")
    relay.throttle(200_000)
    before = relay.bytes_to_server
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(q.put, "large", payload=b"x" * 5_000_000)
        try:
            wait_until(lambda: relay.bytes_to_server > before)
            assert q.renew(job)[0] is Verdict.OK
            assert not large.done()
        finally:
            relay.heal()


def test_the_store_works_without_the_names_that_windows_lacks(server):
    code = """
import os, select, socket, sys
del select.poll, select.epoll, socket.AF_UNIX, os.fork, os.register_at_fork
import dibs
client = dibs.Client(sys.argv[1])
listener = client._session.store.listen()
print([listener.wait(30), listener.wait(0.01), client.get(client.enqueue("job").id).name])
dibs.Client("unix:///no/such.sock").stats()
"""
    done = subprocess.run([sys.executable, "-c", code, server.url], capture_output=True, text=True)
    assert done.stdout == "[True, False, 'job']\n", done.stderr
    assert "needs Unix" in done.stderr


def test_an_interrupted_call_leaves_no_reply_for_the_next(connect, relay):
    def interrupt(*_):
        raise KeyboardInterrupt

    q = connect(relay.url)
    q.put_many(2)
    q.get("t0")
    relay.silence()
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            q.get("t0")
    finally:
        signal.signal(signal.SIGUSR1, before)
    relay.heal()
    assert q.get("t1").id == "t1"


def test_more_calls_at_once_than_any_pool_holds(connect, relay, admin):
    q = connect(relay.url)
    relay.silence()
    with ThreadPoolExecutor(120) as pool:
        calls = [pool.submit(q.put, f"t{n}") for n in range(120)]
        try:
            wait_until(lambda: len(admin.client_list()) > 120)
        finally:
            relay.heal()
    assert [call.result() for call in calls] == [None] * 120
    assert q.counts() == {"queued": 120}
    q.store.close()
    wait_until(lambda: len(admin.client_list()) == 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_ends_its_parents_connection(q, admin):
    q.put("parent")
    opened = admin.info()["total_connections_received"]
    child = os.fork()
    if not child:
        try:
            q.put("child")
            q.store.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert ids(q.claim()) == ["parent", "child"]
    assert admin.info()["total_connections_received"] == opened + 1


def test_a_listener_reports_a_cut_and_then_listens_again(connect, relay, stack, q):
    listener = connect(relay.url).store.listen()
    stack.callback(listener.close)
    assert listener.wait(30)
    relay.cut()
    with pytest.raises(StoreUnavailable, match="cannot listen"):
        listener.wait(30)
    assert listener.wait(30)
    q.claim()
    q.put("a")
    assert listener.wait(30)


def test_a_listener_finds_out_that_its_connection_is_silent(connect, relay, stack, monkeypatch):
    monkeypatch.setattr(listening, "CHECK_AFTER", 0)
    listener = connect(relay.url, timeout=2).store.listen()
    stack.callback(listener.close)
    assert [listener.wait(0.01), listener.wait(0.01)] == [True, False]
    relay.silence()
    with pytest.raises(StoreUnavailable, match="in time"):
        listener.wait(0.01)
