"""A namespace in a database: finding or making it, and calling its functions."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from dibs.core.records import InsertParams
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores.contract import Settings
from dibs.stores.postgres import failures, wire
from dibs.stores.postgres.address import Address, checked_schema
from dibs.stores.postgres.connection import Connection
from dibs.stores.postgres.pool import Pool
from dibs.stores.postgres.statements import VERSION, Statements, locating
from dibs.stores.urls import prefix

T = TypeVar("T")

log = logging.getLogger("dibs.store")

_OLDEST_SERVER = 14
_ALONE_FOR = 60.0  # seconds without asking for a second connection, after one was refused
# Milliseconds that a call waits for a lock while it holds a connection that other calls need: at first, and
# then, while calls are being blocked, so briefly that many of them together delay nobody for long.
_FIRST_WAIT, _CROWDED_WAIT = 100, 10
_CROWDED_FOR = 1.0  # seconds after a call was last blocked
_RETRY_PAUSE = 0.1  # seconds, at most, between tries of a blocked call that has no connection to wait on


class Database:
    def __init__(self, settings: Settings) -> None:
        self.address = Address(settings.url)
        self.timeout = settings.timeout
        self.prefix = prefix(settings.namespace)
        self._clock = settings.clock
        self._pool = Pool(self.address.params, calls=8, exchanges=8, beside=8, waits=4, retries=4)
        self._sql: Statements | None = None
        self._alone_until = self._crowded_until = 0.0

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
            if failures.lacks_replica_identity(error) and (sql := self._sql):
                raise StoreUnavailable(failures.unpublishable(sql["identify_rows"])) from None
            raise failures.translate(error, self.address.shown) from None

    @contextmanager
    def connection(
        self, deadline: float, purpose: str = "calls", otherwise: str = ""
    ) -> Iterator[Connection]:
        with self.translated(), self._pool.connection(purpose, deadline, otherwise) as connection:
            yield connection

    def call(
        self,
        operation: str,
        args: Sequence[object],
        shape: Any,
        deadline: float | None = None,
        now: int | None = None,
    ) -> Any:
        """Call an operation. If a lock blocks it, it goes on waiting apart from the client's other calls.

        With `now`, the operation takes that as the time, and does not read the server's clock.
        """
        deadline, encoded = deadline or self.deadline(), wire.encode(args)
        purpose, otherwise = "exchanges" if operation == "exchange" else "calls", ""
        while True:
            try:
                return wire.decode(self._try(operation, encoded, deadline, purpose, otherwise, now), shape)
            except wire.Busy:
                # Losing only the brief wait proves little, and must not keep the waits brief for good.
                if otherwise or not self._crowded:
                    self._note_blocked()
                if deadline - time.monotonic() < self.timeout / 4:
                    raise
            if otherwise:
                time.sleep(_RETRY_PAUSE * random.random())
            elif purpose == "calls":
                # A few blocked calls wait on the server. The rest try again and again, so that each goes
                # ahead once its own lock is free, whatever the others wait for.
                purpose, otherwise = "waits", "retries"

    def try_call(self, operation: str, args: Sequence[object], shape: Any) -> Any:
        """As `call`, but returns None, with nothing done, if a lock blocks it."""
        try:
            return wire.decode(self._try(operation, wire.encode(args), self.deadline(), "calls"), shape)
        except wire.Busy:
            self._note_blocked()
            return None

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
            sql = self._ready(main, deadline)
            for connection, args in ((beside, first), (main, second)):
                params = self._params(operation, self.patience(deadline), wire.encode(args))
                connection.send(deadline, sql["serve"], params)
            # The long reply first: until it is read, a pooler may have no server for the other call.
            long, short = main.receive(deadline)[0][0], beside.receive(deadline)[0][0]

        def answer(reply: bytes | None, args: Sequence[object]) -> Any:
            try:
                return wire.decode(reply or b"", shape)
            except wire.Busy:
                return self.call(operation, args, shape, deadline)

        return answer(short, first), answer(long, second)

    def enqueue_lone(self, insert_params: InsertParams) -> int | None:
        """The time at which it was stored, or None if it was not and needs the general call."""
        if (params := wire.lone(self.now(), insert_params)) is None:
            return None
        deadline = self.deadline()
        with self.connection(deadline) as connection:
            if self._crowded:
                return None  # it would wait longer for a lock than the general call now does
            sql = self._ready(connection, deadline)
            try:
                now = connection.run(deadline, sql["enqueue_lone"], params)[0][0]
            except failures.FAULTS as error:
                if failures.lost_a_wait(error):
                    self._note_blocked()
                elif not failures.cannot_notify(error):
                    raise
                return None
        return None if now is None else int(now)

    def sql(self, *, afresh: bool = False) -> Statements:
        """The namespace's statements, once it exists."""
        if not afresh and (sql := self._sql):
            return sql
        deadline = self.deadline()
        with self.connection(deadline) as connection:
            self._open(connection, deadline)
            return self._ready(connection, deadline)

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

    def _try(
        self,
        operation: str,
        args: bytes,
        deadline: float,
        purpose: str,
        otherwise: str = "",
        now: int | None = None,
    ) -> bytes:
        with self.connection(deadline, purpose, otherwise) as connection:
            sql, patience = self._ready(connection, deadline), self.patience(deadline)
            if connection.purpose in ("calls", "retries"):
                patience = min(patience, _CROWDED_WAIT if self._crowded else _FIRST_WAIT)
            try:
                rows = connection.run(deadline, sql["serve"], self._params(operation, patience, args, now))
            except failures.FAULTS as error:
                if not failures.cannot_notify(error):
                    raise
                request = connection.literal(self.request(operation, patience, args, now))
                rows = connection.run(deadline, sql.silent_call(request))
            return rows[-1][0] or b""

    def request(self, operation: str, patience: int, args: bytes, now: int | None = None) -> bytes:
        """What the statement `call_silently` reads."""
        return b"[%s,%s]" % (wire.encode((operation, now or self.now(), patience)), args)

    def _params(
        self, operation: str, patience: int, args: bytes, now: int | None = None
    ) -> list[bytes | None]:
        now = now or self.now()
        return [operation.encode(), None if now is None else b"%d" % now, b"%d" % patience, args]

    @property
    def _crowded(self) -> bool:
        return time.monotonic() < self._crowded_until

    def _note_blocked(self) -> None:
        self._crowded_until = time.monotonic() + _CROWDED_FOR

    def _ready(self, connection: Connection, deadline: float) -> Statements:
        sql = self._sql or self._open(connection, deadline)
        # For each new connection, since the URL may lead to another server than it did.
        if not connection.checked:
            connection.use_standard_strings(deadline)
            if connection.texts(deadline, sql["sequences_behind"]) == ["t"]:
                connection.run(deadline, sql["advance_sequences"])
                log.warning("%s was copied without its sequences, so fences jump ahead", self.address.shown)
            connection.checked = True
        return sql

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
        connection.use_standard_strings(deadline)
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
