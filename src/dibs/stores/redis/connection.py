"""One socket to one server. Every use has a deadline, and nothing is ever sent twice."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any

import hiredis

from dibs.stores.redis.address import Address

Word = bytes | str | int

# Its type stub allows only one word.
pack: Callable[[Any], bytes] = hiredis.pack_command

_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LONGEST_POLL = 3_600.0


class Connection:
    """Raises `OSError`, or hiredis's `ReplyError` and `ProtocolError`."""

    def __init__(self, address: Address, deadline: float) -> None:
        self._socket = _dial(address, deadline)
        # A socket with a timeout costs two more system calls for each send and each receive.
        self._socket.setblocking(False)
        # It holds a whole TLS record, so none waits unseen by `poll`. hiredis's stub knows no bytearray.
        self._buffer: Any = bytearray(65_536)
        self._reader = hiredis.Reader()
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        try:
            if address.username:
                self.call(deadline, "AUTH", address.username, address.password)
            elif address.password:
                self.call(deadline, "AUTH", address.password)
            if address.db:
                self.call(deadline, "SELECT", address.db)
        except BaseException:
            self.close()
            raise

    def call(self, deadline: float, *words: Word) -> Any:
        return unless_error(self.trade(deadline, pack(words)))

    def receive(self, deadline: float) -> Any:
        return unless_error(self.trade(deadline, b""))

    def trade(self, deadline: float, data: bytes) -> Any:
        """Send any data, and return the next reply, even if it is an error."""
        reader, buffer = self._reader, self._buffer
        if data:
            left = _left(deadline)
            try:
                sent = self._socket.send(data)
            except _NOT_YET:
                sent = 0
            if sent < len(data):
                self._socket.settimeout(left)
                self._socket.sendall(memoryview(data)[sent:])
                self._socket.setblocking(False)
        while (reply := reader.gets()) is False:
            if not self._poll.poll(min(_left(deadline), _LONGEST_POLL) * 1_000):
                continue
            try:
                size = self._socket.recv_into(buffer)
            except _NOT_YET:
                continue
            if not size:
                raise ConnectionResetError("the server closed the connection")
            reader.feed(buffer, 0, size)
        return reply

    def discard_received(self) -> None:
        while self._reader.gets() is not False:
            pass

    def stirred(self) -> bool:
        """Whether there is something to read. On an idle connection, that is its end."""
        return bool(self._poll.poll(0))

    def interrupt(self) -> None:
        """End a `receive` in another thread."""
        with contextlib.suppress(OSError):
            # Beneath TLS, whose own shutdown would change state that the other thread is using.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """Sends nothing, so a forked child may close its copy of the parent's connection."""
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self.close()


def unless_error(reply: Any) -> Any:
    if isinstance(reply, hiredis.ReplyError):
        raise reply
    return reply


def _left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def _dial(address: Address, deadline: float) -> socket.socket:
    if address.port is None:
        return _reach(socket.AF_UNIX, address.host, _left(deadline))
    places = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    while True:
        family, *_, place = places.pop(0)
        try:
            # An address that never answers must leave time for the next.
            plain = _reach(family, place, _left(deadline) / (len(places) + 1))
            break
        except OSError:
            if not places:
                raise
    try:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.settimeout(_left(deadline))
        return address.tls.wrap_socket(plain, server_hostname=address.host) if address.tls else plain
    except BaseException:
        plain.close()
        raise


def _reach(family: int, place: Any, timeout: float) -> socket.socket:
    made = socket.socket(family, socket.SOCK_STREAM)
    try:
        made.settimeout(timeout)
        made.connect(place)
    except BaseException:
        made.close()
        raise
    return made
