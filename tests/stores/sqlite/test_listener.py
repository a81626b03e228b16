"""How often the listener looks for other processes' notifications."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dibs.core.exchange import Exchange
from dibs.errors import StoreUnavailable
from dibs.stores.sqlite import insert_buffer
from dibs.stores.sqlite import listener as module
from tests.stores.driver import claim_request
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def test_the_poll_is_slow_only_while_claims_are_filled(q, another, namespace, monkeypatch):
    producer, listener = another(namespace), q.store.listen()
    for name in ("a", "b"):
        producer.put(name)
        assert listener.wait(30)
    monkeypatch.setattr(module, "_IDLE_POLL", 600)
    monkeypatch.setattr(module, "_STAYS_BUSY", 600)
    q.claim(2)
    producer.put("c", name="other")
    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(listener.wait, 600)
        try:
            with pytest.raises(TimeoutError):
                heard.result(0.05)
            q.claim(names={"job": None})
            assert heard.result(30)
        finally:
            listener.close()


def test_the_poll_is_slow_while_a_claim_waits_and_quick_once_it_has_failed(
    q, another, namespace, connection, monkeypatch
):
    producer, listener = another(namespace), q.store.listen()
    for name in ("a", "b"):
        producer.put(name)
        assert listener.wait(30)
    monkeypatch.setattr(module, "_IDLE_POLL", 600)
    monkeypatch.setattr(module, "_STAYS_BUSY", 600)
    producer.put("c")
    connection.execute("BEGIN IMMEDIATE")
    with ThreadPoolExecutor(2) as pool, closing(listener):
        claim = pool.submit(q.store.exchange, Exchange(claim_request=claim_request()), 1)
        wait_until(lambda: listener._is_claiming or claim.done())
        assert pool.submit(listener.wait, 600).result(30)
        assert not q.store._db._write_lock.locked()
        assert isinstance(claim.exception(), StoreUnavailable)


def test_a_single_enqueue_that_is_polled_at_once_does_not_hide_the_next(q, another, namespace):
    def poll(frame, event, _):
        if event == "return" and frame.f_code is insert_buffer.append.__code__:
            heard.append(listener.wait(30))

    heard = []
    q.put("first")
    with closing(q.store.listen()) as listener:
        assert listener.wait(30)
        sys.setprofile(poll)
        try:
            q.put("ours")
        finally:
            sys.setprofile(None)
        assert heard == [True]
        listener.wait(0.001)
        another(namespace).put("theirs")
        assert listener.wait(5)
