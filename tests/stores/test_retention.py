"""Tasks that expire before they start, and tasks that are deleted after they end."""

import pytest

from dibs.core.records import (
    BATCH_SIZE,
    DAY,
    EXPIRED,
    KEEP_COMPLETED,
    KEEP_FAILED,
    SECOND,
    Kind,
    Rule,
    Status,
    Verdict,
)
from tests.stores.driver import claim_request, ids


def test_expiry_counts_from_the_due_time(q, clock):
    q.put("a", delay=10 * SECOND, expires=5 * SECOND)
    q.tick(14.999999)
    assert q.status("a") is Status.QUEUED
    assert q.exchange(maintenance=True).next_at <= clock.now + 1
    q.tick(0.000001)
    assert (q.status("a"), q.get("a").error, q.kinds("a")) == (Status.CANCELLED, EXPIRED, [Kind.EXPIRED])


@pytest.mark.parametrize("limits", [None, (Rule("k", 1),)])
def test_an_expired_task_is_never_claimed_even_without_maintenance(q, clock, limits):
    q.put("late", expires=SECOND, limits=limits)
    q.put("next", limits=limits)
    clock.advance(1)
    assert ids(q.exchange(claim_request=claim_request()).jobs) == ["next"]


def test_a_claim_gets_past_any_number_of_expired_tasks(q, clock):
    q.put_many(BATCH_SIZE + 50, expires=SECOND)
    q.put("good")
    clock.advance(1)
    for _ in range(5):
        reply = q.exchange(claim_request=claim_request(10))
        if reply.jobs:
            break
        assert reply.more
    assert ids(reply.jobs) == ["good"]


def test_tasks_expire_behind_a_limit_a_pause_or_a_cancelled_lease(q):
    q.start("holder", limits=(Rule("k", 1),), unique="u")
    q.cancel("holder")
    q.store.pause("", "paused", True)
    q.put("limited", limits=(Rule("k", 1),), expires=SECOND)
    q.put("paused", name="paused", expires=SECOND)
    q.put("parked", unique="u", expires=SECOND)
    q.put("child", after=("parked",))
    q.tick(1)
    assert q.counts() == {"cancelled": 4, "upstream_failed": 1}


def test_a_dependent_is_due_only_once_its_parents_end(q):
    parent = q.start("parent")
    q.put("child", after=("parent",), expires=5 * SECOND)
    q.tick(20)
    q.complete(parent)
    q.tick(4)
    q.take("child")


@pytest.mark.parametrize(("kind", "status"), [(Kind.RELEASED, "queued"), (Kind.UNSTARTED, "cancelled")])
def test_a_task_that_has_started_no_longer_expires(q, kind, status):
    job = q.start("a", expires=SECOND)
    q.tick(5)
    assert q.end(job, kind, Status.QUEUED) is Verdict.OK
    q.tick(5)
    assert q.status("a") == status


@pytest.mark.parametrize(
    ("ending", "keep", "kept"),
    [("complete", None, KEEP_COMPLETED), ("bury", None, KEEP_FAILED), ("complete", 5, 5), ("bury", 5, 5)],
)
def test_a_final_task_is_kept_for_its_time(q, clock, ending, keep, kept):
    job = q.start("a", keep=keep)
    clock.advance(9)
    getattr(q, ending)(job)
    clock.now += kept - 1
    q.tick()
    assert q.get("a") is not None
    assert q.exchange(maintenance=True).next_at <= clock.now + 1
    q.tick(0.000001)
    assert (q.get("a"), q.store.detail("a"), q.counts()) == (None, None, {})


def test_deletion_takes_history_and_steps_along(q):
    job = q.start("a")
    q.save_step("a", job.token, "s", b"v")
    q.log("a", None, b"line")
    q.bury(job)
    q.delete("a")
    q.put("a", origin=1)
    assert (q.kinds("a"), q.steps("a"), q.get("a").error) == ([], {}, None)


def test_only_final_tasks_that_match_are_deleted(q, clock):
    job = q.start("a")
    assert q.delete("a") is Verdict.WRONG_STATE
    q.complete(job)
    clock.advance(10)
    assert q.delete("a", older_than=10 * SECOND + 1) is Verdict.SKIPPED
    assert q.delete("a", status=Status.DEAD_LETTER) is Verdict.SKIPPED
    assert q.delete("a", status=Status.COMPLETED, older_than=10 * SECOND) is Verdict.OK
    assert q.delete("a") is Verdict.MISSING


@pytest.mark.parametrize("way_out", ["completes", "is deleted"])
def test_a_result_is_kept_while_a_dependent_may_need_it(q, way_out):
    parent = q.start("parent", keep=0)
    q.put("child", after=("parent",), keep=99 * DAY)
    q.complete(parent, b"needed")
    q.tick(86_400)
    q.bury(q.take("child"))
    q.tick(86_400)
    assert (q.delete("parent"), q.get("parent").result) == (Verdict.NEEDED, b"needed")

    if way_out == "completes":
        q.replay("child")
        q.complete(q.take("child"))
    else:
        q.delete("child")
    q.tick(3600)
    assert q.get("parent") is None


def test_many_tasks_are_deleted_in_bounded_steps(q, clock):
    total = 2 * BATCH_SIZE + 100
    q.bury(q.start("dead"))
    q.put_many(total, after=("dead",), keep=SECOND)
    clock.advance(1)
    reply = q.exchange(maintenance=True)
    assert 0 < q.counts()["upstream_failed"] < total
    assert reply.next_at <= reply.now
    q.tick()
    assert q.counts() == {"dead_letter": 1}
