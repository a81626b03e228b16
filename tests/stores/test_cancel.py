"""Cancellation, and the cancelled lease that a running task leaves."""

import pytest

from dibs.core.records import SECOND, Kind, Place, Rule, Status, Verdict
from tests.stores.driver import LEASE, ids, insert_params

ONE = (Rule("k", 1),)


def test_a_task_can_be_cancelled_wherever_it_waits(q, clock):
    q.suspend(q.start("signal"), "signal:go", delay=SECOND)
    q.retry(q.start("retry"), 1)
    q.store.enqueue(
        [
            insert_params("ready"),
            insert_params("timer", delay=SECOND),
            insert_params("edge", after=("ready",)),
        ]
    )
    q.put_many(2, "limited", limits=ONE)

    for task in q.everything():
        assert q.cancel(task.id, error=b"why") is Verdict.OK
        task = q.get(task.id)
        assert (task.status, task.error, task.finished_at) == (Status.CANCELLED, b"why", clock.now)
        assert q.kinds(task.id)[-1] is Kind.CANCELLED
    q.tick(5)
    assert (q.claim(), q.counts(), q.limit_states()) == ([], {"cancelled": 7}, {})


def test_a_final_task_cannot_be_cancelled(q):
    q.complete(q.start("a"))
    assert (q.cancel("a"), q.cancel("nobody")) == (Verdict.WRONG_STATE, Verdict.MISSING)
    assert q.status("a") is Status.COMPLETED


def test_a_change_skips_a_task_that_has_left_the_status_asked_for(q):
    q.start("a")
    assert q.cancel("a", status=Status.QUEUED) is Verdict.SKIPPED
    assert q.cancel("a", status=Status.RUNNING) is Verdict.OK


def test_the_holder_of_a_cancelled_task_is_told_and_can_write_nothing(q):
    job = q.start("a")
    cancels = q.exchange().cancels
    q.cancel("a")
    before = q.store.dump(0, 9)

    assert q.exchange().cancels > cancels
    assert q.renew(job) == (Verdict.CANCELLED, 0)
    assert q.progress("a", job.token, b"p") is Verdict.CANCELLED
    assert q.log("a", job.token, b"l") is Verdict.CANCELLED
    assert q.save_step("a", job.token, "s", b"v", [insert_params("b")]) == (Verdict.CANCELLED, None)
    assert q.complete(job) is Verdict.CANCELLED
    assert q.complete(job) in (Verdict.CANCELLED, Verdict.STALE)
    assert q.store.dump(0, 9) == before


@pytest.fixture(params=["outcome", "lease"])
def end_lease(q, request):
    """Ends a cancelled lease, in each of the two ways."""
    return (lambda job: q.release(job)) if request.param == "outcome" else (lambda _: q.tick(LEASE))


def test_a_cancelled_lease_keeps_its_slot(q, end_lease):
    job = q.start("a", limits=ONE)
    q.put("b", limits=ONE)
    q.cancel("a")
    assert (q.claim(), q.limit_states()["k"].used) == ([], 1)
    end_lease(job)
    q.release(job)
    q.take("b")
    assert q.limit_states()["k"].used == 1


def test_a_replay_waits_for_its_cancelled_lease(q, end_lease):
    job = q.start("a")
    q.cancel("a")
    assert q.replay("a") is Verdict.OK
    assert (q.claim(), q.status("a"), q.get("a").place) == ([], Status.QUEUED, Place.PARKED)
    end_lease(job)
    assert q.take("a").attempt == 1


@pytest.mark.parametrize("delay", [0, SECOND])
def test_a_unique_successor_waits_for_the_cancelled_lease(q, end_lease, delay):
    job = q.start("a", unique="u")
    q.cancel("a")
    assert q.put("b", unique="u", delay=delay) is None
    q.tick(1)
    assert q.claim() == []
    end_lease(job)
    assert ids(q.claim()) == ["b"]


def test_a_parked_task_that_is_cancelled_stays_so(q, end_lease):
    job = q.start("a")
    q.cancel("a")
    q.replay("a")
    q.cancel("a")
    end_lease(job)
    assert (q.claim(), q.status("a")) == ([], Status.CANCELLED)


def test_only_its_own_token_ends_a_cancelled_lease(q):
    stale = q.start("a", limits=ONE)
    q.tick(LEASE)
    q.take("a")
    q.cancel("a")
    assert q.complete(stale) is Verdict.STALE
    assert q.limit_states()["k"].used == 1


@pytest.mark.parametrize("linger", [True, False])
def test_a_cancelled_lease_is_renewed_only_while_its_code_lingers(q, clock, linger):
    job = q.start("a", limits=ONE)
    q.put("b", limits=ONE)
    q.cancel("a")
    q.tick(LEASE - 1)
    assert q.renew(job, linger=linger) == (Verdict.CANCELLED, clock.now + LEASE * SECOND if linger else 0)
    q.tick(1)
    assert ids(q.claim()) == ([] if linger else ["b"])


def test_a_task_outlives_its_cancelled_lease(q, end_lease):
    job = q.start("a", keep=0)
    q.cancel("a")
    q.tick(1)
    assert q.delete("a") is Verdict.NEEDED
    end_lease(job)
    q.tick(3600)
    assert q.get("a") is None
