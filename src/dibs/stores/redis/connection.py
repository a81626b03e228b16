"""A redis-py connection that keeps to one deadline for a whole call, and never sends anything twice.

redis-py opens it and signs in. Calls then go straight through hiredis, because redis-py's own layers would
add a fifth to the store's CPU time for an enqueue.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
import time
from typing import Any, ClassVar

import hiredis
import redis
from redis.connection import AbstractConnection, DefaultParser

from dibs.errors import ConfigError
from dibs.stores.redis.address import Address, Node

Word = bytes | str | int
_READ_SIZE = 65_536
# The default selector would take a descriptor for each connection. Windows has no poll.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Connection(AbstractConnection):
    """Raises `RedisError` or `OSError`. After any but a `ResponseError`, it must not be used again."""

    def __init__(self, address: Address, deadline: float, **options: Any) -> None:
        super().__init__(protocol=2, socket_timeout=None, parser_class=_Parser, **options)
        self._address, self._deadline = address, deadline
        # Otherwise redis-py sends CLIENT SETINFO, which a narrow ACL refuses and logs.
        self.lib_name = self.lib_version = self.driver_info = None
        self._replies = hiredis.Reader(protocolError=redis.InvalidResponse, replyError=redis.ResponseError)
        self._received = bytearray(options.get("socket_read_size", _READ_SIZE))

    def call(self, deadline: float, *words: Word) -> Any:
        self.send(deadline, *words)
        return self.receive(deadline)

    def send(self, deadline: float, *words: Word) -> None:
        self._socket.deadline = deadline
        self._socket.sendall(hiredis.pack_command(words))  # type: ignore[arg-type]

    def receive(self, deadline: float) -> Any:
        self._socket.deadline = deadline
        while (reply := self._replies.gets()) is False:
            if not (size := self._socket.recv_into(self._received)):
                raise redis.ConnectionError("the server closed the connection")
            self._replies.feed(self._received, 0, size)  # type: ignore[arg-type]
        if type(reply) is redis.ResponseError:
            raise reply
        return reply

    def is_readable(self, timeout: float = 0) -> bool:
        """Whether anything has arrived, or does in this many seconds. The end of the connection counts."""
        return bool(self._replies.has_data() or self._socket.pending() or self._socket.select(timeout))

    def close(self) -> None:
        """A forked child may close its copy of the parent's connection: redis-py then sends nothing."""
        self.disconnect()  # type: ignore[no-untyped-call]

    def interrupt(self) -> None:
        """End a wait in another thread."""
        with contextlib.suppress(OSError):
            # This goes beneath TLS, whose own shutdown would change state that the other thread is using.
            socket.socket.shutdown(self._socket.wrapped, socket.SHUT_RDWR)

    @property
    def socket_connect_timeout(self) -> float:
        # redis-py reads this for each address of a host. One that is silent must leave time for the next.
        return min(_time_left(self._deadline) / 2, self._address.connect_timeout)

    @socket_connect_timeout.setter
    def socket_connect_timeout(self, _: object) -> None:
        """redis-py assigns its default, which the deadline replaces."""

    def _connect(self) -> _DeadlineSocket:
        """redis-py's connection classes each supply this method, which opens the socket."""
        opened = super()._connect()  # type: ignore[no-untyped-call,safe-super]
        # redis-py's SSLConnection would trust the system's authorities as well as the URL's own.
        if tls := self._address.tls:
            # Wrapping takes over the descriptor, so this closes the socket only after an early failure.
            with opened as plain:
                plain.settimeout(_time_left(self._deadline))
                try:
                    opened = tls.wrap_socket(plain, server_hostname=self.host)
                except ssl.SSLCertVerificationError as error:
                    raise ConfigError(
                        f"url: the certificate of {self._address.shown} is not trusted "
                        f"({error.verify_message}); name its authority with ?ssl_ca_certs=FILE, "
                        "or skip the check with ?ssl_cert_reqs=none"
                    ) from None
        self._socket = _DeadlineSocket(opened, self._deadline)
        return self._socket


class _TcpConnection(Connection, redis.Connection):
    pass


class _UnixConnection(Connection, redis.UnixDomainSocketConnection):
    host = port = ""  # redis-py 8 reads these when it reports a timeout


def connect(address: Address, node: Node, options: dict[str, Any], deadline: float) -> Connection:
    """A connection that has signed in and selected its database."""
    connection: Connection
    if address.kind == "unix":
        options = {name: value for name, value in options.items() if name != "socket_keepalive"}
        connection = _UnixConnection(address, deadline, path=node[0], **options)
    else:
        connection = _TcpConnection(address, deadline, host=node[0], port=node[1], **options)
    connection.connect()  # type: ignore[no-untyped-call]
    return connection


class _Parser(DefaultParser):  # type: ignore[misc,valid-type]
    # Every error reply becomes a ResponseError with its whole text. redis-py would cut off the code.
    EXCEPTION_CLASSES: ClassVar[dict[str, Any]] = {}


class _DeadlineSocket:
    """A socket's own timeout starts anew with each read, so a reply that trickles in would never end."""

    def __init__(self, wrapped: socket.socket, deadline: float) -> None:
        self.wrapped = wrapped
        self.deadline = deadline
        # Only TLS holds bytes that a poll does not see.
        self.pending = getattr(wrapped, "pending", lambda: 0)
        selector = _Selector()
        selector.register(wrapped.fileno(), selectors.EVENT_READ)
        self.select = selector.select

    def sendall(self, data: bytes) -> None:
        self._apply_deadline()
        sent = self.wrapped.send(data)
        while sent < len(data):
            self._apply_deadline()
            sent += self.wrapped.send(memoryview(data)[sent:])

    def recv_into(self, buffer: bytearray) -> int:
        self._apply_deadline()
        return self.wrapped.recv_into(buffer)

    def _apply_deadline(self) -> None:
        left, current = self.deadline - time.monotonic(), self.wrapped.gettimeout()
        # Setting a timeout is a system call, so the last one is kept if it is within 1%.
        if not (current and 0.99 * left <= current <= 1.01 * left):
            self.wrapped.settimeout(_time_left(self.deadline))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def _time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left
