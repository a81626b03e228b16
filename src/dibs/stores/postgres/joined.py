"""Enqueueing on a connection of the caller's, inside whatever transaction it has open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import pq
from psycopg.rows import tuple_row

from dibs.errors import InvalidTask
from dibs.records import Draft, Stored
from dibs.stores.postgres import failures, wire
from dibs.stores.postgres.database import Database


class Joiner:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._identity = ["", ""]

    def enqueue(self, drafts: Sequence[Draft], connection: Any) -> Stored:
        if isinstance(connection, psycopg.AsyncConnection):
            raise InvalidTask("connection: it is asynchronous; pass it to AsyncClient.enqueue or aenqueue")
        self._check(connection, psycopg.Connection)
        sql = self._db.sql()
        with self._theirs(), psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
            found = list(cursor.execute(sql["identify"].encode()).fetchall()[0])
            if found != self._identity:
                self._recognise(found)
            return _stored(cursor.execute(sql["join"].encode(), self._params(drafts)).fetchall())

    async def aenqueue(self, drafts: Sequence[Draft], connection: Any) -> Stored:
        from asyncio import to_thread

        self._check(connection, psycopg.AsyncConnection)
        sql = await to_thread(self._db.sql)
        with self._theirs():
            async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
                await cursor.execute(sql["identify"].encode())
                if (found := list((await cursor.fetchall())[0])) != self._identity:
                    await to_thread(self._recognise, found)
                await cursor.execute(sql["join"].encode(), self._params(drafts))
                return _stored(await cursor.fetchall())

    def _check(self, connection: Any, kind: type) -> None:
        if not isinstance(connection, kind):
            given = f"{type(connection).__module__}.{type(connection).__name__}"
            raise InvalidTask(f"connection: this store is PostgreSQL and needs psycopg 3, but got a {given}")
        status = connection.pgconn.transaction_status  # type: ignore[attr-defined]
        if status == pq.TransactionStatus.UNKNOWN:
            raise InvalidTask("connection: it is closed")
        if status == pq.TransactionStatus.INERROR:
            raise InvalidTask("connection: an error has aborted its transaction; roll that back first")

    def _recognise(self, theirs: list[str]) -> None:
        """Look again, since the server may have restarted or the namespace been dropped."""
        self._db.sql(afresh=True)
        self._identity = ours = self._db.texts("identify")
        # Their answer may be from before the namespace was made again.
        if theirs[0] != ours[0] and theirs[0] != ours[0].rpartition(" ")[0]:
            where = "another server's" if theirs[1] == ours[1] else "the"
            raise InvalidTask(
                f"connection: it is to {where} database {theirs[1]!r}, but the queue is in "
                f"{self._db.address.shown}"
            )

    def _params(self, drafts: Sequence[Draft]) -> tuple[object, ...]:
        patience = self._db.patience(self._db.deadline())
        return self._db.now(), patience, wire.encode([wire.drafts(drafts)]).decode()

    @contextmanager
    def _theirs(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # Whoever chose a strict isolation level has a retry that waits for this very error.
            if failures.code(error) == "40001":
                raise
            if failures.code(error) == "25006":
                raise InvalidTask("connection: its transaction is read-only") from None
            raise failures.translate(error, self._db.address.shown) from None


def _stored(rows: list[tuple[Any, ...]]) -> Stored:
    stored: Stored = wire.decode(rows[0][0], Stored)
    return stored
