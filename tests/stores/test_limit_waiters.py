"""A full limit serves its waiters by priority, fair share and age, and keeps room only where that helps."""

from collections import Counter

import pytest

from dibs.core.records import ASKED_LATELY, BATCH_SIZE, SECOND, Place, Status
from tests.stores.driver import claim_request, completion, ids, insert_params, only, rate, slots

TEN = rate(1, burst=10)


def empty_the_bucket(q, limits=TEN):
    q.complete(q.start("spender", name="spender", limits=limits, cost=limits[0].burst))


def serve(q, count, *pools):
    """Let the pools take turns to ask, as the one slot of the limit comes free."""
    jobs = []
    for _ in range(2 * count):
        for pool in pools:
            for job in q.claim(**pool):
                jobs.append(job)
                assert [q.claim(**other) for other in pools] == [[]] * len(pools)
                q.complete(job)
                if len(jobs) == count:
                    return jobs
    raise AssertionError(f"only {ids(jobs)} started")


def wait_behind_a_holder(q, inserts, *pools):
    holder = q.start("holder", name="holder", limits=slots(1))
    q.store.enqueue(inserts)
    assert [q.claim(**pool) for pool in pools] == [[]] * len(pools)
    q.complete(holder)


pools = pytest.mark.parametrize("pools", [[{}], [only("n0"), only("n1")]], ids=["one pool", "two pools"])


@pools
def test_waiters_are_served_by_priority_and_then_age_across_lanes(q, clock, pools):
    inserts = [
        insert_params(
            f"t{n}", f"n{n % 2}", f"q{n % 3}", priority=n // 5, run_at=clock.now - n % 4, limits=slots(1)
        )
        for n in range(10)
    ]
    wait_behind_a_holder(q, inserts, *pools)
    assert ids(serve(q, 10, *pools)) == ids(sorted(inserts, key=lambda task: (-task.priority, task.run_at)))


@pools
def test_waiters_are_served_by_their_shares_across_lanes(q, pools):
    q.set_share("a", 3.0)
    lanes = {"a": "n1", "b": "n0", "c": "n0"}
    inserts = [
        insert_params(f"{key}{n}", lanes[key], fair=key, limits=slots(1)) for key in "cba" for n in range(9)
    ]
    wait_behind_a_holder(q, inserts, *pools)
    assert Counter(job.fair for job in serve(q, 10, *pools)) == {"a": 6, "b": 2, "c": 2}


def test_a_limit_is_shared_evenly_while_unlimited_work_moves_the_turn(q):
    for key in "abc":
        q.put_many(6, f"limited {key}", fair=key, limits=rate(1))
    q.put_many(60, fair="a", name="unlimited")
    jobs = []
    for _ in range(6):
        jobs += q.run(5)
        q.clock.advance(1)
    assert Counter(job.fair for job in jobs if job.name == "job") == {"a": 2, "b": 2, "c": 2}


def test_one_claim_fills_all_the_room_from_many_waiters(q):
    q.store.enqueue([insert_params(f"t{n}", fair=f"f{n % 6}", limits=slots(12)) for n in range(36)])
    jobs = q.claim()
    reply = q.exchange(outcomes=[completion(job) for job in jobs], claim_request=claim_request(99))
    assert Counter(job.fair for job in reply.jobs) == {f"f{n}": 2 for n in range(6)}


@pytest.mark.parametrize("pools", [[{}], [only("costly"), only("job")]], ids=["one pool", "two pools"])
@pytest.mark.parametrize("priority", [0, 1], ids=["older", "more urgent"])
def test_cheap_tasks_do_not_starve_a_costly_one_ahead_of_them(q, clock, pools, priority):
    empty_the_bucket(q)
    q.put("costly", name="costly", limits=TEN, cost=8.0, priority=priority)
    q.put_many(20, limits=TEN)
    started = []
    for second in range(10):
        for pool in pools:
            started += [(second, job.id) for job in q.claim(**pool)]
        clock.advance(1)
    assert started == [(8, "costly"), (9, "t0")]


def test_a_costly_task_gets_its_turn_among_fair_keys(q, clock):
    empty_the_bucket(q)
    q.put_many(20, fair="cheap", limits=TEN)
    q.put_many(5, "costly", fair="costly", limits=TEN, cost=4.0)
    jobs = q.claim()
    for _ in range(10):
        clock.advance(1)
        jobs += q.claim()
    assert Counter(job.fair for job in jobs) == {"cheap": 2, "costly": 2}


@pytest.fixture
def saving(q, clock):
    """A costly task is saving up, and holds back a cheap one that there is room for."""
    empty_the_bucket(q)
    q.put("costly", name="costly", limits=TEN + slots(1, "other"), cost=9.0, expires=60 * SECOND)
    q.put("cheap", limits=TEN)
    assert q.claim() == []
    clock.advance(1)
    assert q.claim() == []
    assert (q.store.detail("costly").waits_at, q.store.detail("cheap").waits_at) == ("k", "k")


@pytest.mark.usefixtures("saving")
class TestAWaiterBlocksNobody:
    def test_once_it_is_paused(self, q, clock):
        q.store.pause("", "costly", True)
        assert ids(q.claim()) == ["cheap"]
        q.store.pause("", "costly", False)
        clock.advance(9)
        assert ids(q.claim()) == ["costly"]

    def test_once_it_is_cancelled(self, q):
        q.cancel("costly")
        assert ids(q.claim()) == ["cheap"]

    def test_once_another_limit_holds_it(self, q, clock):
        holder = q.start("holder", name="holder", limits=slots(1, "other"))
        clock.now += ASKED_LATELY
        assert (ids(q.claim()), q.store.detail("costly").waits_at) == (["cheap"], "other")
        clock.advance(9)
        q.complete(holder)
        assert ids(q.claim()) == ["costly"]

    def test_once_it_costs_more_than_the_burst(self, q):
        q.set_limit(rate(1, burst=5))
        assert ids(q.claim()) == ["cheap"]
        assert (q.place("costly"), q.get("costly").gate) == (Place.BACKLOG, "k")

    def test_once_no_claim_has_asked_for_its_lane_lately(self, q, clock):
        last_asked = clock.now
        for _ in range(9):
            reply = q.exchange(claim_request=claim_request(9, **only("job")), maintenance=True)
            if reply.jobs:
                break
            clock.now = max(clock.now + SECOND // 2, reply.next_at)
        assert ids(reply.jobs) == ["cheap"]
        assert ASKED_LATELY - SECOND <= clock.now - last_asked <= 2 * ASKED_LATELY
        clock.advance(9)
        assert ids(q.claim(**only("costly"))) == ["costly"]

    def test_who_has_a_higher_priority_than_it(self, q):
        q.put("urgent", limits=TEN, priority=1)
        assert ids(q.claim()) == ["urgent"]


def test_a_waiter_that_has_expired_blocks_nobody(q, clock):
    empty_the_bucket(q)
    q.put("costly", name="costly", limits=TEN, cost=9.0, expires=2 * SECOND)
    assert q.claim() == []
    clock.advance(2)
    q.put("cheap", limits=TEN)
    assert ids(q.exchange(claim_request=claim_request(9)).jobs) == ["cheap"]
    assert q.status("costly") is Status.CANCELLED


def test_a_slot_that_was_kept_for_a_task_that_expires_goes_to_the_next(q, clock):
    theirs = insert_params("theirs", "other", limits=slots(1), expires=2 * SECOND)
    wait_behind_a_holder(q, [theirs, insert_params("ours", limits=slots(1))], {})
    assert q.claim(**only("job")) == []
    clock.advance(2)
    assert ids(q.exchange(claim_request=claim_request(9)).jobs) == ["ours"]


def test_a_slot_that_is_kept_for_a_pool_that_has_gone_is_given_up(q, clock):
    inserts = [insert_params("theirs", "gone", limits=slots(1)), insert_params("ours", limits=slots(1))]
    wait_behind_a_holder(q, inserts, only("gone"), only("job"))
    reply = q.exchange(claim_request=claim_request(9, **only("job")), maintenance=True)
    assert (reply.jobs, reply.more) == ([], False)
    assert clock.now < reply.next_at <= clock.now + ASKED_LATELY
    clock.now += ASKED_LATELY + 1
    assert ids(q.claim(**only("job"))) == ["ours"]


def test_a_claim_for_no_tasks_keeps_its_lanes_place(q, clock):
    inserts = [insert_params("bulk", "bulk", limits=slots(1)), insert_params("other", limits=slots(1))]
    wait_behind_a_holder(q, inserts, only("bulk"), only("job"))
    for _ in range(6):
        assert q.claim(0, **only("bulk")) == q.claim(**only("job")) == []
        clock.advance(3)
    assert ids(q.claim(**only("bulk"))) == ["bulk"]


def test_a_slow_pool_keeps_only_one_slot_idle(q):
    q.put_many(4, "holder", limits=slots(4))
    holders = q.claim()
    q.put_many(9, "slow", name="slow", limits=slots(4))
    q.put_many(9, "fast", name="fast", limits=slots(4))
    assert q.claim(**only("slow")) == q.claim(**only("fast")) == []
    q.exchange(outcomes=[completion(job) for job in holders])
    fast = q.claim_all(**only("fast"))
    assert ids(fast) == ["fast0", "fast1", "fast2"]
    q.complete(fast[0])
    assert ids(q.claim_all(**only("fast"))) == ["fast3"]
    assert ids(q.claim(**only("slow"))) == ["slow0"]


def test_a_fast_pool_is_woken_for_the_tokens_that_a_slow_one_leaves(q, clock):
    empty_the_bucket(q)
    q.put("slow", name="slow", limits=TEN)
    q.put_many(9, "fast", name="fast", limits=TEN)
    assert q.claim(**only("slow")) == q.claim(**only("fast")) == []
    clock.advance(1)
    reply = q.exchange(claim_request=claim_request(9, **only("fast")), maintenance=True)
    assert reply.jobs == []
    assert reply.next_at <= clock.now + SECOND
    clock.advance(1)
    assert ids(q.claim_all(**only("fast"))) == ["fast0"]
    assert ids(q.claim(**only("slow"))) == ["slow"]


def test_room_that_one_claim_leaves_is_there_for_the_next(q):
    q.store.enqueue([insert_params(f"t{n}", f"n{n}", limits=slots(3)) for n in range(6)])
    q.exchange(outcomes=[completion(job) for job in q.claim()])
    assert [ids(q.claim(1)) for _ in range(4)] == [["t3"], ["t4"], ["t5"], []]


def test_a_claim_gets_past_any_number_of_waiters_that_block_nobody(q):
    inserts = [insert_params(f"t{n}", "paused", f"q{n}", limits=slots(1)) for n in range(BATCH_SIZE + 50)]
    holder = q.start("holder", limits=slots(1))
    q.store.enqueue([*inserts, insert_params("last", limits=slots(1))])
    assert q.claim_all() == []
    q.store.pause("", "paused", True)
    q.complete(holder)
    assert ids(q.claim_all()) == ["last"]


@pytest.mark.parametrize("limits", [slots(1, "a") + slots(1, "b"), rate(1, key="a") + rate(1, key="b")])
def test_a_task_that_two_limits_refuse_comes_to_rest_and_then_starts(q, clock, limits):
    holder = q.start("holder", limits=limits)
    q.put("both", limits=limits)
    reply = q.exchange(claim_request=claim_request(9), maintenance=True)
    assert (reply.jobs, reply.more, reply.overdue) == ([], False, False)
    q.complete(holder)
    clock.advance(1)
    assert ids(q.claim()) == ["both"]


def test_a_waiter_that_moves_to_another_limit_is_woken_there(q, clock):
    holder = q.start("holder", limits=slots(1))
    q.put("both", limits=slots(1) + rate(1, per=3, key="rate"))
    q.put("next", limits=slots(1))
    assert q.claim() == []
    empty_the_bucket(q, rate(1, per=3, key="rate"))
    reply = q.exchange(outcomes=[completion(holder)], claim_request=claim_request(9), maintenance=True)
    assert ids(reply.jobs) == ["next"]
    q.complete(reply.jobs[0])
    assert q.exchange(claim_request=claim_request(9), maintenance=True).next_at <= clock.now + 3 * SECOND
    clock.advance(3)
    assert ids(q.claim()) == ["both"]


def test_tenants_with_limits_of_their_own_share_a_common_one(q):
    for key in "abc":
        q.put_many(6, key, fair=key, limits=slots(1, key) + slots(2))
    assert Counter(job.fair for job in q.run(12, 9)) == {"a": 4, "b": 4, "c": 4}


def test_limits_that_disagree_about_the_turn_still_start_everything(q):
    pairs = [slots(1, one) + slots(1, other) for one, other in ("xy", "yz", "zx", "yx")]
    q.set_share("f1", 0.5)
    q.set_share("f2", 2.0)
    q.store.enqueue([insert_params(f"t{n}", fair=f"f{n % 5}", limits=pairs[n % 4]) for n in range(40)])
    q.run(40, 9)
    assert q.counts() == {"completed": 40}


class TestTheBacklog:
    @pytest.fixture(autouse=True)
    def _lower_the_burst(self, q):
        empty_the_bucket(q)
        q.put_many(2, "big", limits=TEN, cost=8.0)
        q.set_limit(rate(1, burst=2))
        assert q.claim() == []

    def test_lets_one_task_start_for_each_full_bucket(self, q, clock):
        for task_id in ("big0", "big1"):
            reply = q.exchange(claim_request=claim_request(9), maintenance=True)
            assert reply.jobs == []
            assert reply.next_at <= clock.now + 2 * SECOND
            clock.advance(2)
            assert ids(q.claim_all()) == [task_id]

    def test_is_let_back_when_the_burst_is_raised(self, q, clock):
        q.set_limit(rate(16))
        clock.advance(1)
        assert ids(q.claim_all()) == ["big0", "big1"]

    def test_is_not_held_up_by_a_task_that_nobody_serves(self, q, clock):
        q.put("unserved", name="gone", limits=TEN, cost=8.0, priority=1)
        assert q.claim() == []
        clock.advance(2)
        assert ids(q.claim(**only("job")) + q.claim(**only("job"))) == ["big0"]

    def test_gives_up_a_task_that_is_cancelled(self, q, clock):
        q.cancel("big0")
        clock.advance(2)
        assert ids(q.claim_all()) == ["big1"]

    def test_survives_a_copy(self, q, clock, another):
        target = q.copy_to(another())
        clock.advance(2)
        assert ids(target.claim_all()) == ["big0"]


def test_a_task_that_costs_more_than_the_burst_lets_every_waiter_go_first(q, clock):
    limits = rate(1, burst=2)
    empty_the_bucket(q, limits)
    q.put("small", name="other", limits=limits)
    assert q.claim() == []
    clock.advance(2)
    q.put("big", limits=limits, cost=8.0, priority=1)
    assert ids(q.claim_all()) == ["small"]
    clock.advance(1)
    assert ids(q.claim_all()) == ["big"]


def test_a_task_that_costs_more_than_two_bursts_starts_when_both_are_full(q, clock):
    limits = rate(1, burst=2, key="a") + rate(1, burst=3, key="b")
    q.start("spender", limits=limits, cost=2.0)
    q.put("big", limits=limits, cost=8.0)
    assert q.claim_all() == []
    clock.advance(2)
    assert ids(q.claim_all()) == ["big"]
