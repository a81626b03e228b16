"""No message, wake or descendant is lost, however calls and callers' transactions overlap."""

import pytest

from dibs.core.exchange import Outcome
from dibs.core.records import BATCH_SIZE, Action, Change, Kind, Status, Verdict, Wait
from dibs.core.writes import KEEP_EMPTY_CHANNEL, Write, WriteBatch
from tests.stores.driver import claim_request, ids, insert_params, message, token

pytestmark = pytest.mark.stores("postgres")


def publishing(*values):
    return {"operation": "publish", "messages": [message("c", value) for value in values]}


def changing(action, task_id, **fields):
    return {"operation": "change", "change": Change(token(), action, [task_id], **fields)}


def suspending(job, **things):
    return {"outcomes": [Outcome(job.id, job.token, Kind.SUSPENDED, Status.WAITING, wait=Wait(**things))]}


def test_a_suspension_sees_a_message_that_was_being_published(q, uncommitted, overlap):
    job = q.start("reader")
    overlap(uncommitted(**publishing(b"1")), q.wait_for, job, channels={"c": 0})
    assert q.status("reader") is Status.QUEUED


def test_a_message_wakes_a_task_that_was_being_suspended(q, uncommitted, overlap):
    overlap(uncommitted(**suspending(q.start("reader"), channels={"c": 0})), q.publish, "c", b"1")
    assert q.status("reader") is Status.QUEUED


def test_maintenance_wakes_a_waiter_that_publishing_found_locked(q, holding):
    q.wait_for(q.start("reader"), channels={"c": 0})
    other = holding("reader")
    q.publish("c", b"1")
    other.commit()
    assert ids(q.claim()) == ["reader"]


def test_a_wait_sees_a_task_that_was_ending(q, uncommitted):
    job, child = q.start("job"), q.start("child")
    q.store.watch("job", job.token, ["child"])
    suspension = uncommitted(**suspending(job, tasks=("child",)))
    q.complete(child)
    suspension.commit()
    assert ids(q.claim()) == ["job"]


def test_overlapping_publishers_get_consecutive_positions_and_a_resend_gets_none(q, uncommitted, overlap):
    first = publishing(b"1")
    overlap(uncommitted(**first), q.store.publish, [*first["messages"], message("c", b"2")])
    page = q.read("c")
    assert [(item.position - page.dropped, item.data) for item in page.items] == [(1, b"1"), (2, b"2")]


def test_other_channels_do_not_wait(q, uncommitted):
    job = q.start("reader")
    uncommitted(**publishing(b"1"))
    q.wait_for(job, channels={"other": 0})
    q.publish("other", b"2")
    assert ids(q.claim()) == ["reader"]


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_a_message_goes_behind_all_that_a_caller_has_committed(q, connection, level):
    values = [b"%d" % n for n in range(BATCH_SIZE + 9)]
    connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
    q.store.publish([message("c", value) for value in values], connection)
    connection.commit()
    q.publish("c", b"last")
    assert q.messages("c", limit=1_000) == [*values, b"last"]


def test_an_empty_channel_is_kept_for_a_task_that_was_being_suspended(q, uncommitted, overlap, clock):
    q.publish("c", b"1", keep=1)
    last = q.read("c").last
    q.tick(1)
    clock.now += KEEP_EMPTY_CHANNEL
    q.put("reader")
    (job,) = q.exchange(claim_request=claim_request()).jobs
    overlap(uncommitted(**suspending(job, channels={"c": last})), q.exchange, maintenance=True)
    assert q.read("c").last == last


def test_a_task_does_not_end_before_a_chunk_that_was_being_written(q, uncommitted, background, until_blocked):
    job = q.start("a")
    batch = WriteBatch(token(), 1, [Write("a", job.token, appends=[("out", b"chunk")])])
    writing = uncommitted(operation="write", batch=batch)
    until_blocked(completing := background(q.complete, job))
    assert q.read("out", "a").status is Status.RUNNING
    writing.commit()
    assert (completing.result(), q.messages("out", "a")) == (Verdict.OK, [b"chunk"])


def test_a_new_task_sees_that_its_spawner_was_being_cancelled(q, uncommitted, overlap):
    q.start("root")
    cancelling = uncommitted(**changing(Action.CANCEL, "root", descendants=True))
    assert overlap(cancelling, q.put, "child", spawned_by="root").status is Status.CANCELLED


def test_a_cancellation_finds_a_task_that_was_being_spawned(q, uncommitted, overlap):
    q.start("root")

    def cancel_and_look():
        q.cancel("root", descendants=True)
        return q.store.spawned(["root"])

    assert overlap(uncommitted(insert_params("child", spawned_by="root")), cancel_and_look) == [
        ("root", "child")
    ]


def test_an_open_transaction_neither_holds_up_a_cancellation_nor_escapes_it(q, connection):
    q.start("root")
    q.store.enqueue([insert_params("child", spawned_by="root")], connection)
    assert (q.cancel("root", descendants=True), q.store.spawned(["root"])) == (Verdict.OK, [])
    connection.commit()
    assert (q.claim(), q.status("child")) == ([], Status.CANCELLED)


def test_a_spawner_is_not_deleted_from_under_an_open_transaction(q, connection):
    q.complete(q.start("middle", spawned_by="root"))
    q.store.enqueue([insert_params("child", spawned_by="middle")], connection)
    assert q.delete("middle") is Verdict.NEEDED
    connection.commit()
    assert (q.delete("middle"), q.store.spawned(["root"])) == (Verdict.OK, [("root", "middle")])


@pytest.mark.parametrize("last_two", [("one", "other"), ("one", "middle"), ("middle", "one")])
def test_a_link_goes_when_its_last_two_reasons_are_deleted_at_once(q, uncommitted, overlap, last_two):
    tree = {"middle": "root", "one": "middle", "other": "middle"}
    for task_id, spawner in tree.items():
        q.complete(q.start(task_id, spawned_by=spawner))
    q.delete(*(tree.keys() - last_two))
    assert overlap(uncommitted(**changing(Action.DELETE, last_two[0])), q.delete, last_two[1]) is Verdict.OK
    assert q.store.spawned(["root", "middle"]) == []
