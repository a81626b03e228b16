import pytest

from dibs.core.records import SECOND, Kind, Status, Verdict
from tests.stores.driver import ids


def test_a_replay_starts_the_task_over(q, clock):
    job = q.start("a", priority=3)
    q.progress("a", job.token, b"half")
    q.bury(job)
    clock.advance(5)
    assert q.replay("a") is Verdict.OK

    task = q.get("a")
    assert (task.status, task.attempts, task.claims, task.priority) == (Status.QUEUED, 0, 0, 3)
    assert (task.run_at, task.replayed) == (clock.now, True)
    assert {task.error, task.result, task.progress, task.finished_at, task.started_at, task.token} == {None}
    assert q.kinds("a") == [Kind.FAILED, Kind.REPLAYED]
    assert q.take("a").fence > job.fence


def test_a_replayed_completion_moves_to_the_history(q):
    q.complete(q.start("a"))
    q.replay("a")
    assert (q.kinds("a"), q.get("a").result) == ([Kind.COMPLETED, Kind.REPLAYED], None)


def test_a_replay_is_due_now_and_is_no_longer_up_for_deletion(q):
    q.put("a", delay=3600 * SECOND, keep=SECOND)
    q.cancel("a")
    q.replay("a")
    q.tick(5)
    assert ids(q.claim()) == ["a"]


@pytest.mark.parametrize(
    ("ending", "fresh", "kept"), [("bury", False, True), ("bury", True, False), ("complete", False, False)]
)
def test_steps_survive_a_replay_unless_it_is_fresh_or_the_task_completed(q, ending, fresh, kept):
    job = q.start("a")
    q.save_step("a", job.token, "s", b"v")
    getattr(q, ending)(job)
    q.replay("a", fresh)
    assert q.steps("a") == ({"s": b"v"} if kept else {})


def test_only_a_final_task_can_be_replayed(q):
    q.start("a")
    q.put("b")
    assert (q.replay("a"), q.replay("b")) == (Verdict.WRONG_STATE, Verdict.WRONG_STATE)
    assert q.replay("nobody") is Verdict.MISSING


def test_a_replay_needs_its_unique_string_back(q):
    job = q.start("a", unique="u")
    q.save_step("a", job.token, "s", b"v")
    q.complete(job)
    successor = q.start("b", unique="u")
    before = q.store.dump(0, 9)
    assert q.replay("a") is Verdict.UNIQUE_TAKEN
    assert q.store.dump(0, 9) == before
    q.complete(successor)
    assert q.replay("a") is Verdict.OK
    assert q.put("c", unique="u").id == "a"


def test_a_result_that_an_unfinished_task_needs_is_not_replayed(q):
    q.complete(q.start("parent"))
    child = q.start("child", after=("parent",))
    assert q.replay("parent") is Verdict.NEEDED
    q.bury(child)
    assert (q.replay("parent"), q.replay("child")) == (Verdict.OK, Verdict.OK)
    assert q.status("child") is Status.WAITING
    q.complete(q.take("parent"))
    q.take("child")


def test_a_task_is_not_replayed_without_its_parents(q):
    q.complete(q.start("gone"))
    q.complete(q.start("orphan", after=("gone",)))
    q.delete("gone")
    q.bury(q.start("dead"))
    q.put("skipped", after=("dead",))
    q.complete(q.start("runs_after_failure", after=("dead",), runs_after_failure=True))

    assert q.replay("orphan") is Verdict.PARENT_GONE
    assert q.replay("skipped") is Verdict.PARENT_FAILED
    assert q.replay("runs_after_failure") is Verdict.OK
