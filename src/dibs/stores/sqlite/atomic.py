"""A handler's turn at the write lock, ended by force if it would endanger other leases."""

from __future__ import annotations

import sqlite3
import threading
import time
from contextlib import suppress

from dibs.errors import InvalidState
from dibs.stores.sqlite.database import Database


class Loan:
    def __init__(self, database: Database, deadline: float, budget: float) -> None:
        self._database = database
        self._budget = budget
        self._lock = threading.Lock()
        self._stopped = self._overdue = self._abandoned = False
        self.connection = database.begin(deadline)
        self.connection.lent = True
        self._timer = threading.Timer(budget, self._call_in)
        self._timer.daemon = True
        self._timer.start()

    def check(self) -> None:
        """Raise unless the transaction is still the one that was lent."""
        if self._overdue:
            raise TimeoutError(
                f"ctx.atomic held SQLite's one write lock for over {self._budget:.3g} s, a third of the "
                "lease, and was rolled back; do slow work before it"
            )
        if not self.connection.in_transaction:
            raise InvalidState("the function given to ctx.atomic ended the transaction; leave that to dibs")

    def stop_timer(self) -> None:
        with self._lock:
            self._stopped = True
        self._timer.cancel()

    def end(self, *, commit: bool) -> None:
        self.stop_timer()
        self.connection.lent = False
        self.connection.row_factory = None
        if self._abandoned:
            self.connection.close()
        else:
            self._database.end(self.connection, commit=commit)

    @property
    def overdue(self) -> bool:
        return self._overdue

    def _call_in(self) -> None:
        with self._lock:
            if self._stopped:
                return
            self._overdue = True
            self.connection.interrupt()
            # In memory there is no second connection to go on with, and no other process to starve.
            if not self._database.path:
                return
            while not self._disarm():
                time.sleep(0.001)
            self._abandoned = True
            self._database.abandon()

    def _disarm(self) -> bool:
        # Read-only first: after the rollback, the handler's next statement would commit by itself.
        with suppress(sqlite3.Error):
            self.connection.execute("PRAGMA query_only = ON")
            if self.connection.in_transaction:
                self.connection.execute("ROLLBACK")
            return True
        return self._stopped
