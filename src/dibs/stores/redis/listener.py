"""Hints on Redis: a subscription to the namespace's channel."""

from __future__ import annotations

import os
import threading
import time

from dibs.errors import DibsError, StoreUnavailable
from dibs.stores.redis import failures
from dibs.stores.redis.connection import Connection
from dibs.stores.redis.server import Server

# A connection that has died in silence looks like one with no news, until it is asked something.
PING_AFTER = 15.0


class Listener:
    def __init__(self, server: Server, channel: str, timeout: float) -> None:
        self._server = server
        self._channel = channel
        self._timeout = timeout
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._heard_at = 0.0
        self._closed = False
        self._waiting = threading.Lock()

    def wait(self, timeout: float) -> bool:
        try:
            with self._waiting:
                return not self._closed and self._wait(timeout)
        except (*failures.FAULTS, DibsError) as error:
            self._hang_up()
            if self._closed:
                return False
            cause = error if isinstance(error, DibsError) else failures.translate(error, self._server.address)
            raise StoreUnavailable(f"cannot listen for hints: {cause}") from None
        finally:
            if self._closed:
                self._hang_up()

    def close(self) -> None:
        self._closed = True
        if (connection := self._connection) and self._pid == os.getpid():
            connection.interrupt()
        # Otherwise the waiting thread closes it, so that it never reads a descriptor that has been reused.
        if not self._waiting.locked():
            self._hang_up()

    def _wait(self, timeout: float) -> bool:
        now = time.monotonic()
        connection = self._connection
        if connection is None or self._pid != os.getpid():
            self._pid = os.getpid()
            self._connection = self._server.connect(now + self._timeout)
            self._connection.call(now + self._timeout, "SUBSCRIBE", self._channel)
            self._heard_at = now
            return True
        if now - self._heard_at > PING_AFTER:
            hinted = connection.call(now + self._timeout, "PING")[0] == b"message"
            self._heard_at = now
            if hinted:
                return True
        try:
            while connection.receive(now + max(timeout, 0.001))[0] != b"message":
                pass
        except TimeoutError:
            return False
        connection.discard_received()
        self._heard_at = time.monotonic()
        return True

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
