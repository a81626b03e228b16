"""A script neither loads nor sends back the values that its caller does not need."""

import pytest

from dibs.core.queries import Query
from dibs.errors import ConfigError
from tests.stores.driver import insert_params

pytestmark = pytest.mark.stores("redis")

LARGE = b"x" * 200_000


def test_a_slim_read_never_touches_payloads_or_steps(q, admin):
    q.complete(q.start("a"), LARGE)
    # Any command for a hash now fails on these keys.
    admin.set("{dibs}:payload", "")
    admin.set("{dibs}:steps:a", "")
    assert q.store.get(["a"], slim=True, results=True)[0].result == LARGE
    admin.set("{dibs}:result", "")
    assert q.store.find(Query(slim=True)) == [q.store.detail("a", slim=True).record]
    with pytest.raises(ConfigError):
        q.get("a")


def test_a_write_is_not_sent_back(connect, relay):
    q = connect(relay.url)
    job = q.start("a")
    before = relay.bytes_to_clients
    assert q.save_step(job.id, job.token, "s", LARGE)[1].value == LARGE
    assert q.store.enqueue([insert_params("b", payload=LARGE, after=("a",))]).records[0].payload == LARGE
    assert relay.bytes_to_clients - before < 5_000
