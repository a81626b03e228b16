"""`atomic`, with DATABASE."""

import asyncio
import contextlib
import dataclasses
import threading
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from bank import tasks
from bank.models import Account, Credit
from django.db import IntegrityError, connection, connections, transaction

import dibs
from dibs.contrib.django import aatomic, app, atomic

on_postgres = pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")


@dataclasses.dataclass
class Receipt:
    amount: Decimal
    at: datetime


def elsewhere(function):
    """Call it with another connection, outside the step."""

    def call():
        with contextlib.closing(connections["default"]):
            function()

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


@pytest.mark.parametrize("way", ["atomic", "ctx.atomic", "with options", "aatomic"])
def test_a_retry_does_not_write_again(run, ada, way):
    def handler():
        ctx = dibs.context()
        if way == "atomic":
            atomic("credit", tasks.add, ada, number=1)
        elif way == "aatomic":
            asyncio.run(aatomic("credit", tasks.add, ada, number=1))
        else:
            (ctx if way == "ctx.atomic" else ctx.using(max_attempts=2)).atomic(
                "c", lambda _: tasks.add(ada, 1)
            )
        assert ctx.attempt == 2

    run(handler, max_attempts=2)
    assert Credit.objects.count() == 1


def test_the_orm_works_as_usual_and_the_value_keeps_its_type(run, ada):
    def write() -> Receipt:
        account = Account.objects.select_for_update().get(name__iregex="^A")
        Credit.objects.bulk_create([Credit(account=account, number=n, details={"n": [n]}) for n in range(3)])
        with contextlib.suppress(IntegrityError), transaction.atomic():
            Account.objects.create(name="ada")
        (found,) = Credit.objects.filter(details__n__0=2, at__year__gt=2000).iterator()
        assert found.details == {"n": [2]} and found.at.tzinfo is UTC
        return Receipt(found.amount, found.at)

    def handler():
        receipt = atomic("write", write)
        assert not connection.in_atomic_block and connection.get_autocommit()
        Account.objects.create(name="afterwards")
        return receipt == Receipt(Decimal(1), Credit.objects.get(number=2).at)

    assert run(handler) is True
    assert (Account.objects.count(), Credit.objects.count()) == (2, 3)


def swallow_an_error(ada):
    with contextlib.suppress(IntegrityError):
        Account.objects.create(name="ada")


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda ada: 1 / 0, "ZeroDivisionError"),
        (
            lambda ada: tasks.add(ada + 1_000, 2),
            "IntegrityError",
        ),  # The foreign key is checked at the commit.
        (lambda ada: Account.objects.get(), "Unstorable"),
        (swallow_an_error, "marked for rollback"),
        (lambda ada: transaction.commit(), "TransactionManagementError"),
        (lambda ada: connection.cursor().execute("COMMIT") and None, "InvalidState"),
        (lambda ada: connection.close(), "InvalidState"),
        (lambda ada: atomic("inner", int), "already open"),
    ],
)
def test_a_fault_leaves_no_row_task_or_callback(queue, run, ada, fault, error):
    called = []

    def write():
        tasks.add(ada, 1), tasks.note.enqueue("a"), transaction.on_commit(lambda: called.append(1))
        return fault(ada)

    def handler():
        try:
            atomic("write", write)
        finally:
            with transaction.atomic():
                Account.objects.create(name="the connection still works")

    with pytest.raises(dibs.TaskFailed, match=error):
        run(handler)
    assert (Credit.objects.count(), Account.objects.count(), queue.count(), called) == (0, 2, 1, [])


def test_a_deferred_constraint_raises_djangos_own_error(run, ada):
    def handler():
        with pytest.raises(IntegrityError):
            atomic("write", tasks.add, ada + 1_000, 1)
        return "caught"

    assert run(handler) == "caught"


def test_its_tasks_and_callbacks_follow_its_savepoints(queue, run, ada):
    seen = []

    def write():
        tasks.add(ada, 1), tasks.note.enqueue("kept"), tasks.echo.enqueue("kept")
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: elsewhere(lambda: seen.append(Credit.objects.count())))
        with contextlib.suppress(KeyError), transaction.atomic():
            tasks.note.enqueue("no"), tasks.echo.enqueue("no"), queue.publish("undone", 1)
            transaction.on_commit(lambda: seen.append("no"))
            raise KeyError
        by_hand = transaction.savepoint()
        tasks.note.enqueue("no")
        transaction.savepoint_rollback(by_hand)

    run(lambda: atomic("write", write))
    assert sorted(task.result or "" for task in queue.list()) == ["", "kept", "kept"]
    assert (seen, queue.read("undone")) == ([1], [])


def test_a_claim_that_has_ended_commits_nothing(queue, work, ada):
    errors = []

    @app.task
    def overtaken():
        task_id = dibs.context().id

        def write():
            tasks.add(ada, 1)
            if connection.vendor == "postgresql":  # On SQLite nobody can write meanwhile.
                elsewhere(lambda: queue.cancel(task_id))

        if connection.vendor == "sqlite":
            queue.cancel(task_id)
        with pytest.raises(dibs.LeaseLost) as raised:
            atomic("write", write)
        errors.append(raised.value)

    overtaken.enqueue()
    work()
    assert errors and Credit.objects.count() == 0


@pytest.mark.skipif(connection.vendor != "sqlite", reason="needs SQLite's write lock")
def test_no_write_gets_through_after_the_step_has_run_out_of_time(run, ada):
    def write(own):
        tasks.add(ada, 1)
        while own.in_transaction:
            threading.Event().wait(0.01)
        tasks.add(ada, 2)

    def handler():
        connection.ensure_connection()
        atomic("write", write, connection.connection)

    with pytest.raises(dibs.TaskFailed, match="a third of the lease"):
        run(handler, lease=2)
    assert Credit.objects.count() == 0


@on_postgres
def test_a_lost_connection_is_opened_again_and_the_step_repeated(run, ada):
    calls = []

    def write():
        calls.append(tasks.add(ada, 1))
        if len(calls) == 1:
            connection.cursor().execute("RESET ROLE")
            connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")

    run(lambda: atomic("write", write))
    assert (len(calls), Credit.objects.count()) == (2, 1)


@on_postgres
def test_a_stricter_isolation_level_is_not_lowered_in_silence(run, monkeypatch):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", 4)
    with pytest.raises(dibs.TaskFailed, match="READ COMMITTED"):
        run(lambda: atomic("write", int))


def test_it_is_refused_inside_a_transaction_and_in_another_app(run):
    with pytest.raises(dibs.TaskFailed, match="already open"):
        run(transaction.atomic(lambda: atomic("write", int)))
    with pytest.raises(dibs.Unsupported, match="not a handler of the Django project"):
        dibs.App("memory://").task(name="stranger")(lambda: atomic("write", int))()


def test_a_direct_call_commits_its_rows_and_tasks_together(queue, ada):
    @app.task
    def direct(number: int | None):
        atomic("write", lambda: [tasks.note.enqueue("a").id, tasks.add(ada, number)])

    direct(1)
    with pytest.raises(IntegrityError):
        direct(None)
    assert (Credit.objects.count(), queue.count()) == (1, 1)


@on_postgres
def test_a_handlers_open_transaction_with_a_task_in_it_does_not_hold_up_its_lease(queue, run):
    def handler():
        task_id = dibs.context().id
        with transaction.atomic():
            tasks.note.enqueue("child")
            before = queue.get(task_id).lease_expires_at
            while queue.get(task_id).lease_expires_at == before and not dibs.context().cancelled:
                threading.Event().wait(0.02)
        return "renewed"

    assert run(handler, lease=3) == "renewed"


@pytest.mark.parametrize(
    "around", [lambda call: transaction.atomic()(call)(), lambda call: atomic("a", call)]
)
@pytest.mark.parametrize("kind", ["step", "sleep"])
def test_a_step_or_wait_is_refused_in_a_transaction_whose_rollback_it_would_outlive(run, ada, around, kind):
    def call():
        ctx = dibs.context()
        return ctx.step("write", tasks.add, ada, 1) if kind == "step" else ctx.sleep("pause", 0.01)

    with pytest.raises(dibs.TaskFailed, match=r"already open|cannot wait inside"):
        run(lambda: around(call), lease=2)
    assert Credit.objects.count() == 0


def test_a_direct_call_may_have_steps_in_its_callers_transaction(ada):
    handler = app.task(name="called by a view")(lambda: dibs.context().step("write", tasks.add, ada, 1))
    with transaction.atomic():
        handler()
    assert Credit.objects.count() == 1


def test_an_enqueue_that_names_the_lent_connection_follows_its_savepoints(queue, run):
    def write(lent):
        tasks.note.using(connection=lent).enqueue("kept")
        with transaction.atomic():
            tasks.note.using(connection=lent).enqueue("no")
            with app.batch(connection=lent):
                tasks.note.enqueue("no")
            queue.publish("undone by its savepoint", 1, connection=lent)
            transaction.set_rollback(True)

    run(lambda: dibs.context().atomic("write", write))
    assert [task.result for task in queue.list(name=tasks.note.name)] == ["kept"]
    assert queue.read("undone by its savepoint") == []


def test_a_callback_sees_the_id_of_the_task_that_answered_for_a_duplicate(run):
    first, seen = tasks.note.using(unique="u", delay=999).enqueue("a"), []

    def write():
        again = tasks.note.using(unique="u").enqueue("b")
        transaction.on_commit(lambda: seen.append(again.id))

    run(lambda: atomic("write", write))
    assert seen == [first.id]
