"""A step with limits takes a permit, which holds their slots until it is given up."""

from dibs.core.records import SECOND, Kind, Permit, Status, Verdict
from dibs.core.writes import Write, WriteBatch
from tests.stores.driver import LEASE, completion, ids, rate, slots

ONE = Permit("step", slots(1))


def acquire(q, job, *permits):
    return q.write(job, acquire=list(permits)).permits


def want(q, job, permit=ONE, **fields):
    return q.end(job, Kind.SUSPENDED, Status.QUEUED, awaits="permit", wanted=permit, **fields)


def usage(q, key="k"):
    state = q.limit_states().get(key)
    return (state.used, state.users) if state else (0, 0)


def test_a_permit_takes_from_all_of_its_limits_or_none_and_only_once(q, clock):
    a, b = q.start("a"), q.start("b")
    permit = Permit("step", slots(1) + rate(1, burst=4, key="rate"), cost=3.0)
    assert acquire(q, a, permit) == acquire(q, a, permit) == [0]
    assert (q.get("a").permits, usage(q), q.limit_states()["rate"].tokens) == ((permit,), (1, 1), 1)
    assert acquire(q, b, permit) == [None]
    q.write(a, release=["step", "never held"])
    assert acquire(q, b, permit) == [clock.now + 2 * SECOND]
    assert (q.get("a").permits, q.get("b").permits, usage(q)) == ((), (), (0, 0))
    clock.advance(2)
    assert acquire(q, b, permit) == [0]


def test_one_batch_grants_no_more_than_there_is_room_for_and_a_resend_agrees(q):
    two = [Permit(step, slots(3)) for step in ("one", "other")]
    batch = WriteBatch("writer", 1, [Write(job.id, job.token, acquire=two) for job in map(q.start, "ab")])
    first = [answer.permits for answer in q.store.write(batch)[1]]
    assert (sorted(map(str, first[0] + first[1])), usage(q)) == (["0", "0", "0", "None"], (3, 3))
    q.set_limit(slots(9))
    assert ([answer.permits for answer in q.store.write(batch)[1]], usage(q)) == (first, (3, 3))


def test_permits_and_tasks_share_a_limit_and_a_permit_passes_only_less_urgent_waiters(q):
    job, urgent = q.start("a"), q.start("urgent", priority=1)
    assert acquire(q, job, ONE) == [0]
    q.put("waiter", limits=slots(1))
    assert q.claim() == []
    assert q.write(job, release=["step"], acquire=[Permit("next", slots(1))]).permits == [None]
    assert acquire(q, urgent, ONE) == [0]
    assert q.claim() == []
    q.write(urgent, release=["step"])
    assert ids(q.claim()) == ["waiter"]


def test_every_ending_of_a_claim_gives_up_its_permits_once(q):
    endings = {
        "complete": q.complete,
        "retry": lambda job: q.retry(job, 999),
        "bury": q.bury,
        "suspend": lambda job: q.suspend(job, "signal:go"),
        "continue": lambda job: q.end(job, Kind.CONTINUED, Status.QUEUED, payload=b"", spec=b"", delay=10**9),
        "lost": lambda job: q.tick(LEASE),
    }
    for name, end in endings.items():
        job = q.start(name, max_attempts=1)
        assert acquire(q, job, ONE) == [0], name
        end(job)
        end(job)
        assert (usage(q), q.get(name).permits) == ((0, 0), ()), name


def test_a_cancelled_lease_keeps_the_slots_of_its_permits(q):
    job = q.start("a", limits=slots(1, "own"))
    acquire(q, job, ONE)
    q.cancel("a")
    q.put("next", limits=slots(1))
    assert (q.claim(), usage(q)) == ([], (1, 1))
    q.release(job)
    assert (ids(q.claim()), usage(q), usage(q, "own")) == (["next"], (1, 1), (0, 0))


def test_the_claim_of_a_task_that_wants_a_permit_grants_it_at_the_permits_cost(q, clock):
    own, shared = rate(1, per=999, burst=9, key="own"), rate(1, burst=4)
    job = q.start("a", limits=own, cost=2.0)
    q.start("spender", limits=shared, cost=4.0)
    permit = Permit("step", shared, cost=3.0)
    want(q, job, permit)
    q.put("cheap", limits=shared)
    assert (q.claim(), q.get("a").wanted, q.store.detail("a").waits_at) == ([], permit, "k")
    clock.advance(2)
    assert q.claim() == []
    clock.advance(1)
    (job,) = q.claim()
    assert (job.id, job.cost, job.attempt, q.get("a").wanted, q.get("a").permits) == (
        "a",
        2,
        1,
        None,
        (permit,),
    )
    assert acquire(q, job, permit) == [0]
    states = q.limit_states()
    assert (states["k"].tokens, round(states["own"].tokens), states["own"].used) == (0, 5, 1)
    q.complete(job)
    assert (usage(q), usage(q, "own")) == ((1, 2), (0, 0))


def test_a_wanted_permit_declares_its_limits_and_binds_tasks_that_have_none(q):
    for job in [q.start(task_id) for task_id in "abc"]:
        want(q, job, delay=SECOND)
    q.cancel("c")
    assert (usage(q), q.get("c").wanted) == ((0, 2), None)
    q.tick(1)
    (job,) = q.claim()
    assert (job.id, job.has_no_limits) == ("a", True)
    q.replay("c")
    q.retry(job)
    assert (ids(q.claim()), usage(q)) == (["a", "b", "c"], (1, 1))


def test_a_correction_takes_tokens_below_zero_or_returns_them_up_to_the_burst(q, clock):
    job = q.start("a", limits=rate(1, burst=4) + slots(9, "no rate"), cost=2.0)
    q.put("next", limits=rate(1, burst=4))
    q.write(job, corrections=[("k", 5.0), ("no rate", 5.0), ("nowhere", 5.0)])
    assert {key: state.tokens for key, state in q.limit_states().items()} == {"k": -3, "no rate": 0}
    clock.advance(3)
    assert q.claim() == []
    q.write(job, corrections=[("k", -99.0)])
    assert (ids(q.claim()), q.limit_states()["k"].tokens) == (["next"], 3)


def test_a_copy_keeps_the_permits_that_are_held_and_wanted(q, another):
    holder, other = q.start("holder"), q.start("other")
    acquire(q, holder, ONE)
    want(q, other)
    target = q.copy_to(another())
    assert (usage(target), target.claim()) == ((1, 2), [])
    target.complete(holder)
    assert (ids(target.claim()), usage(target)) == (["other"], (1, 1))
    target.audit()


def test_a_completion_that_is_sent_twice_in_one_exchange_gives_up_its_permit_once(q):
    jobs = [q.start("a"), q.start("b")]
    for job in jobs:
        q.write(job, acquire=[Permit("s", slots(2))])
    assert q.exchange(outcomes=[completion(jobs[0])] * 2).settled == [Verdict.OK] * 2
    assert [(state.used, state.users) for state in q.limit_states().values()] == [(1, 1)]
