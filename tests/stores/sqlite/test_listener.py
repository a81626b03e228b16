"""How often the listener looks for other processes' hints."""

from concurrent.futures import ThreadPoolExecutor

import pytest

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
