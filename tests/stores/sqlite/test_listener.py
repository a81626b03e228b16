"""How often the listener looks for other processes' notifications."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dibs.stores.sqlite import insert_buffer
from dibs.stores.sqlite import listener as module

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
