"""A program's writes and the queue's commit together, or not at all."""

import pytest

from dibs.core.records import Rule, Status, Verdict
from dibs.errors import InvalidTask, Unsupported
from tests.stores.driver import LEASE, ids, insert_params, message, step_write

on_sql = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture
def credit(q, ledger):
    def credit(job, entry, then=lambda connection: None, inserts=(), messages=()):
        def work(connection):
            ledger.add(connection, entry)
            then(connection)
            return step_write(job.id, job.token, "credit", b"%d" % entry, inserts, messages)

        return q.store.atomic(job.id, job.token, "credit", work, 60)

    return credit


@on_sql
def test_writes_commit_once_with_their_step_and_tasks(q, ledger, credit):
    job = q.start("a")
    verdict, step = credit(job, 1, inserts=[insert_params("receipt")])
    assert (verdict, step.value) == (Verdict.OK, b"1")
    q.retry(job)
    assert credit(q.take("a"), 2, inserts=[insert_params("twin")]) == (Verdict.OK, step)
    assert (ledger.entries(), q.steps("a"), ids(q.claim())) == ([1], {"credit": b"1"}, ["receipt"])


@on_sql
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_rolls_everything_back(q, ledger, credit, error):
    def fail(_):
        raise error

    job = q.start("a")
    with pytest.raises(error):
        credit(job, 1, fail)
    assert (ledger.entries(), q.steps("a")) == ([], {})
    credit(job, 2)
    assert ledger.entries() == [2]


@on_sql
def test_the_handlers_own_sql_error_reaches_it_as_it_is(q, ledger, credit, connection):
    with pytest.raises(connection.IntegrityError):
        credit(q.start("a"), 1, lambda lent: ledger.add(lent, 1))
    assert ledger.entries() == []


@on_sql
def test_a_refused_task_rolls_the_writes_back(q, ledger, credit):
    with pytest.raises(InvalidTask):
        credit(q.start("a"), 1, inserts=[insert_params("x", after=("nobody",))])
    assert (ledger.entries(), q.steps("a")) == ([], {})


@on_sql
def test_a_replaced_worker_commits_nothing(q, ledger, credit):
    stale = q.start("a")
    q.tick(LEASE)
    q.take("a")
    assert credit(stale, 1) == (Verdict.STALE, None)
    assert (ledger.entries(), q.steps("a")) == ([], {})


@on_sql
def test_a_claim_that_ends_during_the_work_commits_nothing(q, ledger, credit):
    assert credit(q.start("a"), 1, lambda _: q.cancel("a")) == (Verdict.CANCELLED, None)
    assert (ledger.entries(), q.steps("a")) == ([], {})


@on_sql
def test_the_work_may_call_the_store(q, ledger, credit):
    job = q.start("a")

    def calls(connection):
        assert q.log("a", job.token, b"line") is Verdict.OK
        assert q.progress("a", job.token, b"half") is Verdict.OK
        with pytest.raises(InvalidTask):
            q.put("refused", after=("nobody",))
        q.store.enqueue([insert_params("b")], connection)
        assert q.status("a") is Status.RUNNING

    assert credit(job, 1, calls)[0] is Verdict.OK
    assert (ledger.entries(), q.get("a").progress, ids(q.claim())) == ([1], b"half", ["b"])


@on_sql
@pytest.mark.parametrize("commit", [True, False])
def test_a_task_appears_with_the_callers_commit_or_never(q, ledger, connection, commit):
    q.put("parent")
    ledger.add(connection, 1)
    q.store.enqueue(
        [insert_params("a", unique="u", limits=(Rule("k", 1),)), insert_params("b", after=("parent",))],
        connection,
    )
    assert q.status("a", "b") == [None, None]
    connection.commit() if commit else connection.rollback()

    assert (ledger.entries(), list(q.limit_states())) == (([1], ["k"]) if commit else ([], []))
    q.complete(q.take("parent"))
    assert ids(q.claim()) == (["a", "b"] if commit else [])


@on_sql
@pytest.mark.parametrize("commit", [True, False])
def test_an_enqueue_may_be_the_first_write_of_the_transaction_and_of_the_store(q, connection, commit):
    q.store.enqueue([insert_params("a")], connection)
    connection.commit() if commit else connection.rollback()
    q.store.enqueue([insert_params("b")], connection)
    connection.commit()
    assert ids(q.claim()) == (["a", "b"] if commit else ["b"])


@on_sql
def test_a_refused_enqueue_leaves_the_callers_transaction_whole(q, ledger, connection):
    ledger.add(connection, 1)
    with pytest.raises(InvalidTask):
        q.store.enqueue([insert_params("good"), insert_params("bad", after=("nobody",))], connection)
    ledger.add(connection, 2)
    connection.commit()
    assert (ledger.entries(), q.everything()) == ([1, 2], [])


@on_sql
def test_a_message_commits_with_its_step_or_not_at_all(q, credit):
    job = q.start("a")
    with pytest.raises(InvalidTask):
        credit(job, 1, inserts=[insert_params("x", after=("nobody",))], messages=[message("c", b"refused")])
    for entry in (2, 3):
        credit(job, entry, messages=[message("c", b"%d" % entry)])
    assert q.messages("c") == [b"2"]


@on_sql
def test_a_message_appears_and_wakes_with_the_callers_commit_or_never(q, connection):
    q.wait_for(q.start("reader"), channels={"c": 0})
    q.store.publish([message("c", b"undone")], connection)
    connection.rollback()
    q.store.publish([message("c", b"kept")], connection)
    assert (q.messages("c"), q.status("reader")) == ([], Status.WAITING)
    connection.commit()
    assert (ids(q.claim()), q.messages("c")) == (["reader"], [b"kept"])


@pytest.mark.stores("postgres")
def test_positions_follow_commit_order_and_an_open_transaction_holds_up_nobody(q, connection):
    q.publish("c", b"first")
    q.store.publish([message("c", b"slow")], connection)
    q.publish("c", b"quick")
    cursor = q.read("c").last
    connection.commit()
    q.tick()
    assert [(item.position, item.data) for item in q.read("c", after=cursor).items] == [(cursor + 1, b"slow")]


@on_sql
def test_what_is_not_an_open_connection_is_refused(q, connection):
    connection.close()
    for wrong in (connection, "a string"):
        with pytest.raises(InvalidTask, match="connection"):
            q.store.enqueue([insert_params("a")], wrong)
    assert q.everything() == []


@pytest.mark.stores("memory", "redis")
def test_a_store_that_no_transaction_can_include_says_so(q):
    with pytest.raises(Unsupported, match="connection"):
        q.store.enqueue([insert_params("a")], object())
    with pytest.raises(Unsupported, match="connection"):
        q.store.publish([message("c", b"v")], object())
    assert (q.everything(), q.messages("c")) == ([], [])


@pytest.mark.stores("redis")
def test_a_store_without_sql_refuses_atomic_before_the_work(q):
    with pytest.raises(Unsupported):
        q.store.atomic("a", q.start("a").token, "s", lambda _: pytest.fail("it ran"), 60)
