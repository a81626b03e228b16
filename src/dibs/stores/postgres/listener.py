"""Notifications by LISTEN, on a connection that has first been shown to receive them."""

from __future__ import annotations

import os
import secrets
import threading
import time

from dibs.errors import DibsError, StoreUnavailable
from dibs.stores.postgres.connection import Connection
from dibs.stores.postgres.database import Database

# A broken connection can look like one with no notifications, so it is sent a query after this many seconds.
_PING_AFTER = 15.0
_ECHO_WITHIN = 1.0
_RETRY_AFTER = 60.0  # seconds before LISTEN is tried again, after it delivered nothing


class NotDelivered(StoreUnavailable):
    def __init__(self) -> None:
        super().__init__("LISTEN hears nothing, as behind a pooler in transaction mode, so workers poll")


class Listener:
    def __init__(self, database: Database, readers: bool = False) -> None:
        self._db = database
        self._readers = readers
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._ping_at = self._retry_at = 0.0
        self._closed = False
        self._waiting = threading.Lock()
        self._disconnecting = threading.Lock()

    def wait(self, timeout: float) -> bool:
        with self._waiting:
            try:
                with self._db.translated():
                    return not self._closed and self._wait(timeout)
            except DibsError as error:
                self._disconnect()
                if self._closed:
                    return False
                if isinstance(error, NotDelivered):
                    raise
                raise StoreUnavailable(f"cannot listen for notifications: {error}") from None
            finally:
                if self._closed:
                    self._disconnect()

    def close(self) -> None:
        self._closed = True
        with self._disconnecting:
            if self._connection and self._pid == os.getpid():
                self._connection.interrupt()
        # If a thread is waiting, that thread disconnects, so that the connection is never freed under it.
        if self._waiting.acquire(blocking=False):
            self._disconnect()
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
        if time.monotonic() < self._retry_at:
            raise NotDelivered
        deadline, probe = self._db.deadline(), f"dibs_probe_{secrets.token_hex(8)}"
        self._pid, self._connection = os.getpid(), None
        self._connection = connection = Connection(self._db.address.params, deadline)
        # A pooler accepts LISTEN and then delivers nothing, so only an echo proves it.
        connection.run(deadline, f"LISTEN {probe}")
        with self._db.connection(deadline) as other:
            other.run(deadline, f"NOTIFY {probe}")
        received = connection.notifications(min(deadline, time.monotonic() + _ECHO_WITHIN))
        connection.run(self._db.deadline(), f"UNLISTEN {probe}")
        if not received:
            self._retry_at = time.monotonic() + _RETRY_AFTER
            raise NotDelivered
        connection.run(
            deadline, f"LISTEN {self._db.prefix}__{'readers' if self._readers else 'notifications'}"
        )
        if self._readers:
            connection.run(deadline, self._db.sql(deadline)["join_readers"])
        self._ping_at = time.monotonic() + _PING_AFTER

    def _disconnect(self) -> None:
        with self._disconnecting:
            connection, self._connection = self._connection, None
            if connection and self._pid == os.getpid():
                connection.close()
