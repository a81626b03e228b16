"""Every write for an attempt needs that attempt's token."""

import pytest
from msgspec.structs import replace

from dibs.core.records import Kind, Permit, Rule, Status, Verdict
from dibs.core.writes import NewStep
from tests.stores.driver import LEASE, completion, insert_params, token

EVERY_KIND_OF_WRITE = {
    "appends": [("stream", b"chunk")],
    "forget": ["kept"],
    "steps": [NewStep("new", b"v")],
    "acquire": [Permit("new", (Rule("for the step", 1),))],
}
WRITES = {
    "complete": lambda q, job: q.complete(job),
    "retry": lambda q, job: q.retry(job),
    "bury": lambda q, job: q.bury(job),
    "crash": lambda q, job: q.end(job, Kind.CRASHED, Status.RETRY_SCHEDULED, b"died"),
    "release": lambda q, job: q.release(job, hold="k", delay=10**7, forget=("kept",)),
    "unstarted": lambda q, job: q.end(job, Kind.UNSTARTED, Status.QUEUED, limits=(Rule("new", 1),)),
    "suspend": lambda q, job: q.suspend(job, "signal:go"),
    "renew": lambda q, job: q.renew(job, 999, linger=True)[0],
    "log": lambda q, job: q.log(job.id, job.token, b"line"),
    "progress": lambda q, job: q.progress(job.id, job.token, b"half"),
    "step": lambda q, job: q.save_step(job.id, job.token, "s", b"v", [insert_params("spawn")])[0],
    "old step": lambda q, job: q.save_step(job.id, job.token, "kept", b"v")[0],
    "shared write": lambda q, job: q.write(job, **EVERY_KIND_OF_WRITE).verdict,
    "continue": lambda q, job: q.end(job, Kind.CONTINUED, Status.QUEUED, payload=b"next", spec=b""),
    "watch": lambda q, job: q.store.watch(job.id, job.token, ["other"])[0],
}


def assert_all_refused(q, job, verdict=Verdict.STALE, but=None):
    before = q.store.dump(0, 10), q.limit_states(), q.counts(), q.store.logs(None, 9)
    for name, write in WRITES.items():
        if name != but:
            assert write(q, job) is verdict, name
            assert (q.store.dump(0, 10), q.limit_states(), q.counts(), q.store.logs(None, 9)) == before, name


@pytest.fixture
def other(q):
    return q.start("other")


@pytest.fixture(params=["plain", "entangled"])
def job(q, other, request):
    entangled = request.param == "entangled"
    job = q.start("a", **({"unique": "u", "limits": (Rule("k", 1),)} if entangled else {}))
    if entangled:
        q.put("child", after=("a",))
    q.save_step("a", job.token, "kept", b"v")
    return job


@pytest.mark.parametrize("write", WRITES)
def test_the_current_token_is_accepted_even_after_its_lease(q, other, clock, write):
    job = q.start("a")
    clock.advance(LEASE + 1)
    before = q.store.dump(0, 10)
    assert WRITES[write](q, job) is Verdict.OK
    assert q.store.dump(0, 10) != before


def test_no_other_string_is_accepted(q, job, other):
    for wrong in ("", "0", "*", "%", "None", token(), other.token, job.token[:-1], f"{job.token} "):
        assert_all_refused(q, replace(job, token=wrong))
    assert q.complete(job) is Verdict.OK


def test_a_replaced_worker_changes_nothing(q, job, other):
    q.renew(other, 999)
    q.tick(LEASE)
    assert_all_refused(q, job)
    fresh = q.take("a")
    assert_all_refused(q, job)
    assert q.complete(fresh, b"fresh") is Verdict.OK
    assert_all_refused(q, job)
    assert q.get("a").result == b"fresh"


@pytest.mark.parametrize("ending", ["complete", "release", "suspend"])
def test_a_token_is_spent_once_its_attempt_has_ended(q, job, ending):
    WRITES[ending](q, job)
    assert_all_refused(q, job, but=ending)
    assert_all_refused(q, replace(job, token=""))


def test_a_task_that_was_never_claimed_accepts_no_token(q, other):
    q.put("a")
    assert_all_refused(q, replace(other, id="a", token=""))
    assert_all_refused(q, replace(other, id="a"))


def test_an_unknown_task_is_missing(q, other):
    assert_all_refused(q, replace(other, id="nobody"), Verdict.MISSING)


def test_each_outcome_in_a_batch_is_judged_alone(q):
    q.put_many(3)
    a, b, c = q.claim()
    outcomes = [completion(a), completion(replace(b, token=a.token)), completion(replace(c, id="x"))]
    reply = q.exchange(outcomes=[*outcomes, completion(c)])
    assert reply.settled == [Verdict.OK, Verdict.STALE, Verdict.MISSING, Verdict.OK]
    assert q.status("t0", "t1", "t2") == [Status.COMPLETED, Status.RUNNING, Status.COMPLETED]
    assert q.tallies()["stale"] == 1
