"""These hold with DATABASE, and without it on every store."""

import asyncio
import contextlib
from functools import partial

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from bank import tasks
from bank.models import Account
from django.conf import settings
from django.db import connection, transaction

import dibs
from dibs.contrib.django import app, atomic

IN_DATABASE = "DATABASE" in settings.TASKS["default"]["OPTIONS"]
with_database = pytest.mark.skipif(not IN_DATABASE, reason="needs DATABASE")
without_database = pytest.mark.skipif(IN_DATABASE, reason="needs a URL")


@contextlib.contextmanager
def rolled_back(using=None):
    with transaction.atomic(using):
        yield
        transaction.set_rollback(True, using)


def in_batch(**options):
    with app.batch(**options):
        return tasks.echo.enqueue()


async def in_async_batch():
    async with app.batch():
        return await tasks.note.aenqueue("a")


WAYS = {
    "django": tasks.echo.enqueue,
    "django coroutine": async_to_sync(tasks.echo.aenqueue),
    "handler": partial(tasks.note.enqueue, "a"),
    "handler coroutine": partial(async_to_sync(tasks.note.aenqueue), "a"),
    "batch": in_batch,
    "async batch": async_to_sync(in_async_batch),
}
if IN_DATABASE:
    app.client.put_schedule("by hand", "by name", "@yearly")
    app.client.pause_schedule("by hand")
    WAYS |= {
        "trigger": partial(app.client.trigger_schedule, "by hand"),
        "batch with the connection": partial(in_batch, connection=connection),
        "client": partial(app.client.enqueue, "by name"),
        "many": lambda: app.client.enqueue_many([dibs.NewTask("by name")])[0],
        "async client": partial(async_to_sync(app.aclient.enqueue), "by name"),
    }


@pytest.mark.parametrize("way", WAYS)
def test_a_task_exists_only_if_its_transaction_and_its_savepoints_commit(queue, way):
    enqueue = WAYS[way]
    with rolled_back():
        enqueue()
    if way != "batch with the connection":
        with rolled_back("other"):
            enqueue()
    with transaction.atomic():
        first = enqueue()
        with rolled_back():
            enqueue()
        by_hand = transaction.savepoint()
        enqueue()
        transaction.savepoint_rollback(by_hand)
        with transaction.atomic():
            second = enqueue()
        assert queue.count() == 0
    assert {task.id for task in queue.list()} == {first.id, second.id}


@with_database
@pytest.mark.parametrize("way", WAYS)
def test_the_task_is_in_the_commit_itself(queue, way):
    counts = []
    with transaction.atomic():
        transaction.on_commit(lambda: counts.append(queue.count()))
        WAYS[way]()
    assert counts == [1]


@with_database
def test_a_message_joins_too(queue):
    with transaction.atomic():
        queue.publish("news", 1)
        with rolled_back():
            queue.publish("news", 2)
            async_to_sync(app.aclient.publish)("news", 3)
    assert [message.value for message in queue.read("news")] == [1]


@with_database
def test_a_transaction_that_is_managed_by_hand_is_joined(queue):
    transaction.set_autocommit(False)
    try:
        tasks.echo.enqueue()
        transaction.rollback()
        kept = tasks.echo.enqueue()
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    assert [task.id for task in queue.list()] == [kept.id]


@with_database
def test_a_refusal_that_is_caught_leaves_the_transaction_usable(queue):
    tasks.echo.using(key="k").enqueue(1)
    with transaction.atomic():
        with pytest.raises(dibs.KeyConflict):
            tasks.echo.using(key="k").enqueue(2)
        Account.objects.create(name="ada").greet()
    assert (Account.objects.count(), queue.count()) == (1, 2)


@pytest.mark.skipif(not IN_DATABASE or connection.vendor != "sqlite", reason="needs SQLite's write lock")
def test_another_write_in_the_transaction_is_refused_with_the_way_out(queue):
    ref = tasks.note.enqueue("a")
    app.configure(timeout=0.3, namespace="dibs")  # A namespace makes the store open again.
    try:
        with pytest.raises(dibs.InvalidState, match="after the commit"), transaction.atomic():
            ref.cancel()
    finally:
        app.configure(timeout=15, namespace="dibs")


@without_database
def test_one_conflict_after_the_commit_drops_no_other_task(queue):
    tasks.echo.using(key="k").enqueue(1)
    with pytest.raises(dibs.KeyConflict), transaction.atomic():
        tasks.echo.enqueue()
        conflicting = tasks.echo.using(key="k").enqueue(2)
        with rolled_back():
            tasks.echo.enqueue()
        tasks.note.enqueue("a")
        transaction.on_commit(tasks.echo.enqueue)
    assert queue.count() == 4 and conflicting.enqueued_at is None


@without_database
def test_a_batchs_connection_is_not_ignored(queue):
    # The queue is not in Django's database, so a batch that really uses the connection must refuse it.
    with transaction.atomic(), pytest.raises((dibs.InvalidTask, dibs.Unsupported), match="connection"):
        in_batch(connection=connection)
    assert queue.count() == 0


@without_database
def test_the_client_itself_stores_at_once(queue):
    with rolled_back():
        queue.enqueue("by name")
    assert queue.count() == 1


def test_a_batch_leaves_out_a_savepoint_that_was_rolled_back(queue):
    with app.batch():
        with rolled_back():
            tasks.note.enqueue("no"), tasks.echo.enqueue("no")
        with transaction.atomic():
            kept = tasks.note.enqueue("yes")
        assert queue.count() == 0
    assert [task.id for task in queue.list()] == [kept.id]


def test_a_duplicate_gets_the_id_of_the_task_that_answers_for_it(queue):
    first = tasks.echo.using(unique="u").enqueue()
    with transaction.atomic():
        again = [tasks.echo.using(unique="u").enqueue(), tasks.note.using(unique="u").enqueue("a")]
        with app.batch():
            again += [tasks.echo.using(unique="u").enqueue(), tasks.note.using(unique="u").enqueue("a")]
    with app.batch():
        again.append(tasks.echo.using(unique="u").enqueue())
    assert [one.id for one in again] == [first.id] * 5


def test_task_enqueued_is_sent_only_for_what_commits():
    heard = []

    def hear(task_result, **_):
        heard.append(task_result.id)

    tasks.signals.task_enqueued.connect(hear)
    with transaction.atomic():
        kept = tasks.echo.enqueue()
        with rolled_back():
            tasks.echo.enqueue()
        assert heard == []
    assert heard == [kept.id] and kept.enqueued_at


def test_a_steps_own_transactions_decide_which_of_its_tasks_are_stored(queue, run):
    def spawn():
        with rolled_back():
            tasks.note.enqueue("no")
        with transaction.atomic():
            tasks.note.enqueue("yes")

    run(lambda: dibs.context().step("spawn", spawn))
    assert [task.result for task in queue.list(name=tasks.note.name)] == ["yes"]


def test_a_coroutine_outside_any_transaction_stores_at_once():
    assert asyncio.run(tasks.note.aenqueue("a")).get().status == "queued"


@pytest.fixture
def heard(queue):
    """The ids that `task_enqueued` has carried, each with whether its task could be read at the time."""
    ids = []

    def hear(task_result, **_):
        Account.objects.count()  # A receiver may use the ORM, which refuses to run in an event loop.
        ids.append((task_result.id, queue.get_many([task_result.id]) != [None]))

    tasks.signals.task_enqueued.connect(hear)
    yield ids
    tasks.signals.task_enqueued.disconnect(hear)


def batched(function):
    with app.batch():
        function()


async def async_batched(function):
    async with app.batch():
        await sync_to_async(function)()


HOLDERS = {
    "batch": batched,
    "async batch": async_to_sync(async_batched),
    "batch in a batch": lambda function: batched(partial(batched, function)),
    "batch in a transaction": transaction.atomic(batched),
    "transaction in a batch": lambda function: batched(transaction.atomic(function)),
    "step": lambda function: dibs.context().step("s", function),
    "astep": lambda function: asyncio.run(dibs.context().astep("s", function)),
    **({"atomic": partial(atomic, "s")} if IN_DATABASE else {}),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_task_enqueued_waits_for_the_batch_or_step_that_holds_the_task(queue, run, heard, holder):
    first, failures = tasks.note.using(unique="u", delay=999).enqueue("a"), [KeyError()]

    def spawn():
        tasks.echo.enqueue(), tasks.echo.using(unique="u").enqueue()
        with rolled_back():
            tasks.echo.enqueue()
        if failures:
            raise failures.pop()

    run(lambda: HOLDERS[holder](spawn), max_attempts=2)
    (kept,) = queue.list(name=tasks.echo.module_path)
    assert heard == [(kept.id, True), (first.id, True)]
