"""A namespace in a database: finding or making it, and calling its functions."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from dibs.errors import ConfigError, StoreUnavailable
from dibs.records import Draft
from dibs.stores.contract import Settings
from dibs.stores.postgres import failures, wire
from dibs.stores.postgres.address import Address, checked_schema
from dibs.stores.postgres.connection import Connection
from dibs.stores.postgres.pool import Pool
from dibs.stores.postgres.statements import VERSION, Statements, locating
from dibs.stores.urls import prefix

T = TypeVar("T")

_OLDEST_SERVER = 14
_ALONE_FOR = 60.0  # seconds without asking for a second connection, after one was refused


class Database:
    def __init__(self, settings: Settings) -> None:
        self.address = Address(settings.url)
        self.timeout = settings.timeout
        self.prefix = prefix(settings.namespace)
        self._clock = settings.clock
        self._pool = Pool(self.address.params, calls=8, exchanges=8, beside=8)
        self._sql: Statements | None = None
        self._alone_until = 0.0

    def deadline(self, timeout: float | None = None) -> float:
        return time.monotonic() + (timeout or self.timeout)

    def now(self) -> int | None:
        """None leaves it to the server."""
        return self._clock() if self._clock else None

    @staticmethod
    def patience(deadline: float) -> int:
        """Milliseconds that the server may wait for a lock, leaving it time to say so."""
        return max(int((deadline - time.monotonic()) * 800), 1)

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except failures.FAULTS as error:
            if failures.lacks_namespace(error):
                self._sql = None
            raise failures.translate(error, self.address.shown) from None

    @contextmanager
    def connection(self, deadline: float, purpose: str = "calls") -> Iterator[Connection]:
        with self.translated(), self._pool.connection(purpose, deadline) as connection:
            yield connection

    def call(self, operation: str, args: Sequence[object], shape: Any, deadline: float | None = None) -> Any:
        deadline = deadline or self.deadline()
        encoded = wire.encode(args)
        while True:
            with self.connection(deadline, "exchanges" if operation == "exchange" else "calls") as connection:
                self._send(connection, operation, encoded, deadline)
                reply = connection.receive(deadline)[0][0]
            try:
                return wire.decode(reply or b"", shape)
            except wire.Busy:
                if deadline - time.monotonic() < self.timeout / 4:
                    raise

    def call_twice(
        self,
        operation: str,
        first: Sequence[object],
        second: Sequence[object],
        shape: type[T],
        deadline: float,
    ) -> tuple[T, T] | None:
        """Two calls at once, each on a connection of its own. Makes neither if it can have only one."""
        if (now := time.monotonic()) < self._alone_until:
            return None
        with self.connection(deadline, "exchanges") as main, ExitStack() as stack:
            try:
                beside = stack.enter_context(self.connection(now + (deadline - now) / 4, "beside"))
            except (StoreUnavailable, ConfigError):
                self._alone_until = now + _ALONE_FOR
                return None
            self._send(beside, operation, wire.encode(first), deadline)
            self._send(main, operation, wire.encode(second), deadline)
            # The long reply first: until it is read, a pooler may have no server for the other call.
            long, short = main.receive(deadline)[0][0], beside.receive(deadline)[0][0]

        def answer(reply: bytes | None, args: Sequence[object]) -> Any:
            try:
                return wire.decode(reply or b"", shape)
            except wire.Busy:
                return self.call(operation, args, shape, deadline)

        return answer(short, first), answer(long, second)

    def enqueue_lone(self, draft: Draft) -> int | None:
        """The time at which it was stored, or None if it was not and needs the general call."""
        if (params := wire.lone(self.now(), draft)) is None:
            return None
        deadline = self.deadline()
        with self.connection(deadline) as connection:
            sql = self._sql or self._open(connection, deadline)
            try:
                now = connection.run(deadline, sql["enqueue_lone"], params)[0][0]
            except failures.FAULTS as error:
                if not failures.lost_a_wait(error):
                    raise
                return None
        return None if now is None else int(now)

    def sql(self, *, afresh: bool = False) -> Statements:
        """The namespace's statements, once it exists."""
        if not afresh and (sql := self._sql):
            return sql
        deadline = self.deadline()
        with self.connection(deadline) as connection:
            return self._open(connection, deadline)

    def texts(self, statement: str) -> list[str]:
        sql, deadline = self.sql(), self.deadline()
        with self.connection(deadline) as connection:
            return connection.texts(deadline, sql[statement])

    def drop(self) -> None:
        deadline = self.deadline()
        with self.connection(deadline) as connection:
            sql, self._sql = self._sql or self._locate(connection, deadline), None
            connection.run(deadline, sql["drop"])

    def close(self) -> None:
        self._sql = None
        self._pool.close()

    def _send(self, connection: Connection, operation: str, args: bytes, deadline: float) -> None:
        sql, now = self._sql or self._open(connection, deadline), self.now()
        clock = None if now is None else b"%d" % now
        connection.send(
            deadline, sql["serve"], (operation.encode(), clock, b"%d" % self.patience(deadline), args)
        )

    def _locate(self, connection: Connection, deadline: float) -> Statements:
        chosen = self.address.schema.encode() if self.address.schema else None
        schema, version, encoding = connection.texts(
            deadline, locating(), (chosen, f"{self.prefix}__meta".encode())
        )
        if (major := int(version) // 10_000) < _OLDEST_SERVER:
            raise ConfigError(f"url: dibs needs PostgreSQL {_OLDEST_SERVER} or later, but this is {major}")
        if encoding != "UTF8":
            raise ConfigError(f"url: the database's encoding is {encoding}; make one with ENCODING 'UTF8'")
        if not schema:
            raise ConfigError("url: the role may use no schema on its search path; name one with ?schema=")
        return Statements(checked_schema(schema), self.prefix)

    def _open(self, connection: Connection, deadline: float) -> Statements:
        sql = self._locate(connection, deadline)
        if connection.texts(deadline, sql["exists"]) == ["f"]:
            connection.run(deadline, sql.creation())
        found = connection.run(deadline, sql["version"])
        if not found or not (version := found[0][0] or b"").isdigit():
            raise ConfigError(f"url: not a dibs database: {self.prefix}__meta was not made by dibs")
        if int(version) > VERSION:
            raise ConfigError(
                f"url: this namespace has schema version {int(version)}, newer than the {VERSION} that this "
                "dibs knows; upgrade dibs"
            )
        self._sql = sql
        return sql
