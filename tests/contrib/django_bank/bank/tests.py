"""What a project's own tests look like. `manage.py test` runs them, with and without DATABASE."""

import contextlib
import threading
import time
from datetime import timedelta
from unittest import skipIf, skipUnless

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings

import dibs
from bank import tasks
from bank.models import Account, Credit
from dibs.client import admin
from dibs.contrib.django import aatomic, app, atomic
from dibs.testing import Harness

IN_DATABASE = "DATABASE" in settings.TASKS["default"]["OPTIONS"]
queue = app.client


class Shared:
    def commits(self):
        in_test_case = isinstance(self, TestCase) and not IN_DATABASE
        return self.captureOnCommitCallbacks(execute=True) if in_test_case else contextlib.nullcontext()

    def test_each_test_begins_with_an_empty_queue(self):
        self.assertEqual(queue.count(), 0)
        with self.commits():
            result = tasks.echo.enqueue(1)
            tasks.note.enqueue("a")
        self.assertEqual((tasks.echo.get_result(result.id).status, queue.count()), ("READY", 2))

    test_and_so_does_another = test_each_test_begins_with_an_empty_queue

    def test_a_rollback_drops_its_tasks(self):
        with self.commits():
            self.client.post("/open/ada")
            with self.assertRaises(ValueError), self.assertLogs("django.request"):
                self.client.post("/open/nobody")
            with contextlib.suppress(KeyError), transaction.atomic():
                with transaction.atomic():
                    tasks.echo.enqueue()
                raise KeyError
        self.assertEqual([task.payload for task in queue.list()], [{"text": "ada"}])

    def test_an_explicit_connection_works_too(self):
        with transaction.atomic(), app.batch(connection=connection):
            tasks.echo.enqueue()
        self.assertEqual(queue.count(), 1)

    def test_the_harness_runs_both_kinds_on_its_clock(self):
        with Harness(app) as harness:
            result = tasks.echo.using(delay=timedelta(days=1)).enqueue("late")
            self.assertEqual(harness.finish(tasks.note.enqueue("now")), "now")
            self.assertEqual(tasks.echo.get_result(result.id).status, "READY")
            self.assertEqual(harness.finish(result), "late")
            self.assertEqual(result.status, "SUCCESSFUL")

    @skipUnless(IN_DATABASE, "atomic needs DATABASE")
    def test_handlers_see_the_tests_rows_and_the_test_sees_theirs(self):
        ada = Account.objects.create(name="ada").pk
        with Harness(app) as harness:
            harness.finish(tasks.credit.enqueue(ada, 1))
            harness.finish(tasks.django_credit.enqueue(ada, 2))
            self.assertEqual(harness.finish(tasks.acredit.enqueue(ada, 3)), 3)
            with self.assertRaisesRegex(dibs.TaskFailed, "IntegrityError"), self.assertLogs("dibs"):
                harness.finish(tasks.credit.enqueue(ada + 1, 4))
            self.assertEqual(queue.count("completed", name="bank.tasks.echo"), 1)
        self.assertEqual(Credit.objects.count(), 3)

    @skipUnless(IN_DATABASE, "atomic needs DATABASE")
    def test_a_real_worker_does_too(self):
        ada = Account.objects.create(name="ada").pk
        for number in range(8):
            tasks.credit.enqueue(ada, number)
        call_command("dibs_worker", until_idle=True, verbosity=0)
        self.assertEqual((Account.objects.get().balance, queue.count("completed")), (8, 8))

    @skipUnless(IN_DATABASE, "atomic needs DATABASE")
    def test_a_step_is_not_refused_for_another_handlers_transaction(self):
        is_open, is_asking = threading.Event(), threading.Event()

        def hold():
            is_open.set()
            is_asking.wait(10)
            time.sleep(0.1)  # The other handler gives no sign that it has begun to wait.

        async def holder():
            await aatomic("hold", hold)

        def asker():
            is_open.wait(10)
            is_asking.set()
            atomic("ask", int)

        for function in (holder, asker):
            app.task(name=f"{self.id()} {function.__name__}", max_attempts=1)(function).enqueue()
        call_command("dibs_worker", until_idle=True, verbosity=0)
        self.assertEqual(queue.count("completed"), 2)

    @skipUnless(IN_DATABASE, "atomic needs DATABASE")
    def test_a_task_can_be_called_with_no_queue(self):
        ada = Account.objects.create(name="ada").pk
        tasks.credit(ada, 1), tasks.django_credit.call(ada, 2)
        with self.assertRaises(IntegrityError):
            tasks.credit(ada, None)
        self.assertEqual(Account.objects.get().balance, 2)

    @skipIf(IN_DATABASE, "this is the refusal")
    def test_atomic_is_refused_as_it_would_be_in_production(self):
        with self.assertRaisesRegex(dibs.Unsupported, "set DATABASE"):
            tasks.credit(1, 1)


class InATransaction(Shared, TestCase):
    async def test_a_coroutine_can_enqueue(self):
        await app.aclient.enqueue("by name")
        self.assertEqual(await app.aclient.count(), 1)


class WithCommits(Shared, TransactionTestCase):
    @skipUnless(IN_DATABASE, "the queue has a store of its own")
    def test_the_queue_is_in_the_test_database_unless_that_is_in_memory(self):
        queue.enqueue("by name")
        in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        self.assertEqual("dibs__tasks" in connection.introspection.table_names(), not in_memory)

    def test_children_are_refused(self):
        with self.assertRaisesRegex(CommandError, "leave --processes out"):
            call_command("dibs_worker", processes=1)


class ZNeverFlushed(SimpleTestCase):
    """This leaves a connection to the test database open, and Django must still be able to drop it."""

    def test_a_test_with_no_database_can_enqueue(self):
        self.assertEqual(tasks.note.enqueue("a").get().status, "queued")

    def test_a_test_can_choose_its_store(self):
        for options in ({"URL": "sqlite:///chosen.db"}, {"TEST": {"URL": "sqlite:///chosen.db"}}):
            with override_settings(TASKS={"default": {**settings.TASKS["default"], "OPTIONS": options}}):
                self.assertTrue(admin.sqlite_path(queue).endswith("chosen.db"))
