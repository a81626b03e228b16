"""The transaction of `ctx.atomic`, which is ended by force before it can cost other tasks their leases."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from weakref import WeakSet

from dibs.errors import InvalidState
from dibs.stores.sqlite.connection import Database
from dibs.stores.sqlite.guarded import GuardedConnection


@contextmanager
def _without_busy_handler(connection: sqlite3.Connection) -> Iterator[None]:
    """SQLite's own way of waiting loses to any steady writer, so the store's takes its place."""
    ((milliseconds,),) = connection.execute("PRAGMA busy_timeout").fetchall()
    connection.execute("PRAGMA busy_timeout = 0").fetchall()
    try:
        yield
    finally:
        connection.execute(f"PRAGMA busy_timeout = {milliseconds:d}").fetchall()


class HandlerTransaction:
    """Holds the write lock for a handler. After `budget` seconds, a timer thread rolls it back."""

    def __init__(
        self, database: Database, deadline: float, budget: float, borrowed: sqlite3.Connection | None = None
    ) -> None:
        self._database = database
        self._budget = budget
        self.commit = False  # whether `end` commits
        self._timer_lock = threading.Lock()
        self._in_use = threading.RLock()
        self._timer_stopped = self._overdue = self._ended = False
        self._cursors: WeakSet[sqlite3.Cursor] = WeakSet()
        self._timer = threading.Timer(budget, self._time_out)
        self._timer.daemon = True
        with _without_busy_handler(borrowed) if borrowed else nullcontext():
            self.connection = database.begin(deadline, borrowed)
        self.guarded = GuardedConnection(self.connection, self.use, self._cursors)
        try:
            self._timer.start()
        except BaseException:
            self.end()
            raise

    @contextmanager
    def use(self) -> Iterator[None]:
        """Hold the connection for one call, or raise if the transaction is over."""
        with self._in_use:
            self._check_budget()
            if self._ended:
                raise InvalidState(
                    "this connection came from ctx.atomic, which has ended; use it only inside"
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
        with self._timer_lock:
            self._timer_stopped = True
        self._timer.cancel()

    def end(self) -> None:
        self.stop_timer()
        self._finish(commit=self.commit)

    def _check_budget(self) -> None:
        if self._overdue:
            raise TimeoutError(
                f"ctx.atomic held SQLite's one write lock for over {self._budget:.3g} s, a third of the "
                "lease, and was rolled back; do slow work before it"
            )

    def _finish(self, *, commit: bool) -> None:
        with self._in_use:
            if self._ended:
                return
            self._ended = True
            # A half-read cursor would keep an interrupt in force, and its snapshot open.
            for cursor in list(self._cursors):
                with suppress(sqlite3.Error):
                    cursor.close()
            self._database.end(self.connection, commit=commit)

    def _time_out(self) -> None:
        with self._timer_lock:
            if self._timer_stopped:
                return
            self._overdue = True
            while not self._in_use.acquire(timeout=0.005):
                self.connection.interrupt()
            try:
                self._finish(commit=False)
            finally:
                self._in_use.release()
