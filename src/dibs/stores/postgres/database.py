"""A namespace in a database: finding or making it, and calling its functions."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from dibs.core.exchange import Reply
from dibs.core.records import InsertParams
from dibs.errors import ConfigError
from dibs.stores import migrations
from dibs.stores.contract import Settings
from dibs.stores.migrations import MigrationProgress
from dibs.stores.postgres import errors, wire
from dibs.stores.postgres.address import Address, checked_schema
from dibs.stores.postgres.connection import Connection, lock_timeout
from dibs.stores.postgres.migrations import Migrator
from dibs.stores.postgres.pool import Pool
from dibs.stores.postgres.scripts import Statements, sections
from dibs.stores.urls import prefix

log = logging.getLogger("dibs.store")

T = TypeVar("T")

_OLDEST_SERVER = 14
# Seconds after which a client opens the namespace again, which marks its function set as still in use.
_REOPEN_AFTER = 3_600.0
# Milliseconds that a call waits for a lock while it holds a connection that other calls need. The second
# applies while calls are being blocked, so that many of them together delay nobody for long.
_FIRST_WAIT, _CONTENDED_WAIT = 100, 10
_CONTENDED_FOR = 1.0  # seconds after a call was last blocked
_RETRY_PAUSE = 0.1  # seconds, at most, between tries of a blocked call that has no connection to wait on


class Database:
    def __init__(self, settings: Settings) -> None:
        self.address = Address(settings.url)
        self.timeout = settings.timeout
        self.prefix = prefix(settings.namespace)
        self._clock = settings.clock
        self._pool = Pool(
            self.address.params, calls=8, exchanges=8, overlaps=8, waits=4, retries=4, migrations=2
        )
        self._sql: Statements | None = None
        self._contended_until = self._reopen_at = 0.0

    def deadline(self, timeout: float | None = None) -> float:
        return time.monotonic() + (timeout or self.timeout)

    def now(self) -> int | None:
        """None leaves it to the server."""
        return self._clock() if self._clock else None

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except errors.DRIVER_ERRORS as error:
            if errors.lacks_namespace(error):
                self._sql = None
            raise errors.translate(error, self.address.shown) from None

    @contextmanager
    def connection(
        self, deadline: float, purpose: str = "calls", otherwise: str = ""
    ) -> Iterator[Connection]:
        with self.translated(), self._pool.connection(purpose, deadline, otherwise) as connection:
            yield connection

    def call(self, operation: str, args: wire.Args, shape: Any, deadline: float | None = None) -> Any:
        """Call an operation. If a lock blocks it, it goes on waiting apart from the client's other calls."""
        deadline, encoded = deadline or self.deadline(), wire.encode(args)
        purpose, otherwise = "exchanges" if operation == "exchange" else "calls", ""
        while True:
            try:
                return wire.decode(self._try(operation, encoded, deadline, purpose, otherwise), shape)
            except wire.Busy:
                # Timing out on the briefest wait proves little, and must not keep the waits brief for good.
                if otherwise or not self._contended:
                    self._note_blocked()
                if deadline - time.monotonic() < self.timeout / 4:
                    raise
            if otherwise:
                time.sleep(_RETRY_PAUSE * random.random())
            elif purpose == "calls":
                # A few blocked calls wait on the server. The rest try again and again, so that each goes
                # ahead once its own lock is free, whatever the others wait for.
                purpose, otherwise = "waits", "retries"

    def exchange_during(self, args: wire.Args, work: Callable[[], T], deadline: float) -> tuple[Reply, T]:
        """Have the server make an exchange while this thread does `work`, and return both results."""
        sql, encoded = self.sql(deadline), wire.encode(args)
        with self.connection(deadline, "overlaps") as connection:
            self._check_sequences(connection, sql, deadline)
            connection.send(deadline, sql["serve"], self._params("exchange", lock_timeout(deadline), encoded))
            result = work()
            reply = connection.receive(deadline)[0][0] or b""
        try:
            return wire.decode(reply, Reply), result
        except wire.Busy:
            return self.call("exchange", args, Reply, deadline), result

    def try_call(self, operation: str, args: wire.Args, shape: Any) -> Any:
        """As `call`, but returns None, with nothing done, if a lock blocks it."""
        try:
            return wire.decode(self._try(operation, wire.encode(args), self.deadline(), "calls"), shape)
        except wire.Busy:
            self._note_blocked()
            return None

    def enqueue_one(self, task: InsertParams) -> int | None:
        """The fast insert. Returns the time, or None if it stored nothing and the general call is needed."""
        if (params := wire.fast_insert(self.now(), task)) is None:
            return None
        deadline = self.deadline()
        sql = self.sql(deadline)
        with self.connection(deadline) as connection:
            if self._contended:
                return None  # It would wait longer for a lock than the general call now does.
            self._check_sequences(connection, sql, deadline)
            try:
                now = connection.run(deadline, sql["enqueue_one"], params)[0][0]
            except errors.DRIVER_ERRORS as error:
                if not errors.is_lock_timeout(error):
                    raise
                self._note_blocked()
                return None
        return None if now is None else int(now)

    def sql(self, deadline: float | None = None) -> Statements:
        """The namespace's statements. The namespace is first created or migrated, if it needs to be."""
        while not (sql := self._sql) or time.monotonic() > self._reopen_at:
            self.reopen(deadline)
        return sql

    def reopen(self, deadline: float | None = None) -> None:
        """Find the namespace again, and finish any migration that it needs."""
        deadline = deadline or self.deadline()
        # No step starts in the last quarter of the time, so that the error can say what is being waited for.
        migrations.finish(lambda: self.migrate(deadline), deadline - (deadline - time.monotonic()) / 4)

    def migrate(self, deadline: float) -> MigrationProgress:
        with self.connection(deadline, "migrations") as connection:
            sql = self._locate(connection, deadline)
            progress = Migrator(connection, sql, deadline, self.now()).migrate()
        if progress.finished:
            self._sql, self._reopen_at = sql, time.monotonic() + _REOPEN_AFTER
        return progress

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

    def _try(self, operation: str, args: bytes, deadline: float, purpose: str, otherwise: str = "") -> bytes:
        sql = self.sql(deadline)
        with self.connection(deadline, purpose, otherwise) as connection:
            self._check_sequences(connection, sql, deadline)
            wait = lock_timeout(deadline)
            if connection.purpose in ("calls", "retries"):
                wait = min(wait, _CONTENDED_WAIT if self._contended else _FIRST_WAIT)
            return connection.run(deadline, sql["serve"], self._params(operation, wait, args))[0][0] or b""

    def _params(self, operation: str, wait: int, args: bytes) -> list[bytes | None]:
        now = self.now()
        return [operation.encode(), None if now is None else b"%d" % now, b"%d" % wait, args]

    @property
    def _contended(self) -> bool:
        return time.monotonic() < self._contended_until

    def _note_blocked(self) -> None:
        self._contended_until = time.monotonic() + _CONTENDED_FOR

    def _check_sequences(self, connection: Connection, sql: Statements, deadline: float) -> None:
        """Done once for each new connection, because the URL may now lead to a copy of the database."""
        if not connection.checked:
            if connection.texts(deadline, sql["repair_sequences"]) == ["t"]:
                log.warning("%s was copied without its sequences, so fences jump ahead", self.address.shown)
            connection.checked = True

    def _locate(self, connection: Connection, deadline: float) -> Statements:
        chosen = self.address.schema.encode() if self.address.schema else None
        schema, version, encoding = connection.texts(
            deadline, sections("statements.sql")["locate"], (chosen, f"{self.prefix}__meta".encode())
        )
        if (major := int(version) // 10_000) < _OLDEST_SERVER:
            raise ConfigError(f"url: dibs needs PostgreSQL {_OLDEST_SERVER} or later, but this is {major}")
        if encoding != "UTF8":
            raise ConfigError(f"url: the database's encoding is {encoding}; make one with ENCODING 'UTF8'")
        if not schema:
            raise ConfigError("url: the role may use no schema on its search path; name one with ?schema=")
        return Statements(checked_schema(schema), self.prefix)
