"""Runs each operation of the store in the right transaction, and migrates first if it has to."""

from __future__ import annotations

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from dibs.core.records import InsertParams, Stored
from dibs.errors import InvalidState
from dibs.stores.contract import Settings
from dibs.stores.migrations import MigrationProgress, finish
from dibs.stores.sqlite import address, errors, insert_buffer, migrations, scripts, transactions, transitions
from dibs.stores.sqlite.atomic import HandlerTransaction
from dibs.stores.sqlite.connection import Database
from dibs.stores.sqlite.listener import Listeners
from dibs.stores.sqlite.migrations import Schema
from dibs.stores.sqlite.tx import Tx
from dibs.stores.urls import prefix

T = TypeVar("T")


class _ThreadState(threading.local):
    # Set while this thread is inside `ctx.atomic`. Its calls on the store then join that transaction.
    handler: HandlerTransaction | None = None
    has_news_for_readers = False  # They are told once this thread's write has committed.


class Runner:
    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._clock = settings.clock or (lambda: time.time_ns() // 1_000)
        self._prefix = namespace_prefix = prefix(settings.namespace)
        self._sql = scripts.statements(self._prefix)
        self._thread = _ThreadState()
        self.listeners, self.readers = Listeners(), Listeners()
        self.database = Database(
            address.parse(settings.url), check=lambda connection: Schema(connection, namespace_prefix).state()
        )

    def read(self, action: Callable[[Tx], T]) -> T:
        if self._thread.handler:
            return self.write(action)

        def apply(connection: sqlite3.Connection) -> T:
            return action(Tx(connection, self._sql, self._clock()))

        return self._migrating(lambda: self.database.read(apply, self._deadline()), self.migrate)

    def write(self, action: Callable[[Tx], T], timeout: float | None = None) -> T:
        def apply(connection: sqlite3.Connection) -> T:
            return self._apply(connection, action)

        if handler := self._thread.handler:
            with self._translating(), handler.use():
                return transactions.in_savepoint(handler.connection, apply)
        result = self._migrating(
            lambda: self.database.write(apply, self._deadline(timeout)), self.migrate, timeout
        )
        self._tell_readers()
        return result

    def write_on(self, connection: Any, action: Callable[[Tx], T]) -> T:
        """Write on the application's connection. Any migration runs on it too, so it cannot deadlock."""
        if self._thread.handler and connection is self._thread.handler.guarded:
            return self.write(action)

        def locked(then: Callable[[sqlite3.Connection], Any]) -> Any:
            def run(_: object) -> Any:
                # Write first: SQLite does not wait for the lock for a transaction that has already read.
                try:
                    connection.execute(self._sql["take_write_lock"])
                except sqlite3.OperationalError as error:
                    if not errors.is_schema_mismatch(error):
                        raise
                return then(connection)

            return transactions.in_savepoint(connection, run)

        def write() -> Any:
            transactions.check_connection(connection, self.database.path)
            return transactions.join(connection, lambda: locked(lambda _: self._apply(connection, action)))

        result: T = self._migrating(write, lambda: locked(self._take_step))
        return result

    def append(self, params: InsertParams) -> Stored | None:
        """Store the task in the insert buffer. Returns None if it has to take the general path."""
        if self._thread.handler:
            return None

        def append(connection: sqlite3.Connection) -> Stored | None:
            # Read the counts first. A poll may count this task too, which would hide the next notification.
            before = [(listener, listener.seen) for listener in self.listeners.live()]
            now = self._clock()
            if not insert_buffer.append(connection, self._sql, params, now):
                return None
            for listener, seen in before:
                listener.notify(None if seen is None else seen + 1)
            return Stored(now, [None])

        try:
            return self.database.write_statement(append, time.monotonic() + self._timeout)
        except sqlite3.Error as error:
            if errors.is_schema_mismatch(error):
                return None
            raise errors.translate(error, self.database.path) from error

    @contextmanager
    def handler_transaction(self, budget: float, borrowed: Any = None) -> Iterator[HandlerTransaction]:
        """Open a transaction that this thread's calls join. It commits only if its `commit` has been set."""
        self._refuse_in_atomic("another ctx.atomic")
        self._ensure_schema()
        with self._translating():
            if borrowed is not None:
                transactions.check_connection(borrowed, self.database.path)
            handler = HandlerTransaction(self.database, self._deadline(), budget, borrowed)
        self._thread.handler = handler
        try:
            yield handler
        finally:
            self._thread.handler = None
            try:
                handler.end()
            except sqlite3.IntegrityError:  # A deferred constraint has failed, which is the handler's error.
                raise
            except sqlite3.Error as error:
                raise errors.translate(error, self.database.path) from error
            self._tell_readers()

    def migrate(self) -> MigrationProgress:
        self._refuse_in_atomic("migrating the store")
        with self._translating():
            # Look without the write lock first, so that waiting for older workers does not slow them down.
            found = self.database.read(
                lambda connection: migrations.progress(Schema(connection, self._prefix), self._clock()),
                self._deadline(),
            )
            if found.finished or found.waiting_for:
                return found
            return self.database.write(self._take_step, self._deadline())

    def drop(self) -> None:
        self._refuse_in_atomic("dropping the store")
        self._ensure_schema()
        with self._translating():
            self.database.write(lambda connection: Schema(connection, self._prefix).drop(), self._deadline())
        self.database.close(keep_memory=False)

    def close(self) -> None:
        self._refuse_in_atomic("closing the store")
        self.database.close()

    def _apply(self, connection: sqlite3.Connection, action: Callable[[Tx], T]) -> T:
        tx = Tx(connection, self._sql, self._clock())
        insert_buffer.flush(tx)
        result = action(tx)
        transitions.write_all(tx)
        self._thread.has_news_for_readers |= tx.notify_readers
        # This comes before the commit, but an exchange that it wakes has to wait for the write lock anyway.
        if tx.notify:
            for listener in self.listeners.live():
                listener.notify(tx.notifications + 1)
        return result

    def _tell_readers(self) -> None:
        """A reader does not wait for the write lock, so it must not be woken before the commit."""
        if self._thread.has_news_for_readers:
            self._thread.has_news_for_readers = False
            for listener in self.readers.live():
                listener.poll_now()

    def _migrating(
        self, call: Callable[[], T], step: Callable[[], MigrationProgress], timeout: float | None = None
    ) -> T:
        """Make the call. If it finds the tables missing or out of date, migrate and make it again."""
        try:
            try:
                return call()
            except errors.SchemaNotReady:
                pass
            finish(step, self._deadline(timeout))
            return call()
        except sqlite3.Error as error:
            raise errors.translate(error, self.database.path) from error

    def _ensure_schema(self) -> None:
        self.read(lambda _: None)

    def _take_step(self, connection: sqlite3.Connection) -> MigrationProgress:
        return migrations.take_step(Schema(connection, self._prefix), self._clock())

    def _deadline(self, timeout: float | None = None) -> float:
        return time.monotonic() + (timeout or self._timeout)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise errors.translate(error, self.database.path) from error

    def _refuse_in_atomic(self, what: str) -> None:
        if self._thread.handler:
            raise InvalidState(f"{what} inside ctx.atomic would wait on its own write lock; do it afterwards")
