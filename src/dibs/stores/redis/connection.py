"""A redis-py connection that keeps to one deadline for a whole call, and never sends anything twice."""

from __future__ import annotations

import contextlib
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


class Connection(AbstractConnection):
    """Raises `RedisError` or `OSError`. After any but a `ResponseError`, it must not be used again."""

    def __init__(self, address: Address, deadline: float, **options: Any) -> None:
        super().__init__(protocol=2, socket_timeout=None, parser_class=_Parser, **options)
        self._address, self._deadline = address, deadline
        # Otherwise redis-py sends CLIENT SETINFO, which a narrow ACL refuses and logs.
        self.lib_name = self.lib_version = self.driver_info = None

    def call(self, deadline: float, *words: Word) -> Any:
        self.send(deadline, *words)
        return self.read_response()

    def send(self, deadline: float, *words: Word) -> None:
        self._socket.deadline = deadline
        # redis-py's own packer would first convert each word in Python.
        self.send_packed_command((hiredis.pack_command(words),), check_health=False)  # type: ignore[no-untyped-call,arg-type]

    def receive(self, deadline: float) -> Any:
        self._socket.deadline = deadline
        return self.read_response()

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
        self._timeout: float | None = None
        # redis-py uses these two before every call, and `__getattr__` is slow. Only TLS has pending bytes.
        self.fileno = wrapped.fileno
        self.pending = getattr(wrapped, "pending", lambda: 0)

    def settimeout(self, timeout: float | None) -> None:
        """redis-py sets a timeout while it checks for data, and then None, which restores the deadline."""
        self._timeout = timeout

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._apply_deadline()
            rest = rest[self.wrapped.send(rest) :]

    def recv_into(self, buffer: bytearray) -> int:
        if self._timeout is None:
            self._apply_deadline()
        else:
            self.wrapped.settimeout(self._timeout)
        return self.wrapped.recv_into(buffer)

    def _apply_deadline(self) -> None:
        left, current = _time_left(self.deadline), self.wrapped.gettimeout()
        # Setting a timeout is a system call, so the last one is kept if it is within 1%.
        if current is None or abs(current - left) > left / 100:
            self.wrapped.settimeout(left)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def _time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left
