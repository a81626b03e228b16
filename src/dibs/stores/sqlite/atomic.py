"""A handler's turn at the write lock, ended by force if it would endanger other leases."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

from dibs.errors import InvalidState
from dibs.stores.sqlite.database import Database
from dibs.stores.sqlite.lent import LentConnection


class Loan:
    def __init__(self, database: Database, deadline: float, budget: float) -> None:
        self._database = database
        self._budget = budget
        self._calling_in = threading.Lock()
        self._in_use = threading.RLock()
        self._stopped = self._overdue = self._returned = False
        self._cursors: WeakSet[sqlite3.Cursor] = WeakSet()
        self._timer = threading.Timer(budget, self._call_in)
        self._timer.daemon = True
        self.connection = database.begin(deadline)
        self.lent = LentConnection(self.connection, self.use, self._cursors)
        try:
            self._timer.start()
        except BaseException:
            self.end(commit=False)
            raise

    @contextmanager
    def use(self) -> Iterator[None]:
        """Hold the connection for one call, if its transaction is still the one that was lent."""
        with self._in_use:
            self._check_budget()
            if self._returned:
                raise InvalidState(
                    "this connection was lent by ctx.atomic, which has ended; use it only inside"
                )
            if not self.connection.in_transaction:
                raise InvalidState(
                    "an error inside ctx.atomic rolled back its transaction; let that error out"
                )
            try:
                yield
            except sqlite3.Error:
                self._check_budget()
                raise

    def stop_timer(self) -> None:
        with self._calling_in:
            self._stopped = True
        self._timer.cancel()

    def end(self, *, commit: bool) -> None:
        self.stop_timer()
        self._give_back(commit=commit)

    def _check_budget(self) -> None:
        if self._overdue:
            raise TimeoutError(
                f"ctx.atomic held SQLite's one write lock for over {self._budget:.3g} s, a third of the "
                "lease, and was rolled back; do slow work before it"
            )

    def _give_back(self, *, commit: bool) -> None:
        with self._in_use:
            if self._returned:
                return
            self._returned = True
            # A half-read cursor would keep an interrupt in force, and its snapshot open.
            for cursor in list(self._cursors):
                with suppress(sqlite3.Error):
                    cursor.close()
            self._database.end(self.connection, commit=commit)

    def _call_in(self) -> None:
        with self._calling_in:
            if self._stopped:
                return
            self._overdue = True
            while not self._in_use.acquire(timeout=0.005):
                self.connection.interrupt()
            try:
                self._give_back(commit=False)
            finally:
                self._in_use.release()
