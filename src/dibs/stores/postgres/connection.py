"""One connection, driven through libpq directly so that every wait has a deadline."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.conninfo import conninfo_attempts, make_conninfo

from dibs.errors import ConfigError

# Seconds. This is enough for any one wait, and is within what `poll` accepts.
_LONGEST_WAIT = 86_400.0

# Windows has no `poll`, and elsewhere `select` fails on a process with many open files.
_READ, _WRITE = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)

Row = list[bytes | None]


def lock_timeout(deadline: float) -> int:
    """Milliseconds that the server may wait for a lock, which leaves it time to reply before the deadline."""
    return max(int((deadline - time.monotonic()) * 800), 1)


class Connection:
    def __init__(self, params: dict[str, Any], deadline: float) -> None:
        """Connect to the first suitable host, giving each its share of the time."""
        self.purpose = ""  # the share of the pool that it counts against
        self.checked = False  # whether the server's sequences have been looked at
        try:
            attempts = conninfo_attempts(params)
        except UnicodeError:
            raise ConfigError("url: a part of the host's name is empty or too long") from None
        failures: list[str] = []
        for left, attempt in zip(range(len(attempts), 0, -1), attempts, strict=True):
            self.raw = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
            now = time.monotonic()
            try:
                self._finish_connecting(now + (deadline - now) / left)
                return
            except BaseException as error:
                self.close()
                if not isinstance(error, psycopg.Error | TimeoutError):
                    raise
                failures.append(str(error))
        raise psycopg.OperationalError("; ".join(failures))

    def run(self, deadline: float, sql: str, params: Sequence[bytes | None] | None = None) -> list[Row]:
        """The first row of each statement that has one. Several statements cannot have `params`."""
        self.send(deadline, sql, params)
        return self.receive(deadline)

    def send(self, deadline: float, sql: str, params: Sequence[bytes | None] | None = None) -> None:
        raw = self.raw
        if params is None:
            raw.send_query(sql.encode())
        else:
            raw.send_query_params(sql.encode(), list(params))
        while raw.flush():
            self._wait(_READ | _WRITE, deadline)
            raw.consume_input()

    def receive(self, deadline: float) -> list[Row]:
        raw, rows, failure = self.raw, [], None
        while True:
            try:
                while raw.is_busy():
                    self._wait(_READ, deadline)
                    raw.consume_input()
            except psycopg.Error as error:
                raise failure or error from None
            if (result := raw.get_result()) is None:
                break
            if result.status == pq.ExecStatus.FATAL_ERROR:
                failure = failure or errors.error_from_result(result)
            elif result.ntuples:
                rows.append([result.get_value(0, column) for column in range(result.nfields)])
        if failure:
            raise failure
        return rows

    def texts(self, deadline: float, sql: str, params: Sequence[bytes | None] | None = None) -> list[str]:
        return [(value or b"").decode() for value in self.run(deadline, sql, params)[0]]

    def literal(self, text: bytes) -> str:
        """The text quoted for SQL, for a message of several statements."""
        return pq.Escaping(self.raw).escape_literal(text).decode()

    def notifications(self, deadline: float) -> list[bytes]:
        """The channels that have been notified, as soon as there are any; none at the deadline."""
        with suppress(TimeoutError):
            while True:
                self.raw.consume_input()
                if channels := [notice.relname for notice in iter(self.raw.notifies, None)]:
                    return channels
                self._wait(_READ, deadline)
        return []

    @property
    def idle(self) -> bool:
        return self.raw.transaction_status == pq.TransactionStatus.IDLE

    def usable(self) -> bool:
        """False if the server has sent something unasked, as it does before it closes the connection."""
        # Behind a pooler, notifications that were meant for another client can turn up here.
        while self.raw.notifies():
            pass
        return not self._poll(_READ, 0)

    def interrupt(self) -> None:
        """End a wait in another thread."""
        with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(self.raw.socket)) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.raw.finish()

    def _finish_connecting(self, deadline: float) -> None:
        state: int = pq.PollingStatus.WRITING
        while state != pq.PollingStatus.OK:
            if state == pq.PollingStatus.FAILED or self.raw.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError(self.raw.error_message.decode(errors="replace"))
            self._wait(_READ if state == pq.PollingStatus.READING else _WRITE, deadline)
            state = self.raw.connect_poll()
        self.raw.nonblocking = 1

    def _wait(self, events: int, deadline: float) -> None:
        if not self._poll(events, deadline - time.monotonic()):
            raise TimeoutError("it did not answer in time")

    def _poll(self, events: int, seconds: float) -> bool:
        handle, seconds = self.raw.socket, min(max(seconds, 0), _LONGEST_WAIT)
        if not hasattr(select, "poll"):
            reading, writing = ([handle] if events & event else [] for event in (_READ, _WRITE))
            # Windows reports a failure to connect in the third list.
            return any(select.select(reading, writing, writing, seconds))
        poller = select.poll()
        poller.register(handle, events)
        return bool(poller.poll(seconds * 1_000))
