"""Running scripts on the server that holds a namespace, over a pool of connections."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

from redis import ResponseError

from dibs.errors import StoreUnavailable
from dibs.stores.redis import errors
from dibs.stores.redis.address import Address
from dibs.stores.redis.connection import Connection, Word, connect
from dibs.stores.redis.scripts import Mode, Script, script
from dibs.stores.redis.topology import Discovery

_MAX_IDLE = 32
# WAIT gets this share of the time left, so that its count of replicas comes back before the deadline.
_WAIT_SHARE = 0.8


class Server:
    """Gives each call a connection to itself, so no call waits for another's request or reply.

    The primary is looked up for each new connection, and a failed call closes the pool, so a failover needs
    only another try. Unlike redis-py's pools, this one has no lock that a fork could leave held.
    """

    def __init__(self, address: Address, tag: str, clock: Callable[[], int] | None) -> None:
        self.address = address
        self._clock = clock
        self._discovery = Discovery(address, tag) if address.kind in ("sentinel", "cluster") else None
        # While a cluster moves a slot, its keys are split between two nodes, and a script would fail
        # half-way. The second key never exists, which makes the node refuse the script before it starts.
        self._keys = (b"2", f"{{{tag}}}:meta".encode(), f"{{{tag}}}:absent".encode())
        self._idle: list[Connection] = []
        self._pid = os.getpid()

    def run(self, script: Script, timeout: float, *arguments: bytes) -> Any:
        """Run the script once, and return its reply. Raises a `DibsError` if it fails or refuses."""
        deadline = time.monotonic() + timeout
        words = (*self._keys, self._clock() if self._clock else b"", *arguments)
        connection, pool = self._take(deadline), self._idle
        try:
            try:
                reply = connection.call(deadline, b"EVALSHA", script.sha, *words)
            except ResponseError as error:
                if not str(error).startswith("NOSCRIPT"):
                    raise
                reply = connection.call(deadline, b"EVAL", script.source, *words)
            if self.address.wait and script.writes:
                self._await_replicas(connection, deadline)
        except BaseException as error:
            self._fail(connection, error)
        self._give_back(connection, pool)
        return self._accepted(reply)

    def ask(self, timeout: float, *words: Word) -> Any:
        """The answer to a command, or None if the server will not give it."""
        deadline = time.monotonic() + timeout
        connection, pool = self._take(deadline), self._idle
        try:
            reply = connection.call(deadline, *words)
        except ResponseError:
            reply = None
        except BaseException as error:
            self._fail(connection, error)
        self._give_back(connection, pool)
        return reply

    def connect(self, deadline: float) -> Connection:
        """A new connection to the primary, which the caller must close."""
        address, discovery, connection = self.address, self._discovery, None
        node = discovery.find_primary(deadline) if discovery else address.nodes[0]
        try:
            connection = connect(address, node, address.options, deadline)
            # A replica would answer reads, and its data may be out of date.
            if discovery and b"replica" in connection.call(deadline, "HELLO", 2):
                raise StoreUnavailable(f"{address.shown} leads to a replica; a failover may be under way")
            greeting = script("connection/greet", Mode.UNDECLARED).source
            self._accepted(connection.call(deadline, b"EVAL", greeting, *self._keys, address.wait))
        except BaseException as error:
            # The open connections are kept. After a change of password, they are the only ones that work.
            if connection:
                connection.close()
            if discovery:
                discovery.rotate()
            raise errors.translate(error, address) from None
        return connection

    def close(self) -> None:
        """Connections in use close when their calls end."""
        idle, self._idle = self._idle, []
        while connection := _pop(idle):
            connection.close()

    def _await_replicas(self, connection: Connection, deadline: float) -> None:
        wanted, milliseconds = self.address.wait, int((deadline - time.monotonic()) * _WAIT_SHARE * 1_000)
        connection.send(deadline, b"EVAL", script("connection/touch", Mode.WRITES).source, *self._keys)
        connection.send(deadline, b"WAIT", wanted, max(1, milliseconds))
        connection.receive(deadline)
        if (acknowledged := connection.receive(deadline)) < wanted:
            raise StoreUnavailable(
                f"{self.address.shown} took the write, but only {acknowledged} of {wanted} replicas "
                "acknowledged it in time; bring the replicas back, or lower wait"
            )

    def _accepted(self, reply: Any) -> Any:
        """The reply, unless it is a refusal, which is a list that starts with a word."""
        if type(reply) is list and type(reply[0]) is bytes:
            raise errors.refusal(reply, self.address)
        return reply

    def _take(self, deadline: float) -> Connection:
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        while connection := _pop(self._idle):
            # An idle connection has something to read only if the server has closed it.
            if not connection.is_readable():
                return connection
            connection.close()
        return self.connect(deadline)

    def _give_back(self, connection: Connection, pool: list[Connection]) -> None:
        # If the pool was closed during the call, there is a new list in its place.
        if pool is self._idle and len(pool) < _MAX_IDLE:
            pool.append(connection)
        else:
            connection.close()

    def _fail(self, connection: Connection, error: BaseException) -> NoReturn:
        # Its reply may still come, and the next call would take that for its own.
        connection.close()
        if isinstance(error, (*errors.FAULTS, StoreUnavailable)):
            # The other connections lead to the same silent or demoted server.
            self.close()
            if self._discovery:
                self._discovery.rotate()
        raise errors.translate(error, self.address) from None


def _pop(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None
