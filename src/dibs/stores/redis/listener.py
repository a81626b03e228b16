"""Notifications on Redis: a subscription to the namespace's channel."""

from __future__ import annotations

import os
import threading
import time

from dibs.errors import DibsError, StoreUnavailable
from dibs.stores.redis import errors
from dibs.stores.redis.connection import Connection
from dibs.stores.redis.server import Server

# Seconds between checks of the connection. A dead one looks like a quiet one until something is sent.
CHECK_AFTER = 15.0


class Listener:
    def __init__(self, server: Server, channel: str, timeout: float) -> None:
        self._server = server
        self._channel = channel
        self._timeout = timeout
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._checked_at = 0.0
        self._closed = False
        self._waiting = threading.Lock()

    def wait(self, timeout: float) -> bool:
        try:
            with self._waiting:
                return not self._closed and self._wait(timeout)
        except (*errors.FAULTS, DibsError) as error:
            self._disconnect()
            if self._closed:
                return False
            cause = errors.translate(error, self._server.address)
            raise StoreUnavailable(f"cannot listen for notifications: {cause}") from None
        finally:
            if self._closed:
                self._disconnect()

    def close(self) -> None:
        self._closed = True
        if (connection := self._connection) and self._pid == os.getpid():
            connection.interrupt()
        # Otherwise the waiting thread closes it, so that it never reads a descriptor that has been reused.
        if not self._waiting.locked():
            self._disconnect()

    def _wait(self, timeout: float) -> bool:
        now = time.monotonic()
        connection = self._connection
        if connection is None or self._pid != os.getpid():
            self._pid = os.getpid()
            self._connection = self._server.connect(now + self._timeout)
            self._subscribe(self._connection, now)
            return True
        notified = now - self._checked_at > CHECK_AFTER and self._subscribe(connection, now)
        # After the first notification, those that have already arrived are merged with it.
        while connection.is_readable(0 if notified else max(now + timeout - time.monotonic(), 0)):
            notified |= connection.receive(time.monotonic() + self._timeout)[0] == b"message"
        return notified

    def _subscribe(self, connection: Connection, now: float) -> bool:
        """Returns whether a notification came first. Repeating this checks the connection without PING."""
        self._checked_at = now
        return bool(connection.call(now + self._timeout, "SUBSCRIBE", self._channel)[0] == b"message")

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
