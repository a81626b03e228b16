"""Hints on PostgreSQL: LISTEN, on a connection that has been shown to hear."""

from __future__ import annotations

import os
import secrets
import threading
import time

from dibs.errors import DibsError, StoreUnavailable
from dibs.stores.postgres.connection import Connection
from dibs.stores.postgres.database import Database

# A connection that has died in silence looks like one with no news, until it is asked something.
_PING_AFTER = 15.0
_ECHO_WITHIN = 1.0
_DEAF_FOR = 60.0


class Deaf(StoreUnavailable):
    def __init__(self) -> None:
        super().__init__("LISTEN hears nothing, as behind a pooler in transaction mode, so workers poll")


class Listener:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._ping_at = self._deaf_until = 0.0
        self._closed = False
        self._waiting = threading.Lock()
        self._hanging_up = threading.Lock()

    def wait(self, timeout: float) -> bool:
        with self._waiting:
            try:
                with self._db.translated():
                    return not self._closed and self._wait(timeout)
            except DibsError as error:
                self._hang_up()
                if self._closed:
                    return False
                if isinstance(error, Deaf):
                    raise
                raise StoreUnavailable(f"cannot listen for hints: {error}") from None
            finally:
                if self._closed:
                    self._hang_up()

    def close(self) -> None:
        self._closed = True
        with self._hanging_up:
            if self._connection and self._pid == os.getpid():
                self._connection.interrupt()
        # Otherwise the waiting thread does, so that libpq is never freed under it.
        if self._waiting.acquire(blocking=False):
            self._hang_up()
            self._waiting.release()

    def _wait(self, timeout: float) -> bool:
        now, connection = time.monotonic(), self._connection
        if connection is None or self._pid != os.getpid():
            self._listen()
            return True
        if now > self._ping_at:
            connection.run(self._db.deadline(), "SELECT")
            self._ping_at = now + _PING_AFTER
        return bool(connection.notifications(now + timeout))

    def _listen(self) -> None:
        if time.monotonic() < self._deaf_until:
            raise Deaf
        deadline, probe = self._db.deadline(), f"dibs_probe_{secrets.token_hex(8)}"
        self._pid, self._connection = os.getpid(), None
        self._connection = connection = Connection(self._db.address.params, deadline)
        # A pooler accepts LISTEN and then delivers nothing, so only an echo proves it.
        connection.run(deadline, f"LISTEN {probe}")
        with self._db.connection(deadline) as other:
            other.run(deadline, f"NOTIFY {probe}")
        heard = connection.notifications(min(deadline, time.monotonic() + _ECHO_WITHIN))
        connection.run(self._db.deadline(), f"UNLISTEN {probe}")
        if not heard:
            self._deaf_until = time.monotonic() + _DEAF_FOR
            raise Deaf
        connection.run(deadline, f"LISTEN {self._db.prefix}__notifications")
        self._ping_at = time.monotonic() + _PING_AFTER

    def _hang_up(self) -> None:
        with self._hanging_up:
            connection, self._connection = self._connection, None
            if connection and self._pid == os.getpid():
                connection.close()
