"""A large exchange that allows it claims on one connection while it settles on another."""

import pytest

from dibs.core.records import Status, Verdict
from tests.stores.driver import claim_request, completion, ids, insert_params
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

SIZE = 100


@pytest.fixture
def outcomes(q):
    q.store.enqueue([insert_params(f"old{n}") for n in range(SIZE)])
    return [completion(job) for job in q.claim(SIZE)]


def test_the_claim_goes_ahead_while_the_outcomes_wait_for_a_lock(q, outcomes, holding, background):
    q.store.enqueue([insert_params(f"new{n}") for n in range(SIZE)])
    other, request = holding("old0"), claim_request(SIZE)
    parts = {"outcomes": outcomes, "claim_request": request, "maintenance": True, "overlap": True}
    exchange = background(q.exchange, **parts)
    wait_until(lambda: q.status("new0") is Status.RUNNING)
    assert (q.status("old1"), exchange.done()) == (Status.RUNNING, False)
    other.commit()
    for reply in (exchange.result(), q.exchange(**parts)):
        assert (reply.settled, ids(reply.jobs)) == ([Verdict.OK] * SIZE, [f"new{n}" for n in range(SIZE)])
        assert not reply.more
        assert q.clock.now < reply.next_at <= q.clock.now + request.lease
    assert q.counts() == {Status.COMPLETED: SIZE, Status.RUNNING: SIZE}


def test_a_claim_that_misses_what_the_outcomes_release_says_to_ask_again(q, outcomes, holding, background):
    q.put("child", after=("old0",))
    q.put("ready")
    other = holding("old0")
    exchange = background(q.exchange, outcomes=outcomes, claim_request=claim_request(SIZE), overlap=True)
    wait_until(lambda: q.status("ready") is Status.RUNNING)
    other.commit()
    assert (ids(exchange.result().jobs), exchange.result().more) == (["ready"], True)
    assert ids(q.claim()) == ["child"]


def test_otherwise_the_claim_follows_the_outcomes(q, outcomes):
    q.put("child", after=(outcomes[-1].id,))
    assert ids(q.exchange(outcomes=outcomes, claim_request=claim_request(SIZE)).jobs) == ["child"]
