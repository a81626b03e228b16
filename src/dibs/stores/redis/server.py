"""Finding the server that holds a namespace, and running scripts on it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import hiredis

from dibs.stores.redis import failures
from dibs.stores.redis.address import Address
from dibs.stores.redis.connection import Connection, Word
from dibs.stores.redis.scripts import Mode, Script, script

# Given a deadline, where the namespace's primary is now. It is asked for each new connection, and every
# failure closes the connections, so a failover needs no more than another answer.
Locate = Callable[[float], Address]

_MOST_IDLE = 32


class Server:
    """Opens as many connections as there are calls at once. It has no lock for a fork to leave held."""

    def __init__(self, address: Address, locate: Locate, key: str) -> None:
        self.address = address
        self._locate = locate
        self._key = key
        self._idle: list[Connection] = []
        self._pid = os.getpid()

    def run(self, script: Script, timeout: float, *arguments: Word) -> bytes:
        def evaluate(connection: Connection, deadline: float) -> Any:
            try:
                return connection.call(deadline, b"EVALSHA", script.sha, 1, self._key, *arguments)
            except hiredis.ReplyError as error:
                if not str(error).startswith("NOSCRIPT"):
                    raise
            return connection.call(deadline, b"EVAL", script.source, 1, self._key, *arguments)

        return self._accepted(self._use(evaluate, timeout))

    def ask(self, timeout: float, *words: Word) -> Any:
        """The answer to a command, or None if the server will not give it."""

        def call(connection: Connection, deadline: float) -> Any:
            try:
                return connection.call(deadline, *words)
            except hiredis.ReplyError:
                return None

        return self._use(call, timeout)

    def connect(self, deadline: float) -> Connection:
        """A connection of the caller's own. Raises `failures.FAULTS` as they are."""
        connection = Connection(self._locate(deadline), deadline)
        try:
            greeting = script("greet", Mode.UNDECLARED).source
            self._accepted(connection.call(deadline, b"EVAL", greeting, 1, self._key))
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        """Connections in use close when their calls end."""
        idle, self._idle = self._idle, []
        while connection := _pop(idle):
            connection.close()

    def _accepted(self, reply: bytes | list[bytes]) -> bytes:
        if isinstance(reply, list):
            raise failures.refusal(reply, self.address)
        return reply

    def _use(self, action: Callable[[Connection, float], Any], timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        idle = self._idle
        while (connection := _pop(idle)) and connection.stirred():
            connection.close()
        try:
            connection = connection or self.connect(deadline)
            reply = action(connection, deadline)
        except BaseException as error:
            # Its reply may still come, and the next call would take that for its own.
            if connection:
                connection.close()
            if not isinstance(error, failures.FAULTS):
                raise
            # The others lead to the same silent or demoted server.
            self.close()
            raise failures.translate(error, self.address) from None
        if idle is self._idle and len(idle) < _MOST_IDLE:
            idle.append(connection)
        else:
            connection.close()
        return reply


def _pop(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None
