"""What one limit allows. test_limit_waiters.py has who goes first when it is full."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dibs.core.records import BATCH_SIZE, SECOND, Kind, Place, Status
from tests.stores.driver import LEASE, claim_request, ids, insert_params, rate, slots


def next_at(q):
    return q.exchange(claim_request=claim_request(), maintenance=True).next_at


def test_concurrency_holds_across_lanes_and_workers_in_the_usual_order(q):
    q.store.enqueue([insert_params(f"t{n}", f"n{n % 3}", f"q{n % 2}", limits=slots(2)) for n in range(7)])
    running = q.claim(worker="a")
    assert ids(running) == ["t0", "t1"]
    for n in range(2, 7):
        assert (q.claim(worker="b"), q.limit_states()["k"].used) == ([], 2)
        q.complete(running.pop(0))
        running += q.claim()
        assert ids(running) == [f"t{n - 1}", f"t{n}"]


FREES = {
    "complete": lambda q, job: q.complete(job),
    "retry": lambda q, job: q.retry(job, 99),
    "bury": lambda q, job: q.bury(job),
    "release": lambda q, job: q.release(job),
    "suspend": lambda q, job: q.suspend(job, "signal:go"),
    "lost": lambda q, job: q.tick(LEASE),
}


@pytest.mark.parametrize("ending", FREES)
def test_every_ending_frees_the_slot_once(q, ending):
    job = q.start("a", limits=slots(1))
    q.put_many(2, limits=slots(1), priority=1)
    FREES[ending](q, job)
    FREES[ending](q, job)
    assert ids(q.exchange(claim_request=claim_request(9)).jobs) == ["t0"]


def test_an_urgent_arrival_overtakes_those_that_wait(q):
    holder = q.start("holder", limits=slots(1))
    q.put("old", limits=slots(1))
    assert q.claim() == []
    q.put("urgent", limits=slots(1), priority=1)
    q.complete(holder)
    assert ids(q.claim()) == ["urgent"]


def test_cancelling_the_head_brings_up_the_next(q):
    q.put_many(2, limits=slots(1))
    q.cancel("t0")
    assert ids(q.claim()) == ["t1"]


def test_a_lane_that_nobody_serves_does_not_hold_up_the_limit(q):
    q.store.pause("", "paused", True)
    q.store.enqueue([insert_params(name, name, limits=slots(1)) for name in ("paused", "unserved", "served")])
    assert ids(q.claim(names={"paused": None, "served": None})) == ["served"]


def test_a_claim_takes_nothing_of_a_limit_from_lanes_that_it_may_not(q):
    q.store.pause("", "paused", True)
    for name in ("paused", "unserved"):
        q.put(name, name=name, limits=slots(9), priority=-1)
    q.put_many(3, limits=slots(9))
    assert ids(q.claim(names={"paused": None, "job": None})) == ["t0", "t1", "t2"]


def test_a_rate_allows_its_burst_then_refills_evenly(q, clock):
    q.put_many(20, limits=rate(2, burst=3))
    assert len(q.claim()) == 3
    assert next_at(q) <= clock.now + SECOND // 2
    clock.now += SECOND // 2 - 1
    assert q.claim() == []
    clock.now += 1
    assert len(q.claim()) == 1
    clock.advance(20)
    assert len(q.claim()) == 3


def test_a_rate_that_does_not_divide_evenly_loses_nothing(q, clock):
    q.put_many(31, limits=rate(3, per=7, burst=1), keep=0)
    began = clock.now
    for _ in range(200):
        for job in q.claim():
            q.complete(job)
        if "queued" not in q.counts():
            break
        clock.now = max(clock.now, next_at(q))
    assert 70 * SECOND <= clock.now - began <= 70 * SECOND + 30


def test_a_task_spends_its_cost_and_is_not_overtaken_by_cheaper_ones(q):
    q.store.enqueue(
        [insert_params(f"t{n}", limits=rate(10), cost=cost) for n, cost in enumerate([6.0, 6.5, 0.5])]
    )
    assert ids(q.claim()) == ["t0"]
    assert q.limit_states()["k"].tokens == 4
    q.tick(0.25)
    assert ids(q.claim()) == ["t1"]
    q.tick(0.05)
    assert ids(q.claim()) == ["t2"]


def test_a_cost_above_a_shrunken_burst_takes_a_full_bucket(q):
    q.put("big", limits=rate(10), cost=8.0)
    q.put("small", limits=rate(2))
    assert ids(q.claim_all()) == ["big"]
    q.tick(0.5)
    assert ids(q.claim()) == ["small"]


def test_a_clock_that_steps_back_mints_no_tokens(q, clock):
    q.put_many(5, limits=rate(1, burst=2))
    q.take("t0")
    clock.advance(-10)
    q.claim()
    clock.advance(10)
    q.claim()
    assert q.counts()["running"] == 2


def test_a_claim_takes_from_all_its_limits_or_none(q):
    holder = q.start("holder", limits=slots(1, "b"))
    q.put("both", limits=rate(1, per=99, key="a") + slots(1, "b"))
    assert q.claim() == []
    assert (q.limit_states()["a"].used, q.limit_states()["a"].tokens) == (0, 1)
    q.put("only a", limits=rate(1, per=99, key="a"))
    assert ids(q.claim()) == ["only a"]
    q.complete(holder)
    assert (q.claim(), q.limit_states()["b"].used) == ([], 0)
    q.tick(99)
    assert "both" in ids(q.claim())


def test_limits_named_in_opposite_orders_do_not_deadlock(q):
    q.put("ab", limits=slots(1, "a") + slots(1, "b"))
    q.put("ba", limits=slots(1, "b") + slots(1, "a"))
    (first,) = q.claim()
    q.complete(first)
    assert ids([first, *q.claim()]) == ["ab", "ba"]


def test_a_claim_gets_past_any_number_of_tasks_that_a_second_limit_stops(q):
    q.start("holder", limits=slots(1, "full"))
    stopped = slots(9) + slots(1, "full")
    q.store.enqueue([insert_params(f"t{n}", f"n{n}", limits=stopped) for n in range(BATCH_SIZE + 50)])
    q.put("free", limits=slots(9))
    for _ in range(5):
        reply = q.exchange(claim_request=claim_request(10))
        if reply.jobs:
            break
        assert reply.more
    assert ids(reply.jobs) == ["free"]


def test_a_hold_stops_the_whole_limit_for_its_delay(q):
    q.put_many(3, limits=slots(9))
    a, b = q.claim(2)
    q.release(a, hold="k", delay=10 * SECOND)
    q.release(b, hold="k", delay=2 * SECOND)
    q.tick(9)
    assert q.claim() == []
    q.tick(1)
    assert len(q.claim()) == 3


def test_a_hold_may_come_before_the_limits_first_task(q):
    q.release(q.start("a", name="other"), hold="k", delay=10 * SECOND)
    q.put("b", limits=rate(1))
    assert q.claim() == []
    q.tick(10)
    assert ids(q.claim()) == ["b", "a"]


def test_the_latest_definition_wins(q):
    q.put_many(4, limits=slots(1))
    (first,) = q.claim()
    q.put("wider", limits=slots(3), delay=99 * SECOND)
    assert ids(q.claim()) == ["t1", "t2"]
    q.put("narrower", limits=slots(2))
    q.complete(first)
    assert q.claim() == []


def test_resends_duplicates_and_replays_do_not_redefine(q):
    q.put("old", limits=slots(9))
    q.cancel("old")
    q.put("new", limits=slots(1), unique="u")
    q.put("old", limits=slots(9))
    q.put("duplicate", limits=slots(9), unique="u")
    q.replay("old")
    assert q.limit_states()["k"].rule.concurrency == 1


def test_redefining_a_rate_does_not_refill_it(q):
    q.start("a", limits=rate(1, per=10))
    q.put("b", limits=rate(5, per=10))
    assert q.claim() == []
    q.tick(2)
    q.take("b")


def test_a_bare_task_goes_back_with_its_handlers_limit_attached(q):
    q.put_many(3)
    for job in q.claim():
        assert job.has_no_limits
        q.end(job, Kind.UNSTARTED, Status.QUEUED, limits=slots(1))
    (job,) = q.claim()
    assert (job.id, job.has_no_limits, job.attempt, q.limit_states()["k"].used) == ("t0", False, 1, 1)
    q.end(job, Kind.UNSTARTED, Status.QUEUED, limits=slots(5, "other"))
    assert (q.get("t0").limits, list(q.limit_states())) == (slots(1), ["k"])


def test_a_limit_is_forgotten_once_it_has_nothing_to_remember(q):
    job = q.start("a", limits=slots(1, "slots") + rate(1, per=10, key="rate") + slots(1, "held"))
    q.release(job, hold="held", delay=20 * SECOND)
    q.cancel("a")
    q.tick(9)
    assert list(q.limit_states()) == ["held", "rate"]
    q.tick(1)
    assert list(q.limit_states()) == ["held"]
    q.tick(10)
    assert q.limit_states() == {}


def test_a_replay_brings_back_a_forgotten_limit(q):
    for task_id in "ab":
        q.bury(q.start(task_id, limits=slots(1)))
    q.replay("a")
    q.replay("b")
    assert ids(q.claim()) == ["a"]


@pytest.mark.parametrize("limits", [slots(1), rate(1, per=60)], ids=["slots", "rate"])
def test_many_limited_tasks_do_not_hide_an_unlimited_one(q, limits):
    q.put_many(2 * BATCH_SIZE + 100, limits=limits, priority=9)
    q.put("free")
    reply = q.exchange(claim_request=claim_request(5))
    assert (ids(reply.jobs), reply.more) == (["t0", "free"], False)
    detail = q.store.detail("t7")
    assert (detail.record.status, detail.record.place, detail.waits_at) == (Status.QUEUED, Place.READY, "k")
    assert detail.record.attempts == 0


def test_tasks_expire_while_they_wait_at_a_limit(q):
    q.put_many(2, limits=slots(1), expires=SECOND)
    q.start("holder", name="other", limits=slots(1))
    assert q.claim() == []
    q.clock.now += 2 * SECOND
    q.exchange(maintenance=True)
    assert (q.status("t0"), q.status("t1")) == (Status.CANCELLED, Status.CANCELLED)


def test_racing_claims_never_exceed_a_limit(q):
    limits = slots(5) + rate(99, key="rate")
    q.store.enqueue([insert_params(f"t{n}", f"n{n % 4}", fair=f"f{n % 3}", limits=limits) for n in range(40)])
    with ThreadPoolExecutor(4) as pool:
        jobs = [job for mine in pool.map(lambda _: q.claim(2), range(8)) for job in mine]
    assert len(jobs + q.claim_all()) == q.limit_states()["k"].used == 5
