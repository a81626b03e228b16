"""Tasks that wait for others: by `after` from the start, or by gathering as they run."""

import pytest

from dibs.core.records import SECOND, UPSTREAM, Kind, Status, Verdict
from tests.stores.driver import LEASE, ids, insert_params

FAILURES = {
    "dead letter": lambda q, job: q.bury(job),
    "cancelled": lambda q, job: q.cancel(job.id),
    "lost": lambda q, job: q.tick(LEASE),
}


def test_a_task_waits_for_all_its_parents(q, clock):
    a, b = q.start("a"), q.start("b")
    assert q.put("c", after=("b", "a")).status is Status.WAITING
    q.complete(a)
    q.complete(a)
    q.retry(b)
    assert (q.status("c"), q.get("c").open_edges) == (Status.WAITING, 1)
    clock.advance(1)
    q.complete(q.take("b"))
    assert q.get("c").run_at == clock.now
    assert q.take("c").after == ("b", "a")


def test_parents_that_have_ended_count_at_once(q):
    q.complete(q.start("done"))
    q.bury(q.start("dead"))
    assert q.put("a", after=("done",)).status is Status.QUEUED
    assert q.put("b", after=("done", "dead")).status is Status.UPSTREAM_FAILED
    assert q.put("c", after=("done", "dead"), runs_after_failure=True).status is Status.QUEUED


def test_a_dependent_keeps_its_delay(q):
    parent = q.start("parent")
    q.put("child", after=("parent",), delay=10 * SECOND)
    q.complete(parent)
    assert q.claim() == []
    q.tick(10)
    q.take("child")


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_cascades_to_all_but_those_that_run_after_failure(q, failure):
    root = q.start("root", max_attempts=1)
    q.store.enqueue(
        [
            insert_params("slow", name="slow"),
            insert_params("child", after=("slow", "root")),
            insert_params("grandchild", after=("child",)),
            insert_params("cleanup", after=("grandchild",), runs_after_failure=True),
            insert_params("patient", after=("root", "slow"), runs_after_failure=True),
        ]
    )
    FAILURES[failure](q, root)

    assert q.status("child", "grandchild") == [Status.UPSTREAM_FAILED] * 2
    assert q.status("cleanup", "patient") == [Status.QUEUED, Status.WAITING]
    assert (q.get("child").error, q.get("grandchild").error) == (UPSTREAM + b"root", UPSTREAM + b"child")
    assert (q.get("child").stopped_by, q.kinds("child")) == ("root", [Kind.UPSTREAM_FAILED])
    q.complete(q.take("slow", names={"slow": None}))
    assert q.status("child", "patient") == [Status.UPSTREAM_FAILED, Status.QUEUED]


def test_a_replay_revives_what_the_task_had_stopped_and_nothing_else(q):
    root = q.start("root")
    q.store.enqueue(
        [
            insert_params("a", after=("root",)),
            insert_params("b", after=("a",)),
            insert_params("off", after=("root",)),
        ]
    )
    q.cancel("off")
    q.bury(root)
    q.replay("root")

    assert q.status("a", "b", "off") == [Status.WAITING, Status.WAITING, Status.CANCELLED]
    assert (q.kinds("b"), q.get("b").error) == ([Kind.UPSTREAM_FAILED, Kind.REVIVED], None)
    for task_id in ("root", "a", "b"):
        q.complete(q.take(task_id))
    assert q.claim() == []


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_task_with_two_failed_parents_is_revived_by_the_second_replay(q, order):
    a, b = q.start("a"), q.start("b")
    q.put("c", after=("a", "b"))
    q.bury(a)
    q.bury(b)
    q.replay(order[0])
    assert q.status("c") is Status.UPSTREAM_FAILED
    q.replay(order[1])
    assert (q.status("c"), q.get("c").open_edges) == (Status.WAITING, 2)


def test_a_diamond_fails_and_revives_as_a_whole(q):
    root = q.start("root")
    sides = q.put_many(2, after=("root",))
    q.put("join", after=tuple(sides))
    q.bury(root)
    assert q.kinds("join") == [Kind.UPSTREAM_FAILED]
    q.replay("root")
    assert q.counts() == {"queued": 1, "waiting": 3}


def test_a_revival_does_not_take_a_unique_string_from_its_holder(q):
    root = q.start("root")
    q.put("child", after=("root",), unique="u")
    q.bury(root)
    q.put("successor", unique="u")
    assert q.replay("root") is Verdict.OK
    assert (q.status("child"), q.kinds("child")[-1]) == (Status.UPSTREAM_FAILED, Kind.NOT_REVIVED)


def test_a_task_that_runs_after_failure_waits_again_for_a_replayed_parent(q):
    a, b = q.start("a"), q.start("b")
    q.put("c", after=("a", "b"), runs_after_failure=True)
    q.bury(a)
    q.replay("a")
    q.complete(b)
    assert q.status("c") is Status.WAITING
    q.complete(q.take("a"))
    q.take("c")


def test_a_gatherer_resumes_when_all_have_ended_well_or_not(q):
    job, a, b = q.start("job"), q.start("a"), q.start("b")
    q.store.watch("job", job.token, ["a", "a"])
    q.gather(job, "a", "b")
    q.bury(a)
    assert q.status("job") is Status.WAITING
    q.complete(b)
    resumed = q.take("job")
    assert (resumed.attempt, resumed.after) == (1, ())


def test_a_parent_that_ends_before_the_gatherer_suspends_is_not_missed(q):
    job, a = q.start("job"), q.start("a")
    q.store.watch("job", job.token, ["a"])
    q.complete(a)
    assert q.status("job") is Status.RUNNING
    q.suspend(job, "gather")
    q.take("job")


def test_gathering_an_after_parent_leaves_it_one(q):
    q.complete(q.start("parent"))
    job = q.start("job", after=("parent",))
    q.gather(job, "parent")
    q.bury(q.take("job"))
    assert q.store.dump(0, 9)[1].gathered == []


def test_gathered_results_are_kept_until_the_gatherer_completes(q):
    job = q.start("job")
    q.complete(q.start("a"))
    q.gather(job, "a")
    assert (q.delete("a"), q.replay("a")) == (Verdict.NEEDED, Verdict.NEEDED)
    q.complete(q.take("job"))
    assert q.delete("a") is Verdict.OK


def test_a_gather_that_cannot_end_is_refused_whole(q):
    job, other = q.start("job"), q.start("other")
    q.store.enqueue(
        [
            insert_params("fine"),
            insert_params("child", after=("job",)),
            insert_params("grandchild", after=("child",)),
        ]
    )
    q.gather(other, "grandchild")
    before = q.store.dump(0, 9)

    for culprit in ("job", "child", "grandchild", "other"):
        assert q.store.watch("job", job.token, ["fine", culprit]) == (Verdict.CYCLE, culprit)
    assert q.store.watch("job", job.token, ["fine", "nobody"]) == (Verdict.PARENT_GONE, "nobody")
    assert q.store.dump(0, 9) == before


@pytest.mark.parametrize("blamed", ["a", None])
def test_a_gatherer_is_revived_with_the_task_it_died_of(q, blamed):
    job = q.start("job")
    q.save_step("job", job.token, "spawn", b"v", [insert_params("a")])
    q.gather(job, "a")
    q.bury(q.take("a"))
    q.bury(q.take("job"), stopped_by=blamed)
    assert q.status("job") is Status.DEAD_LETTER
    q.replay("a")
    assert q.status("job") is (Status.WAITING if blamed else Status.DEAD_LETTER)
    q.complete(q.take("a"))
    assert (ids(q.claim()), q.steps("job")) == (["job"] if blamed else [], {"spawn": b"v"})


def test_a_replay_that_overtakes_the_gatherers_death_still_revives_it(q):
    job = q.start("job")
    q.bury(q.start("a"))
    q.store.watch("job", job.token, ["a"])
    q.replay("a")
    assert q.bury(job, stopped_by="a") is Verdict.OK
    assert q.status("job") is Status.WAITING


def test_a_fresh_replay_forgets_what_was_gathered(q):
    job = q.start("job")
    q.start("a")
    q.gather(job, "a")
    q.cancel("job")
    q.replay("job")
    assert q.status("job") is Status.WAITING
    q.cancel("job")
    q.replay("job", fresh=True)
    assert q.status("job") is Status.QUEUED
