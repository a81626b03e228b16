"""Finding the server that holds a namespace, and running scripts on it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

from hiredis import ReplyError

from dibs.errors import StoreUnavailable
from dibs.stores.redis import failures, topology
from dibs.stores.redis.address import Deployment
from dibs.stores.redis.connection import Connection, Word, pack, unless_error
from dibs.stores.redis.scripts import Mode, Script, script

_MOST_IDLE = 32
# Of the time left, so that the server's count of replicas comes back before the deadline.
_WAIT_SHARE = 0.8


class Server:
    """Opens as many connections as there are calls at once. It has no lock for a fork to leave held.

    The primary is located for each new connection, and every failure closes the connections, so a failover
    needs no more than another try.
    """

    def __init__(self, deployment: Deployment, tag: str, clock: Callable[[], int] | None) -> None:
        self.address = deployment.server
        self._clock = clock
        self._replicas = deployment.wait
        self._locator = topology.locator(deployment, tag)
        # While a cluster moves a slot, its keys are split between two nodes, and a script would fail
        # half-way. The second key never exists, which makes the node refuse the script before it starts.
        self._keys = (b"2", f"{{{tag}}}:meta".encode(), f"{{{tag}}}:absent".encode())
        self._idle: list[Connection] = []
        self._pid = os.getpid()

    def run(self, script: Script, timeout: float, arguments: tuple[Word, ...]) -> Any:
        deadline, idle, connection = time.monotonic() + timeout, self._idle, None
        words = (*self._keys, self._clock() if self._clock else b"", *arguments)
        try:
            connection = self._take(deadline)
            reply = connection.trade(deadline, pack((b"EVALSHA", script.sha, *words)))
            if type(reply) is ReplyError:
                if not str(reply).startswith("NOSCRIPT"):
                    raise reply
                reply = connection.call(deadline, b"EVAL", script.source, *words)
            if self._replicas and script.writes:
                self._await_replicas(connection, deadline)
        except BaseException as error:
            self._fail(connection, error)
        self._keep(connection, idle)
        return self._accepted(reply) if type(reply) is list else reply

    def ask(self, timeout: float, *words: Word) -> Any:
        """The answer to a command, or None if the server will not give it."""
        deadline, idle, connection = time.monotonic() + timeout, self._idle, None
        try:
            connection = self._take(deadline)
            reply = connection.trade(deadline, pack(words))
        except BaseException as error:
            self._fail(connection, error)
        self._keep(connection, idle)
        return None if type(reply) is ReplyError else reply

    def connect(self, deadline: float) -> Connection:
        """A connection of the caller's own. Raises `failures.FAULTS` as they are."""
        connection = None
        address = self._locator.locate(deadline) if self._locator else self.address
        try:
            connection = Connection(address, deadline)
            self._greet(connection, deadline)
        except BaseException:
            if connection:
                connection.close()
            if self._locator:
                self._locator.doubt()
            raise
        return connection

    def close(self) -> None:
        """Connections in use close when their calls end."""
        idle, self._idle = self._idle, []
        while connection := _pop(idle):
            connection.close()

    def _greet(self, connection: Connection, deadline: float) -> None:
        # A replica would answer reads, with what may be old.
        if self._locator and b"replica" in connection.call(deadline, "HELLO", 2):
            raise StoreUnavailable(f"{self.address.shown} leads to a replica; a failover may be under way")
        greeting = script("greet", Mode.UNDECLARED).source
        self._accepted(connection.call(deadline, b"EVAL", greeting, *self._keys, self._replicas))

    def _await_replicas(self, connection: Connection, deadline: float) -> None:
        patience = max(1, int((deadline - time.monotonic()) * _WAIT_SHARE * 1_000))
        touch = pack((b"EVAL", script("touch", Mode.WRITES).source, *self._keys))
        unless_error(connection.trade(deadline, touch + pack((b"WAIT", self._replicas, patience))))
        if (acknowledged := connection.receive(deadline)) < self._replicas:
            raise StoreUnavailable(
                f"{self.address.shown} took the write, but only {acknowledged} of {self._replicas} replicas "
                "acknowledged it in time; bring the replicas back, or lower wait"
            )

    def _accepted(self, reply: Any) -> Any:
        if type(reply) is list and type(reply[0]) is bytes:
            raise failures.refusal(reply, self.address)
        return reply

    def _take(self, deadline: float) -> Connection:
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        while connection := _pop(self._idle):
            if not connection.stirred():
                return connection
            connection.close()
        return self.connect(deadline)

    def _keep(self, connection: Connection, idle: list[Connection]) -> None:
        """`idle` is the list as the call began, which a `close` meanwhile has replaced."""
        if idle is self._idle and len(idle) < _MOST_IDLE:
            idle.append(connection)
        else:
            connection.close()

    def _fail(self, connection: Connection | None, error: BaseException) -> NoReturn:
        # Its reply may still come, and the next call would take that for its own.
        if connection:
            connection.close()
        if not isinstance(error, (*failures.FAULTS, StoreUnavailable)):
            raise error
        # The others lead to the same silent or demoted server.
        self.close()
        if connection and self._locator:
            self._locator.doubt()
        if isinstance(error, StoreUnavailable):
            raise error
        raise failures.translate(error, self.address) from None


def _pop(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None
