"""Lending Django's own connection to an atomic step, so that the ORM's writes commit with the step."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

from django.db import Error, OperationalError, connections, transaction

from dibs import InvalidState, StoreUnavailable, Unsupported
from dibs.contrib.django import testing, transactions

log = logging.getLogger("dibs.django")

test_turn = threading.RLock()


class Borrowed:
    """Django's connection for one try of a step. See `dibs.client.admin.BorrowedConnection`."""

    def __init__(self, alias: str, holds_store: bool, direct: bool) -> None:
        self.holds_store = holds_store
        self._db: Any = connections[alias]
        self._direct = direct
        self._callbacks: list[Any] = []  # what the step's function has given to `on_commit`

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        db = self._db
        with test_turn if testing.is_active() and not self.holds_store else contextlib.nullcontext():
            if not self._direct:
                self._check()
            if not self.holds_store:
                with transaction.atomic(db.alias):
                    yield db.connection
                return
            try:
                db.close_if_health_check_failed()
                db.ensure_connection()
            except OperationalError as error:
                raise StoreUnavailable(f"Django cannot connect to {db.alias!r}: {error}") from error
            try:
                with db.wrap_database_errors:  # A deferred constraint fails outside the ORM's own calls.
                    yield db.connection
            except BaseException:
                if not db.is_usable():  # A resend, or the handler's next query, connects again.
                    with contextlib.suppress(Error):
                        db.close()
                raise

    def _check(self) -> None:
        db = self._db
        if transactions.is_open(db, in_tests=True) or (transactions.is_manual(db) and not db.in_atomic_block):
            raise InvalidState(
                "atomic: it commits a transaction of its own, but one is already open; call it outside "
                "transaction.atomic() and other atomic steps, with AUTOCOMMIT on"
            )
        if (level := db.settings_dict["OPTIONS"].get("isolation_level")) and db.vendor == "postgresql":
            from psycopg import IsolationLevel

            if IsolationLevel(level) > IsolationLevel.READ_COMMITTED:
                raise Unsupported(
                    f"atomic: a step commits at READ COMMITTED, but {db.alias!r} has a stricter "
                    "isolation_level; leave that out of the worker's settings, and use select_for_update()"
                )

    @contextlib.contextmanager
    def around(self, connection: Any) -> Iterator[None]:
        db = self._db
        before = len(db.run_on_commit)
        with self._in_stores_transaction(connection) if self.holds_store else contextlib.nullcontext():
            yield
            if db.needs_rollback:
                raise InvalidState(
                    "atomic: its transaction is marked for rollback, so the step cannot be stored; let the "
                    "error out, or catch it outside a transaction.atomic() block"
                )
            if not (self.holds_store or self._direct):
                db.check_constraints()  # A real commit would, and here it comes after the step or never.
            if not self._direct:
                self._callbacks, db.run_on_commit[before:] = db.run_on_commit[before:], []

    @contextlib.contextmanager
    def _in_stores_transaction(self, connection: Any) -> Iterator[None]:
        """Have Django treat the store's transaction as an outer one, which it neither begins nor ends."""
        db, own = self._db, self._db.connection
        # On SQLite the store's connection wraps Django's. It refuses every statement once the step has run
        # out of time and been rolled back, when each would otherwise commit by itself.
        db.connection, db.autocommit = connection, False
        try:
            with transaction.atomic(db.alias, savepoint=False):
                yield
        finally:
            db.connection, db.autocommit, db.run_on_commit = own, True, []
            db.in_atomic_block = db.needs_rollback = db.closed_in_transaction = False

    def committed(self) -> None:
        for _, callback, _ in self._callbacks:
            try:
                callback()
            except Exception:
                log.exception("an on_commit callback failed after its atomic step was stored")
