"""A call whose reply was lost is sent again, and has no second effect."""

import pytest
from msgspec.structs import replace

from dibs.core.exchange import Outcome
from dibs.core.records import RESEND_WINDOW, SECOND, Action, Change, Kind, Rule, Status, Verdict
from tests.stores.driver import LEASE, claim_request, completion, ids

ENDINGS = [
    (Kind.COMPLETED, Status.COMPLETED),
    (Kind.FAILED, Status.RETRY_SCHEDULED),
    (Kind.FAILED, Status.DEAD_LETTER),
    (Kind.CRASHED, Status.RETRY_SCHEDULED),
    (Kind.RELEASED, Status.QUEUED),
    (Kind.UNSTARTED, Status.QUEUED),
    (Kind.SUSPENDED, Status.WAITING),
]


@pytest.mark.parametrize("flagged", [True, False], ids=["resend", "late original"])
def test_a_repeated_claim_gets_the_same_tasks_renewed(q, clock, flagged):
    q.put_many(4)
    asked = claim_request(2, full=True, names={"job": 5})
    first = q.exchange(claim_request=asked)
    clock.advance(10)
    again = q.exchange(claim_request=replace(asked, repeat=flagged))

    assert again.jobs == first.jobs
    assert [task.wake_at for task in again.records] == [clock.now + LEASE * SECOND] * 2
    assert q.counts() == {"running": 2, "queued": 2}
    assert q.tallies()["started"] == 2


def test_a_repeated_claim_leaves_out_what_it_no_longer_holds(q):
    q.put_many(5)
    asked = claim_request(4)
    a, b, c, _ = jobs = q.exchange(claim_request=asked).jobs
    q.complete(a)
    q.cancel(b.id)
    q.release(c)
    q.take(c.id)
    assert q.exchange(claim_request=replace(asked, repeat=True)).jobs == jobs[3:]
    assert q.status("t4") is Status.QUEUED


def test_a_repeated_claim_takes_nothing_with_its_spare_tokens(q):
    q.put("a")
    asked = claim_request(3)
    q.exchange(claim_request=asked)
    q.put("b")
    assert ids(q.exchange(claim_request=replace(asked, repeat=True)).jobs) == ["a"]


def test_a_claim_from_an_earlier_turn_gets_nothing(q):
    q.put_many(4)
    early = claim_request(requester="s", turn=9)
    assert ids(q.claim(1, requester="s", turn=10)) == ["t0"]
    assert q.exchange(claim_request=early).jobs == []
    assert ids(q.claim(1, requester="s", turn=11)) == ["t1"]
    assert ids(q.claim(1, requester="other", turn=1)) == ["t2"]


def test_an_original_that_arrives_after_its_empty_resend_gets_nothing(q):
    asked = claim_request()
    assert q.exchange(claim_request=replace(asked, repeat=True)).jobs == []
    q.put("a")
    q.tick(RESEND_WINDOW / SECOND - 1)
    assert q.exchange(claim_request=asked).jobs == []


def test_a_resend_whose_original_never_arrived_claims(q):
    q.put("a")
    assert ids(q.claim(repeat=True)) == ["a"]


def test_a_whole_exchange_can_be_repeated(q):
    q.put_many(3, limits=(Rule("k", 1),))
    request = {
        "outcomes": [completion(q.take("t0"))],
        "claim_request": claim_request(2),
        "maintenance": True,
        "recover": True,
    }
    first = q.exchange(**request)
    before = q.store.dump(0, 9), q.limit_states(), q.tallies()
    again = q.exchange(**request)
    assert (again.settled, again.jobs) == ([Verdict.OK], first.jobs)
    assert (q.store.dump(0, 9), q.limit_states(), q.tallies()) == before


@pytest.mark.parametrize(("kind", "status"), ENDINGS)
def test_a_repeated_outcome_is_ok_whatever_has_happened_since(q, kind, status):
    job = q.start("a", limits=(Rule("k", 1),))
    outcome = Outcome("a", job.token, kind, status, b"first")

    def assert_harmless():
        before = q.store.dump(0, 9), q.limit_states(), q.tallies()
        assert q.send(replace(outcome, data=b"second")) is Verdict.OK
        assert (q.store.dump(0, 9), q.limit_states(), q.tallies()) == before

    assert q.send(outcome) is Verdict.OK
    assert_harmless()
    if status.final:
        q.replay("a")
        assert_harmless()
    later = q.take("a")
    assert_harmless()
    q.complete(later)
    assert_harmless()
    assert q.delete("a") is Verdict.OK
    q.tick(RESEND_WINDOW / SECOND - 1)
    assert_harmless()
    assert q.complete(later) is Verdict.OK
    assert q.bury(later) is Verdict.MISSING
    q.start("a", origin=1)
    assert_harmless()


def test_a_resent_change_gets_its_first_verdicts(q):
    q.bury(q.start("a"))
    replay = Change("request", Action.REPLAY, ["a", "later", "a"])
    first = q.store.change(replay)
    assert first == [Verdict.OK, Verdict.MISSING, Verdict.WRONG_STATE]
    q.bury(q.take("a"))
    q.bury(q.start("later"))
    q.tick(RESEND_WINDOW / SECOND - 1)
    assert q.store.change(replay) == first
    assert q.counts() == {"dead_letter": 2}


def test_a_resent_cancellation_spares_the_replayed_task(q):
    q.put("a")
    cancel = Change("request", Action.CANCEL, ["a"])
    q.store.change(cancel)
    q.replay("a")
    assert q.store.change(cancel) == [Verdict.OK]
    assert q.status("a") is Status.QUEUED
