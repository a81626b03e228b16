"""What an exchange does about large payloads, late replies and a clock that steps."""

import pytest
from msgspec.structs import replace

from dibs.core.records import SECOND, Rule, Status, Verdict
from tests.stores.driver import LEASE, claim_request, ids

LARGE = b'"' + b"x" * 99_998 + b'"'


@pytest.mark.parametrize("options", [{}, {"limits": (Rule("k", 50),)}, {"expires": 60 * SECOND}])
@pytest.mark.parametrize("full", [False, True])
def test_a_claim_stops_once_it_reaches_its_bytes(q, options, full):
    stored = q.put_many(7, payload=LARGE, **options)
    claims = [q.claim(20, max_bytes=size, full=full) for size in (250_000, 1, 10**6)]
    assert [ids(jobs) for jobs in claims] == [stored[:3], stored[3:4], stored[4:]]
    assert {job.payload for jobs in claims for job in jobs} == {LARGE}


def test_a_resent_claim_is_bounded_too_and_strands_nothing(q):
    stored = q.put_many(7, payload=LARGE)
    asked = claim_request(20, max_bytes=250_000)
    q.exchange(claim_request=asked)
    assert ids(q.exchange(claim_request=replace(asked, repeat=True, names={})).jobs) == stored[:3]
    assert [(job.id, job.attempt) for job in q.claim()] == [(task_id, 1) for task_id in stored[3:]]


def test_a_claim_is_renewed_by_its_request_alone(q, clock):
    q.put_many(2)
    asked = claim_request(1)
    q.exchange(undelivered=asked)
    assert q.status("t0") is Status.QUEUED
    q.exchange(claim_request=asked)
    clock.advance(LEASE - 1)
    assert q.exchange(undelivered=asked).jobs == []
    q.tick(LEASE - 1)
    q.exchange(undelivered=replace(asked, tokens=["0" * 32]))
    assert q.status("t0", "t1") == [Status.RUNNING, Status.QUEUED]
    q.tick(1)
    assert q.status("t0") is Status.RETRY_SCHEDULED


@pytest.mark.stores("memory", "sqlite")
def test_maintenance_on_sqlite_rewrites_few_large_rows_at_a_time(q):
    q.put_many(12, payload=LARGE * 10, delay=SECOND)
    assert q.tick(1) == 3


def test_nothing_is_recovered_later_than_the_caller_expected(q, clock):
    q.start("a")
    clock.advance(LEASE)
    q.exchange(recover=True, recover_until=clock.now - 1)
    assert q.status("a") is Status.RUNNING
    q.exchange(recover=True, recover_until=clock.now)
    assert q.status("a") is Status.RETRY_SCHEDULED


def test_a_rewound_limit_keeps_its_tokens_and_what_was_left_of_its_hold(q, clock):
    q.put_many(4, limits=(Rule("k", 0, 1, SECOND, 1),))
    q.release(q.take("t0"), hold="k", delay=5 * SECOND)
    clock.advance(-3_600)
    for _ in range(2):
        q.exchange(rewind=["k", "unknown"])
    q.tick(4.9)
    assert q.claim() == []
    q.tick(0.1)
    assert (ids(q.claim()), q.claim()) == (["t1"], [])
    q.tick(1)
    assert ids(q.claim()) == ["t2"]
    clock.advance(3_600)


def test_a_task_given_back_after_a_step_back_is_due_at_once(q, clock):
    job = q.start("a")
    clock.advance(-3_600)
    q.exchange(rewind=[])
    assert q.release(job) is Verdict.OK
    assert ids(q.claim()) == ["a"]
