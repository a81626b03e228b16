import pytest

from dibs.core.exchange import Renewal
from dibs.core.records import BATCH_SIZE, DEFAULT_MAX_ATTEMPTS, LOST, SECOND, Kind, Status, Verdict
from tests.stores.driver import LEASE, claim_request, completion, ids


def test_a_task_is_taken_back_when_its_lease_ends_and_no_sooner(q, clock):
    job = q.start("a")
    expiry = clock.now + LEASE * SECOND
    clock.now = expiry - 1
    reply = q.exchange(recover=True, maintenance=True, claim_request=claim_request())
    assert reply.jobs == []
    assert reply.next_at <= expiry
    clock.now = expiry
    (again,) = q.exchange(recover=True, claim_request=claim_request()).jobs

    assert (again.attempt, q.get("a").error) == (2, LOST)
    assert again.fence > job.fence
    (entry,) = q.store.detail("a").entries
    assert (entry.kind, entry.attempt, entry.worker) == (Kind.LOST, 1, "w")
    assert q.tallies()["recovered"] == 1


def test_the_reply_names_the_running_tasks_that_were_recovered(q, clock):
    q.start("retried")
    q.start("spent", max_attempts=1)
    q.cancel(q.start("cancelled").id)
    assert q.exchange(recover=True).recovered == []
    clock.advance(LEASE)
    assert sorted(q.exchange(recover=True).recovered) == ["retried", "spent"]
    assert q.exchange(recover=True).recovered == []


def test_only_an_exchange_that_asks_recovers(q, clock):
    q.start("a")
    clock.advance(LEASE + 1)
    reply = q.exchange(maintenance=True, claim_request=claim_request())
    assert (reply.jobs, q.status("a")) == ([], Status.RUNNING)
    assert reply.next_at <= reply.now


@pytest.mark.parametrize(
    ("own", "stamp", "runs"), [(1, 5, 1), (None, 1, 1), (None, None, DEFAULT_MAX_ATTEMPTS)]
)
def test_recovery_stops_at_max_attempts_with_no_handler_at_hand(q, own, stamp, runs):
    q.put("a", max_attempts=own)
    for _ in range(runs):
        q.take("a", names={"job": stamp})
        q.tick(LEASE)
    task = q.get("a")
    assert (task.status, task.error, task.attempts) == (Status.DEAD_LETTER, LOST, runs)


def test_a_recovered_task_keeps_its_turn(q, clock):
    q.start("a")
    clock.advance(1)
    q.put("b")
    q.tick(LEASE)
    assert q.status("a") is Status.RETRY_SCHEDULED
    assert ids(q.claim()) == ["a", "b"]


def test_renewal_keeps_a_task_for_many_leases(q, clock):
    job = q.start("a")
    for _ in range(4):
        q.tick(LEASE - 1)
        assert q.renew(job) == (Verdict.OK, clock.now + LEASE * SECOND)
    assert q.complete(job) is Verdict.OK


def test_a_renewal_of_another_length_holds_for_that_once(q, clock):
    job = q.start("a")
    assert q.renew(job, 100) == (Verdict.OK, clock.now + 100 * SECOND)
    assert q.renew(job) == (Verdict.OK, clock.now + LEASE * SECOND)
    assert q.renew(job, 2) == (Verdict.OK, clock.now + 2 * SECOND)
    q.tick(2)
    assert q.renew(job) == (Verdict.STALE, 0)


def test_late_outcomes_and_renewals_come_before_recovery(q, clock):
    a, b = q.start("a"), q.start("b")
    clock.advance(LEASE + 1)
    q.exchange(outcomes=[completion(a)], renewals=[Renewal("b", b.token)], recover=True)
    assert q.status("a", "b") == [Status.COMPLETED, Status.RUNNING]


def test_many_leases_are_recovered_in_bounded_steps(q, clock):
    total = len(q.put_many(2 * BATCH_SIZE + 100))
    assert len(q.claim(total)) == total
    clock.advance(LEASE)
    reply = q.exchange(recover=True, maintenance=True)
    assert 0 < q.counts()["running"] < total
    assert reply.next_at <= reply.now
    q.tick()
    assert q.counts() == {"retry_scheduled": total}
