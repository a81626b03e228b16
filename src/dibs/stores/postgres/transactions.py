"""Enqueueing and publishing on a connection of the caller's, inside whatever transaction it has open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import pq
from psycopg.rows import tuple_row

from dibs.core.records import InsertParams, Stored
from dibs.core.writes import NewMessage
from dibs.errors import InvalidTask
from dibs.stores.contract import Store
from dibs.stores.postgres import errors, wire
from dibs.stores.postgres.connection import lock_timeout
from dibs.stores.postgres.database import Database
from dibs.stores.threads import run_in_thread


class CallerTransactions:
    def __init__(self, store: Store, database: Database) -> None:
        self._store = store
        self._db = database
        self._identity = b""

    def enqueue(
        self, inserts: Sequence[InsertParams], connection: Any, messages: Sequence[NewMessage] = ()
    ) -> Stored:
        if isinstance(connection, psycopg.AsyncConnection):
            raise InvalidTask("connection: it is asynchronous; pass it to AsyncClient.enqueue or aenqueue")
        self._check(connection, psycopg.Connection)
        sql = self._db.sql()
        with self._translated(), psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
            identity, name = cursor.execute(sql["identify"]).fetchall()[0]
            if identity != self._identity:
                self._check_identity(identity, name)
            reply = cursor.execute(sql["join"], self._params(inserts, messages)).fetchall()[0][0]
        return wire.stored(self._store, inserts, wire.decode(reply, wire.EnqueueReply))

    async def aenqueue(
        self, inserts: Sequence[InsertParams], connection: Any, messages: Sequence[NewMessage] = ()
    ) -> Stored:
        self._check(connection, psycopg.AsyncConnection)
        sql = await run_in_thread(self._db.sql, owner=self._db)
        with self._translated():
            async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
                await cursor.execute(sql["identify"])
                identity, name = (await cursor.fetchall())[0]
                if identity != self._identity:
                    await run_in_thread(self._check_identity, identity, name, owner=self._db)
                await cursor.execute(sql["join"], self._params(inserts, messages))
                reply = (await cursor.fetchall())[0][0]
        return wire.stored(self._store, inserts, wire.decode(reply, wire.EnqueueReply))

    def _check(self, connection: Any, kind: type) -> None:
        if not isinstance(connection, kind):
            given = f"{type(connection).__module__}.{type(connection).__name__}"
            raise InvalidTask(f"connection: this store is PostgreSQL and needs psycopg 3, but got a {given}")
        status = connection.pgconn.transaction_status  # type: ignore[attr-defined]
        if status == pq.TransactionStatus.UNKNOWN:
            raise InvalidTask("connection: it is closed")
        if status == pq.TransactionStatus.INERROR:
            raise InvalidTask("connection: an error has aborted its transaction; roll that back first")

    def _check_identity(self, identity: bytes, name: bytes) -> None:
        """Raise unless the caller's connection is to the queue's database, which may have been restarted."""
        self._db.reopen()
        ours, our_name = (pq.Escaping().unescape_bytea(text.encode()) for text in self._db.texts("identify"))
        self._identity = ours
        # The caller's identity may be from before the namespace was created again.
        if identity not in (ours, ours.rpartition(b" ")[0]):
            where = "another server's" if name == our_name else "the"
            raise InvalidTask(
                f"connection: it is to {where} database {name.decode()!r}, but the queue is in "
                f"{self._db.address.shown}"
            )

    def _params(
        self, inserts: Sequence[InsertParams], messages: Sequence[NewMessage]
    ) -> tuple[int | None, int, bytes]:
        args = wire.encode(
            {"inserts": wire.inserts(inserts)} | ({"messages": list(messages)} if messages else {})
        )
        return self._db.now(), lock_timeout(self._db.deadline()), args

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # A caller who chose a strict isolation level has a retry that expects this serialization error.
            if errors.code(error) == "40001":
                raise
            if errors.code(error) == "25006":
                raise InvalidTask("connection: its transaction is read-only") from None
            raise errors.translate(error, self._db.address.shown) from None
