"""A store remembers what each pool of workers asks for, and a peek says what a claim would find."""

import pytest

from dibs.core.exchange import Peek, subscription_id
from dibs.core.records import DAY, SECOND
from tests.stores.driver import claim_request, ids, insert_params, only, slots


def subscribed(names, queues=None):
    return {"names": names, "queues": queues, "subscription": subscription_id(names, queues)}


def peek(q, queues=None, **names):
    return q.exchange(peek=Peek(names, queues)).peeked


@pytest.mark.drops
@pytest.mark.parametrize("forgotten", ["never", "after a day", "by a drop"])
def test_a_subscription_means_the_same_each_time(q, forgotten):
    wanted = subscribed({"a": 7, "b": None}, ["x"])
    for turn in range(3):
        q.store.enqueue([insert_params(f"{n}{queue}{turn}", n, queue) for n in "abc" for queue in "xy"])
        jobs = q.claim(**wanted)
        assert [(job.id, job.max_attempts) for job in jobs] == [(f"ax{turn}", 7), (f"bx{turn}", 3)]
        for job in jobs:
            q.complete(job)
        if forgotten == "after a day":
            q.tick(2 * DAY / SECOND)
        elif forgotten == "by a drop":
            q.store.drop()


@pytest.mark.shared
def test_workers_with_the_same_names_and_queues_share_their_turns(q, another, namespace):
    for key in "ab":
        q.put_many(2, key, fair=key)
    jobs = q.claim(1, **subscribed({"job": None})) + another(namespace).claim(1, **only("job"))
    assert sorted(ids(jobs)) == ["a0", "b0"]


def test_subscriptions_that_differ_only_in_max_attempts_are_kept_apart(q):
    q.put_many(4)
    assert [q.claim(1, **subscribed({"job": most}))[0].max_attempts for most in (5, 6, 5, 6)] == [5, 6, 5, 6]


def test_a_claim_finds_its_lane_behind_many_that_it_does_not_want(q):
    q.store.enqueue([insert_params(f"t{n}", f"n{n}", priority=1) for n in range(700)])
    q.put_many(2, "mine", queue="mine")
    assert ids(q.exchange(claim_request=claim_request(1, **only("job"))).jobs) == ["mine0"]
    assert ids(q.exchange(claim_request=claim_request(9, queues=["mine"])).jobs) == ["mine1"]


def test_a_claim_for_many_names_finds_the_few_that_have_tasks(q):
    q.store.enqueue([insert_params(name, name) for name in ("n699", "unwanted", "n3")])
    assert ids(q.claim(**subscribed({f"n{n}": None for n in range(700)}))) == ["n699", "n3"]


def test_a_peek_counts_ready_tasks_by_name_and_takes_none(q, clock):
    began = clock.now
    q.put("old", queue="other", fair="a")
    clock.advance(1)
    q.put_many(2, priority=1)
    q.put("limited", limits=slots(1))
    q.put("another", name="another")
    q.put("unasked", name="unasked")
    assert peek(q, job=9, another=9, nothing=9) == {"job": (4, began), "another": (1, clock.now)}
    assert peek(q, ["default"], job=9) == {"job": (3, clock.now)}
    assert peek(q, job=2)["job"][0] == 2
    assert q.counts() == {"queued": 6}


def test_a_peek_leaves_out_what_no_claim_would_find(q):
    q.start("running", order="o", limits=slots(1))
    q.put("behind", order="o")
    q.put("refused", limits=slots(1))
    q.put("delayed", delay=SECOND)
    assert q.claim() == []
    q.put("paused", queue="paused")
    q.store.pause("paused", "", True)
    assert peek(q, job=9) == {}


def test_a_peek_comes_after_the_timers_and_the_claim_of_its_exchange(q, clock):
    q.put_many(3, delay=SECOND)
    clock.advance(1)
    reply = q.exchange(claim_request=claim_request(1), maintenance=True, peek=Peek({"job": 9}))
    assert (ids(reply.jobs), reply.peeked) == (["t0"], {"job": (2, clock.now)})


@pytest.mark.parametrize(("count", "names"), [(1, {"other": None}), (1, {}), (0, {"job": None})])
def test_a_peek_sees_a_waiter_once_any_claim_has_found_room_for_it(q, clock, count, names):
    holder = q.start("holder", limits=slots(1))
    q.put("waiter", limits=slots(1))
    assert q.claim() == []
    q.complete(holder)
    reply = q.exchange(claim_request=claim_request(count, names=names), peek=Peek({"job": 9}))
    assert reply.peeked == {"job": (1, clock.now)}
