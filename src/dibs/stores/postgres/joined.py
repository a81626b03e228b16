"""Enqueueing on a connection of the caller's, inside whatever transaction it has open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import psycopg
from psycopg import pq
from psycopg.rows import tuple_row

from dibs.core.records import InsertParams, Stored
from dibs.errors import InvalidTask
from dibs.stores.postgres import failures, long_keys, wire
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.statements import Statements
from dibs.stores.threads import run_in_thread


class Joiner:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._identity = b""

    def enqueue(self, inserts: Sequence[InsertParams], connection: Any) -> Stored:
        if isinstance(connection, psycopg.AsyncConnection):
            raise InvalidTask("connection: it is asynchronous; pass it to AsyncClient.enqueue or aenqueue")
        self._check(connection, psycopg.Connection)
        sql = self._prepare(inserts)
        with self._theirs(), psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
            identity, name, silently = cursor.execute(sql["identify"]).fetchall()[0]
            if identity != self._identity:
                self._recognise(identity, name)
            with connection.transaction() if _needs_block(connection, silently) else nullcontext():
                for statement, params in self._statements(sql, inserts, silently):
                    cursor.execute(statement, params)
                return _stored(cursor.fetchall())

    async def aenqueue(self, inserts: Sequence[InsertParams], connection: Any) -> Stored:
        self._check(connection, psycopg.AsyncConnection)
        sql = await run_in_thread(self._prepare, inserts, owner=self._db)
        with self._theirs():
            async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
                await cursor.execute(sql["identify"])
                identity, name, silently = (await cursor.fetchall())[0]
                if identity != self._identity:
                    await run_in_thread(self._recognise, identity, name, owner=self._db)
                async with connection.transaction() if _needs_block(connection, silently) else nullcontext():
                    for statement, params in self._statements(sql, inserts, silently):
                        await cursor.execute(statement, params)
                    return _stored(await cursor.fetchall())

    def _prepare(self, inserts: Sequence[InsertParams]) -> Statements:
        # Here, because the server's own refusal would abort the caller's transaction.
        long_keys.check(self._db, inserts)
        return self._db.sql()

    def _check(self, connection: Any, kind: type) -> None:
        if not isinstance(connection, kind):
            given = f"{type(connection).__module__}.{type(connection).__name__}"
            raise InvalidTask(f"connection: this store is PostgreSQL and needs psycopg 3, but got a {given}")
        status = connection.pgconn.transaction_status  # type: ignore[attr-defined]
        if status == pq.TransactionStatus.UNKNOWN:
            raise InvalidTask("connection: it is closed")
        if status == pq.TransactionStatus.INERROR:
            raise InvalidTask("connection: an error has aborted its transaction; roll that back first")

    def _recognise(self, identity: bytes, name: bytes) -> None:
        """Look again, since the server may have restarted or the namespace been dropped."""
        self._db.sql(afresh=True)
        ours, our_name = (
            pq.Escaping().unescape_bytea(text.encode()) for text in self._db.texts("identify")[:2]
        )
        self._identity = ours
        # Their answer may be from before the namespace was made again.
        if identity not in (ours, ours.rpartition(b" ")[0]):
            where = "another server's" if name == our_name else "the"
            raise InvalidTask(
                f"connection: it is to {where} database {name.decode()!r}, but the queue is in "
                f"{self._db.address.shown}"
            )

    def _statements(
        self, sql: Statements, inserts: Sequence[InsertParams], silently: bool
    ) -> list[tuple[str, Any]]:
        """The last one returns the reply. A full NOTIFY queue would fail the caller's commit."""
        patience, args = self._db.patience(self._db.deadline()), wire.encode([wire.inserts(inserts)])
        if not silently:
            return [(sql["join"], (self._db.now(), patience, args))]
        request = self._db.request("join", patience, args)
        return [(sql["put_request"], (request,)), (sql["call_silently"], None), (sql["get_reply"], None)]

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


def _needs_block(connection: Any, silently: bool) -> bool:
    """The statements of a silent call must share a transaction, even in autocommit mode."""
    return silently and connection.pgconn.transaction_status == pq.TransactionStatus.IDLE


def _stored(rows: list[tuple[Any, ...]]) -> Stored:
    stored: Stored = wire.decode(rows[0][0], Stored)
    return stored
