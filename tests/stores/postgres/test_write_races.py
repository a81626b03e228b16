"""Shared writes, permits and readers' notifications beside other calls."""

from contextlib import closing

import psycopg
import pytest

from dibs.core.records import Action, Change, Permit, Verdict
from dibs.core.writes import NewStep, Write, WriteBatch
from dibs.stores.contract import StepWrite
from tests.stores.driver import completion, insert_params, slots, token
from tests.stores.postgres.batches import batch_of

pytestmark = pytest.mark.stores("postgres")

PERMIT = Permit("s", slots(1))


def test_a_resend_that_overtakes_its_first_try_writes_nothing_more(q, uncommitted, overlap):
    q.put("a")
    batch = batch_of("a")
    overlap(uncommitted(operation="write", batch=batch), q.store.write, batch)
    assert q.kinds("a") == ["line"]


def test_a_batch_that_arrives_late_does_not_slip_in_beside_the_next(q, uncommitted, overlap):
    q.put_many(2)
    late, following = (WriteBatch("writer", n + 1, [Write(f"t{n}", None, lines=[b"line"])]) for n in range(2))
    _, [written] = overlap(uncommitted(operation="write", batch=following), q.store.write, late)
    assert (written.verdict, q.kinds("t0")) == (Verdict.STALE, [])


def test_a_write_that_overlaps_a_cancel_stores_nothing(q, uncommitted, overlap):
    job = q.start("a")
    other = uncommitted(operation="change", change=Change(token(), Action.CANCEL, ["a"]))
    written = overlap(other, q.write, job, steps=[NewStep("s", b"v")])
    assert (written.verdict, q.steps("a")) == (Verdict.CANCELLED, {})


def test_two_steps_cannot_both_have_the_last_slot(q, uncommitted, overlap):
    one, another = q.start("one"), q.start("another")
    other = uncommitted(operation="write", batch=batch_of("one", one.token, acquire=[PERMIT]))
    assert overlap(other, q.write, another, acquire=[PERMIT]).permits == [None]


def test_a_handlers_transaction_waits_for_the_limit_of_the_permit_that_it_gives_up(q, uncommitted, overlap):
    job = q.start("a")
    q.write(job, acquire=[PERMIT])
    step = StepWrite(Write("a", job.token, steps=[NewStep("s", b"v")], release=["s"]))
    other = uncommitted(insert_params("b", limits=PERMIT.limits))
    assert overlap(other, q.store.atomic, "a", job.token, "s", lambda _: step, 60)[0] is Verdict.OK
    assert q.limit_states()["k"].used == 0


def test_steps_and_lines_do_not_rewrite_the_task(q, admin, named):
    job, address = q.start("a"), named("SELECT ctid FROM @tasks")
    before = admin.execute(address).fetchall()
    q.write(job, steps=[NewStep("s", b"v")], lines=[b"line"])
    assert (admin.execute(address).fetchall(), q.steps("a")) == (before, {"s": b"v"})


def test_readers_are_notified_only_while_one_listens(q, url, named):
    one, another = q.start("one"), q.start("another")
    with psycopg.connect(url, autocommit=True) as observer, closing(q.store.listen(readers=True)) as listener:
        observer.execute(named("LISTEN @@readers"))
        q.complete(one)
        observer.execute(named("NOTIFY @@readers, 'marker'"), prepare=False)
        assert listener.wait(30)
        q.complete(another)
        assert [heard.payload for heard in observer.notifies(timeout=30, stop_after=2)] == ["marker", ""]


def test_a_reader_starts_to_listen_only_after_a_call_that_found_none(q, uncommitted, overlap):
    other = uncommitted(outcomes=[completion(q.start("a"))])
    with closing(q.store.listen(readers=True)) as listener:
        assert overlap(other, lambda: listener.wait(30) and q.status("a")) == "completed"
