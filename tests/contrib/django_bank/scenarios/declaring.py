"""Handlers, the options of `django.tasks` tasks, and the settings."""

import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
from asgiref.sync import sync_to_async
from bank import tasks
from bank.models import Account
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import connection, connections
from django.db.backends.signals import connection_created
from django.test import override_settings

import dibs
from dibs.contrib.django import DibsBackend, TaskOptions, app, task
from dibs.contrib.django.interface import InvalidTask
from dibs.testing import Harness


@task
def alert(failure):
    return failure.error.type


@task(max_attempts=2, on_failure=alert, retry_on=lambda error: "again" in str(error))
def leave(why):
    sys.exit(why)


@task
def counts():
    return {1: {None: 2.5}}


@task(takes_context=True, queue_name="mail")
def report(context, *, kind):
    return kind, dibs.context().tick is not None


def test_a_handler_is_named_by_its_path_and_takes_the_backends_defaults():
    assert tasks.note.name == "bank.tasks.note" and app.handlers["bank.tasks.echo"]
    with Harness(app) as harness:
        ref = app.task(name="fails")(lambda: 1 / 0).enqueue()
        harness.run_until_idle()  # With BACKOFF, no retry waits for the clock.
        assert ref.get().attempts == 3
    with pytest.raises(dibs.InvalidTask, match="QUEUES"):
        app.task(queue="unserved")(tasks.add)


def test_the_backends_own_app_keeps_short_names():
    assert tasks.echo.get_backend().dibs_app.task(tasks.model).name == "model"


def test_no_handler_leaves_a_connection_open(run):
    opened = []

    def note(connection, **_):
        opened.append(connection)

    async def coroutine():
        await Account.objects.acount()
        await sync_to_async(Account.objects.count)()
        await dibs.context().astep("count", Account.objects.count)

    connection_created.connect(note)
    run(lambda: Account.objects.count()), run(coroutine)
    assert [db.connection for db in opened] == [None] * 3


def test_a_task_takes_every_option_of_dibs(queue):
    assert set(dibs.Options.__annotations__) - set(TaskOptions.__annotations__) == {"queue", "run_at"}
    parent = tasks.echo.enqueue()
    chosen = tasks.echo.using(
        after=parent, tags=iter(["user:{kwargs.user}"]), headers={"a": "b"}, delay=60, queue_name="mail"
    )
    stored = queue.get(chosen.enqueue(user=7))
    assert (stored.status, stored.queue, stored.headers) == ("waiting", "mail", {"a": "b"})
    assert [found.id for found in queue.list(tag="user:7")] == [stored.id]
    for bad, cause in (({"colour": 1}, "'colour' is not an option"), ({"cost": -1}, "cost")):
        with pytest.raises(InvalidTask, match=cause):
            tasks.echo.using(**bad)


def test_system_exit_sends_task_finished_and_runs_the_hook(queue, work):
    heard = []

    def hear(task_result, **_):
        if task_result.task.func is leave.func:
            heard.append((task_result.status, task_result.attempts, sys.exc_info()[0]))

    tasks.signals.task_finished.connect(hear)
    leave.enqueue("again"), leave.enqueue("for good")
    work()
    assert sorted(heard) == [("FAILED", 1, SystemExit), ("FAILED", 2, SystemExit)]
    assert [hook.result for hook in queue.list(name=alert.module_path)] == ["SystemExit"] * 2


def test_keys_become_strings_as_in_djangos_other_backends():
    with Harness(app) as harness:
        assert harness.finish(counts.enqueue()) == {"1": {"null": 2.5}}
        assert harness.finish(tasks.echo.enqueue({1: 2})) == {"1": 2}
    with pytest.raises(ValueError, match="same string"):
        tasks.echo.enqueue({1: "a", "1": "b"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"DATABASE": "nope"}, "not one of DATABASES"),
        ({"DATABASE": "default", "URL": "memory://"}, "not both"),
        ({"DATABASE": "default", "ENQUEUE_ON_COMMIT": False}, "leave ENQUEUE_ON_COMMIT out"),
        ({"DATABASE": "default", "TEST": {"URL": "memory://"}}, "follows the test database"),
        ({"TEST": "memory://"}, "TEST: expected a dict"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        DibsBackend("another", {"OPTIONS": options})


@pytest.mark.parametrize(
    ("traits", "cause"),
    [
        ({"vendor": "mysql", "display_name": "MySQL"}, "is MySQL.* give a URL"),
        ({"vendor": "postgresql", "Database": SimpleNamespace(__name__="psycopg2")}, "install psycopg 3"),
    ],
)
def test_a_database_that_cannot_hold_the_queue_is_refused(monkeypatch, traits, cause):
    for name, value in traits.items():
        monkeypatch.setattr(connections["other"], name, value)
    with pytest.raises(ImproperlyConfigured, match=cause):
        DibsBackend("another", {"OPTIONS": {"DATABASE": "other"}})


def test_a_worker_refuses_a_database_in_memory_and_a_deferred_mode_is_warned_of(monkeypatch):
    entry = {**settings.TASKS["default"], "OPTIONS": {"DATABASE": "other"}}
    with override_settings(TASKS={"default": entry}):
        assert "dibs.W001" in [message.id for message in checks.run_checks()]
        monkeypatch.setitem(connections["other"].settings_dict, "NAME", ":memory:")
        with pytest.raises(CommandError, match=r"in memory.* NAME of a file"):
            call_command("dibs_worker")
    assert not checks.run_checks()


@pytest.mark.skipif(connection.vendor != "sqlite", reason="needs SQLite")
def test_djangos_connection_leaves_checkpoints_to_the_store_where_they_could_lose_commits():
    from dibs.contrib.django.framework import _can_lose_commits

    connection.close()
    with connection.cursor() as cursor:
        assert (cursor.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)) == _can_lose_commits()


def test_a_task_can_have_a_stored_schedule():
    with Harness(app) as harness:
        app.client.put_schedule("stock", report, every=3_600, payload={"kind": "stock"})
        harness.advance(3_600)
        assert [tick.result for tick in app.client.list()] == [["stock", True]]


def test_a_task_can_be_scheduled(queue):
    with pytest.raises(dibs.InvalidTask, match=r"does not fit.*kind"):
        app.schedule(report, "@yearly")
    app.schedule(report.using(priority=3), "@yearly", payload={"kind": "sales"})
    with Harness(app) as harness:
        harness.advance(timedelta(days=366))
        tick = next(iter(queue.list()))
        assert (tick.queue, tick.priority) == ("mail", 3)
        assert report.get_result(tick.id).return_value == ["sales", True]
