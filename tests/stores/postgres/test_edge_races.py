"""No edge is lost, however the calls on its parent and its child overlap."""

import pytest

from dibs.core.exchange import Outcome
from dibs.core.records import Action, Change, Kind, Status, Verdict
from tests.stores.driver import completion, ids, insert_params, token

pytestmark = pytest.mark.stores("postgres")


def changing(action, task_id):
    return {"operation": "change", "change": Change(token(), action, [task_id])}


def watching(job, *parents):
    return {"operation": "watch", "task_id": job.id, "token": job.token, "parents": parents}


@pytest.mark.parametrize("joined", [False, True])
def test_an_edge_sees_a_parent_that_was_completing(q, uncommitted, connection, joined):
    completing = uncommitted(outcomes=[completion(q.start("parent"))])
    q.store.enqueue([insert_params("child", after=("parent",))], connection if joined else None)
    connection.commit()
    assert q.claim() == []
    completing.commit()
    assert ids(q.claim()) == ["child"]


def test_a_completion_sees_an_edge_that_was_being_added(q, uncommitted, overlap):
    job = q.start("parent")
    overlap(uncommitted(insert_params("child", after=("parent",))), q.complete, job)
    assert q.status("child") is Status.QUEUED


def test_a_gather_sees_a_task_that_was_completing(q, uncommitted):
    job = q.start("job")
    completing = uncommitted(outcomes=[completion(q.start("child"))])
    q.gather(job, "child")
    completing.commit()
    assert ids(q.claim()) == ["job"]


def test_a_replayed_child_does_not_wait_for_a_busy_parent_but_looks_at_it_again(q, holding):
    job = q.start("parent")
    q.put("child", after=("parent",))
    q.cancel("child")
    logging = holding("parent")
    assert q.replay("child") is Verdict.OK
    assert q.exchange().more
    logging.commit()
    q.complete(job)
    assert ids(q.claim()) == ["child"]


def test_a_child_does_not_run_on_a_result_that_was_being_replayed_away(q, uncommitted, overlap):
    q.complete(q.start("parent"))
    overlap(uncommitted(**changing(Action.REPLAY, "parent")), q.put, "child", after=("parent",))
    assert ids(q.claim()) == ["parent"]


def test_a_result_is_not_replayed_away_from_a_child_that_was_being_added(q, uncommitted, overlap):
    q.complete(q.start("parent"))
    assert (
        overlap(uncommitted(insert_params("child", after=("parent",))), q.replay, "parent") is Verdict.NEEDED
    )


def test_two_parents_that_finish_at_once_release_their_child_and_neither_waits(q, uncommitted):
    one, other = q.start("one"), q.start("other")
    q.put("child", after=("one", "other"))
    first = uncommitted(outcomes=[completion(one)])
    assert q.exchange(outcomes=[completion(other)]).more
    first.commit()
    assert (ids(q.claim()), q.get("child").open_edges, q.exchange().more) == (["child"], 0, False)


def test_a_suspension_sees_the_last_edge_that_was_being_settled(q, uncommitted, overlap):
    job, child = q.start("job"), q.start("child")
    q.store.watch("job", job.token, ["child"])
    overlap(uncommitted(outcomes=[completion(child)]), q.suspend, job, "gather")
    assert ids(q.claim()) == ["job"]


def test_an_edge_reaches_a_task_that_was_being_suspended(q, uncommitted):
    job, child = q.start("job"), q.start("child")
    q.store.watch("job", job.token, ["child"])
    suspending = uncommitted(
        outcomes=[Outcome("job", job.token, Kind.SUSPENDED, Status.WAITING, awaits="gather")]
    )
    q.complete(child)
    suspending.commit()
    assert ids(q.claim()) == ["job"]


def test_a_replay_undoes_a_failure_that_was_being_passed_on(q, uncommitted, holding, overlap):
    job = q.start("parent")
    q.put("child", after=("parent",))
    logging = holding("child")
    q.bury(job)
    logging.commit()
    assert overlap(uncommitted(), q.replay, "parent") is Verdict.OK
    assert (q.status("child"), q.kinds("child")[-1]) == (Status.WAITING, Kind.REVIVED)


def test_a_dead_letter_is_revived_by_a_replay_that_was_being_written(q, uncommitted, overlap):
    job = q.start("job")
    q.bury(q.start("child"))
    q.store.watch("job", job.token, ["child"])
    overlap(uncommitted(**changing(Action.REPLAY, "child")), q.bury, job, stopped_by="child")
    assert q.status("job") is Status.WAITING


def test_a_gather_sees_a_task_that_was_being_deleted(q, uncommitted, overlap):
    job = q.start("job")
    q.complete(q.start("child"))
    deleting = uncommitted(**changing(Action.DELETE, "child"))
    assert overlap(deleting, q.store.watch, "job", job.token, ["child"]) == (Verdict.PARENT_GONE, "child")


def test_retention_spares_a_task_that_was_being_gathered(q, uncommitted, clock):
    job = q.start("job")
    q.complete(q.start("child", keep=1))
    gathering = uncommitted(**watching(job, "child"))
    clock.advance(1)
    q.exchange(maintenance=True)
    gathering.commit()
    q.tick()
    assert q.status("child") is Status.COMPLETED


def test_two_tasks_cannot_gather_each_other_at_once(q, uncommitted, overlap):
    one, other = q.start("one"), q.start("other")
    first = uncommitted(**watching(one, "other"))
    assert overlap(first, q.store.watch, "other", other.token, ["one"]) == (Verdict.CYCLE, "one")


def test_two_gathers_cannot_close_a_longer_cycle_at_once(q, uncommitted, overlap):
    one, other = q.start("one"), q.start("other")
    q.put("after one", after=("one",))
    q.put("after other", after=("other",))
    first = uncommitted(**watching(one, "after other"))
    assert overlap(first, q.store.watch, "other", other.token, ["after one"]) == (Verdict.CYCLE, "after one")
