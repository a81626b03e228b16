"""Steps, signals and key-value entries: the small values that a store keeps beside its tasks."""

import pytest

from dibs.core.records import SECOND, Kind, Status, Step, Verdict
from dibs.errors import InvalidTask, KeyConflict
from tests.stores.driver import ids, insert_params

GO = "signal:go"


def test_the_first_value_of_a_step_stands_with_its_tasks(q, clock):
    job = q.start("a")
    saved = (Verdict.OK, Step("s", b"first", clock.now, position=clock.now))
    assert q.save_step("a", job.token, "s", b"first", [insert_params("child")]) == saved
    q.retry(job)
    clock.advance(1)
    job = q.take("a")
    assert q.save_step("a", job.token, "s", b"second", [insert_params("twin")]) == saved
    assert ids(q.claim()) == ["child"]


def test_steps_come_in_the_order_in_which_they_were_stored(q, clock):
    job = q.start("a")
    for name, wait in (("z", 0), ("m", 1), ("a", 0)):
        q.save_step("a", job.token, name, b"")
        clock.advance(wait)
    now, steps, _ = q.store.steps("a")
    assert (now, [step.name for step in steps]) == (clock.now, ["z", "m", "a"])
    assert q.store.detail("a").steps == steps
    assert q.store.steps("nobody") == (clock.now, [], None)


def test_a_step_remembers_who_answered_for_its_duplicates(q):
    job = q.start("a")
    q.store.enqueue([insert_params("holder", unique="u"), insert_params("keyed", digest="d")])
    inserts = [
        insert_params("duplicate", unique="u"),
        insert_params("keyed", digest="d"),
        insert_params("child", after=("holder",)),
    ]
    _, step = q.save_step("a", job.token, "s", b"v", inserts)
    assert step.aliases == {"duplicate": "holder"}
    assert q.store.steps("a")[1] == [step]


@pytest.mark.parametrize(
    ("bad", "error"),
    [(insert_params("x", after=("nobody",)), InvalidTask), (insert_params("a", digest="d"), KeyConflict)],
)
def test_a_refused_task_takes_its_step_or_entry_with_it(q, bad, error):
    job = q.start("a")
    with pytest.raises(error):
        q.save_step("a", job.token, "s", b"v", [insert_params("good"), bad])
    with pytest.raises(error):
        q.set_value("c", inserts=(insert_params("good"), bad))
    assert (q.steps("a"), q.values(), q.get("good")) == ({}, {}, None)


def test_an_outcome_may_forget_steps(q):
    job = q.start("a")
    for name in ("kept", "dropped"):
        q.save_step("a", job.token, name, b"v")
    q.end(job, Kind.FAILED, Status.RETRY_SCHEDULED, b"e", forget=("dropped", "never saved"))
    assert list(q.steps("a")) == ["kept"]


def test_a_signal_wakes_only_the_task_that_awaits_it(q, clock):
    q.suspend(q.start("a"), GO)
    assert q.store.signal("a", "signal:other", b"1") is Verdict.OK
    q.tick(3600)
    assert (q.status("a"), q.get("a").awaits) == (Status.WAITING, GO)
    assert q.store.signal("a", GO, b"2") is Verdict.OK
    assert (q.get("a").run_at, q.get("a").awaits) == (clock.now, None)
    assert (q.take("a").attempt, q.steps("a")[GO]) == (1, b"2")


def test_a_signal_that_comes_before_the_suspension_is_not_missed(q):
    job = q.start("a")
    q.store.signal("a", GO, b"")
    q.suspend(job, GO, delay=99 * SECOND)
    q.take("a")


def test_a_signal_does_not_cut_short_other_waits(q):
    q.end(q.start("sleeper"), Kind.SUSPENDED, Status.QUEUED, awaits="nap", delay=9 * SECOND)
    q.put("child", after=("sleeper",))
    for task_id in ("sleeper", "child"):
        assert q.store.signal(task_id, GO, b"1") is Verdict.OK
    assert q.claim() == []


def test_an_edge_does_not_wake_a_task_that_awaits_a_signal(q):
    job, parent = q.start("a"), q.start("parent")
    q.store.watch("a", job.token, ["parent"])
    q.suspend(job, GO)
    q.complete(parent)
    assert q.status("a") is Status.WAITING


def test_the_wait_for_a_signal_times_out(q, clock):
    q.suspend(q.start("a"), GO, delay=10 * SECOND)
    q.tick(9)
    assert q.claim() == []
    assert q.exchange(maintenance=True).next_at <= clock.now + SECOND
    clock.advance(1)
    q.take("a")


def test_a_signalled_task_is_not_woken_again_by_its_timeout(q):
    q.suspend(q.start("a"), GO, delay=10 * SECOND)
    q.store.signal("a", GO, b"1")
    q.suspend(q.take("a"), "signal:next")
    q.tick(10)
    assert q.status("a") is Status.WAITING


def test_a_signal_has_one_value(q):
    job = q.start("a")
    assert [q.store.signal("a", GO, value) for value in (b"1", b"1", b"2")] == ["ok", "ok", "conflict"]
    q.complete(job)
    assert [q.store.signal("a", GO, value) for value in (b"1", b"2")] == ["ok", "conflict"]
    assert q.store.signal("a", "signal:late", b"1") is Verdict.WRONG_STATE
    assert q.store.signal("nobody", GO, b"1") is Verdict.MISSING
    assert q.steps("a") == {GO: b"1"}


def test_a_resent_signal_does_not_come_back_once_it_has_been_read_and_deleted(q):
    job = q.start("a")
    assert q.store.signal("a", GO, b"1", "request") is Verdict.OK
    q.write(job, forget=[GO])
    assert (q.store.signal("a", GO, b"1", "request"), q.steps("a")) == (Verdict.OK, {})
    assert (q.store.signal("a", GO, b"2", "another"), q.steps("a")) == (Verdict.OK, {GO: b"2"})
