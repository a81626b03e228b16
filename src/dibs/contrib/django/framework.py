"""One alias of `TASKS` as a dibs app: where its store is, and how it meets Django's transactions."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.dispatch import receiver
from django.utils.connection import ConnectionProxy

import dibs
from dibs.client import admin
from dibs.contrib.django import borrowing, commits, config, database, recycling, testing, transactions

T = TypeVar("T")

# Django makes a backend for each thread. They share one of these, and so one app and its connections.
_frameworks: dict[str, Django] = {}
_making = threading.RLock()


def of(alias: str) -> Django:
    """Return the alias's one `Django`. It outlives a change of settings, since it has the handlers."""
    with _making:
        return _frameworks.get(alias) or _frameworks.setdefault(alias, Django(alias))


class Django:
    """See `dibs.client.admin.Framework`."""

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.app = dibs.App()
        self._default_limits = admin.size_limits(self.app.client)
        self._flushes = 0
        self._test_queue: admin.Location | None = None  # This is set once the test database holds the queue.
        self._latest: config.Config | None = None
        self.use(config.current(alias))
        self.app.middleware(_around_function)
        admin.set_framework(self.app.client, self)

    def use(self, given: config.Config | None) -> None:
        """Take up these settings. With None, the alias has another backend, and keeps the last it had."""
        if given:
            self._latest = given
            self.app.configure(
                max_payload=given.limits["max_payload"] or self._default_limits.payload,
                max_result=given.limits["max_result"] or self._default_limits.result,
            )

    @property
    def config(self) -> config.Config:
        """The alias's settings. Tests may give it another backend, and its handlers then still work."""
        if found := config.current(self.alias) or self._latest:
            return found
        if not testing.is_active():
            raise ImproperlyConfigured(f"TASKS[{self.alias!r}] must have the BACKEND {config.BACKEND!r}")
        return config.parse(self.alias, {"QUEUES": []})

    def location(self) -> admin.Location:
        given = self.config
        namespace = given.location.namespace
        if not testing.is_active():
            return (
                admin.Location(database.url(given.database), namespace) if given.database else given.location
            )
        if given.test_location:
            return given.test_location
        shared = testing.test_connections()
        # A `TestCase` never commits, so no worker or read would see a task that was written in its database.
        if given.database and testing.is_test_database(given.database) and not shared:  # noqa: SIM102
            if (url := database.url(given.database)) != database.MEMORY:
                self._test_queue = admin.Location(url, namespace)
                return self._test_queue
        test = testing.test_blocks(shared[0])[-1:] if shared else []
        return admin.Location(database.MEMORY, namespace, (self._flushes, *test))

    def flush(self) -> None:
        """Empty the queue of the tests, as Django has just emptied its own tables."""
        self._flushes += 1
        used, self._test_queue = self._test_queue, None
        if used:
            self.app.close()
            with dibs.Client(used.url, namespace=used.namespace) as client:
                admin.drop_namespace(client)

    def load(self) -> None:
        from dibs.contrib.django import declared, project, running

        project.set_up()
        declared.discover(self.config.modules)
        for task in list(declared.known.values()):
            running.register(self, task)

    @property
    def is_beside_database(self) -> bool:
        """Whether the store is one for tests, which no transaction of Django's can include."""
        client = self.app.client
        return admin.is_temporary(client) or admin.is_in_memory(client)

    @property
    def _skips_test_blocks(self) -> bool:
        # Otherwise a `TestCase` holds tasks back for `captureOnCommitCallbacks`, as it does any callback.
        return bool(self.config.database) or admin.is_temporary(self.app.client) or dibs.current() is not None

    def transaction(self, connection: Any, by_name: bool) -> admin.OpenTransaction | None:
        given = self.config
        if connection is not None:
            if given.database and connection is connections[given.database].connection:
                connection = connections[given.database]  # It is the driver's, as an atomic step lends it.
            if not isinstance(connection, BaseDatabaseWrapper | ConnectionProxy):
                return None
            if self.is_beside_database and (given.database or testing.is_active()):
                db = connections[connection.alias]
                return transactions.Deferred([db] if transactions.is_open(db, True) else [], self, True)
            if connection.alias != given.database:
                return None
        if given.database and not self.is_beside_database:
            db = connections[given.database]
            if transactions.is_manual(db):
                return transactions.Joined(db)
            if connection is not None:
                return None
        if not given.database and (by_name or not given.on_commit):
            return None
        in_tests = self._skips_test_blocks
        open_on = transactions.open_connections(in_tests)
        return transactions.Deferred(open_on, self, in_tests) if open_on else None

    def after_commit(self, action: Callable[[], None]) -> None:
        """Call `action` once the tasks that have just been sent are sure to be stored."""
        alias = self.config.database
        open_on = [db for db in transactions.open_connections(in_tests=True) if alias in (None, db.alias)]
        commits.after_commits(open_on if self.config.on_commit else [], action, owner=None, in_tests=True)

    def holds_write_lock(self) -> bool:
        alias = self.config.database

        def is_open() -> bool:
            return any(db.alias == alias for db in transactions.open_connections(in_tests=True))

        if not (alias and is_open()):
            return False
        # Handlers share a `TestCase`'s connection, so the transaction may be another one's atomic step.
        with borrowing.test_turn:
            return is_open()

    def borrow(self, direct: bool) -> admin.BorrowedConnection | None:
        found = config.current(self.alias)
        alias = found.database if found else "default"
        return borrowing.Borrowed(alias, not (direct or self.is_beside_database), direct) if alias else None

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await sync_to_async(function)(*args)

    def around_thread(self) -> AbstractContextManager[None]:
        # The thread ends when it has been idle for a while, and nobody would close its connections then.
        return recycling.around_thread(close=True)

    def around_coroutine(self) -> AbstractAsyncContextManager[None]:
        return recycling.around_coroutine()


def _around_function(ctx: dibs.Context) -> AbstractContextManager[None]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return recycling.around_function()
    return contextlib.nullcontext()  # A coroutine has `around_coroutine`.


def _databases() -> dict[str, str]:
    """Return the database of each alias of `TASKS` that has one."""
    found = {alias: config.current(alias) for alias in getattr(settings, "TASKS", {})}
    return {alias: given.database for alias, given in found.items() if given and given.database}


def check_settings(**_: object) -> list[checks.CheckMessage]:
    """Django's system check, for a setting that works but would often fail."""
    return [
        checks.Warning(
            f"DATABASES[{name!r}] is a SQLite file that workers write to all the time, so a transaction that "
            "reads before it writes will often fail with 'database is locked'.",
            hint="Add 'transaction_mode': 'IMMEDIATE' to its OPTIONS.",
            id="dibs.W001",
        )
        for name in sorted(set(_databases().values()))
        if database.url(name).startswith("sqlite:")
        and str(connections.settings[name]["OPTIONS"].get("transaction_mode")).upper()
        not in ("IMMEDIATE", "EXCLUSIVE")
    ]


@receiver(setting_changed)
def _settings_changed(*, setting: str, **_: object) -> None:
    for framework in list(_frameworks.values()) if setting == "TASKS" else ():
        with contextlib.suppress(ImproperlyConfigured):  # It is raised again where the alias is used.
            framework.use(config.current(framework.alias))


@receiver(connection_created)
def _connected(*, connection: Any, **_: object) -> None:
    if connection.alias == NO_DB_ALIAS:
        # Django is about to drop or copy a test database, which PostgreSQL refuses while it is in use.
        for framework in list(_frameworks.values()):
            framework.app.close()
    elif connection.vendor == "sqlite" and _can_lose_commits() and connection.alias in _databases().values():
        connection.connection.execute("PRAGMA wal_autocheckpoint = 0")


def _can_lose_commits() -> bool:
    """In these versions a checkpoint can race a write, so only the store makes them, under the write lock."""
    version = sqlite3.sqlite_version_info
    return version < {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))


@receiver(post_migrate)
def _migrated(*, using: str, **details: object) -> None:
    if not testing.is_active():
        # SQLite can switch to write-ahead logging only while no transaction is open, so do it early.
        for alias, name in _databases().items():
            if (
                name == using
                and connections[name].vendor == "sqlite"
                and not connections[name].in_atomic_block
            ):
                of(alias).app.client.get_many(["0"])
    elif "plan" not in details:  # The signal comes from `flush`, with which a `TransactionTestCase` ends.
        for framework in list(_frameworks.values()):
            framework.flush()
