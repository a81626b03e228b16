"""A handler's own transaction, which commits with its step. It locks nothing of the queue's until then."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import psycopg
from psycopg import pq

from dibs.core.records import Step, Verdict
from dibs.errors import DibsError, InvalidState, StoreUnavailable
from dibs.stores.contract import Work
from dibs.stores.postgres import failures, wire
from dibs.stores.postgres.connection import Connection
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.pool import Pool

Answer = tuple[Verdict, Step | None]

_LONGEST_IDLE = 2**31 - 1
_ENDED = "ctx.atomic commits for you, together with the step; do not end its transaction"


class LentConnection(psycopg.Connection[Any]):
    def commit(self) -> NoReturn:
        raise InvalidState(_ENDED)

    rollback = close = commit

    def __exit__(self, *_: object) -> None:
        pass


class Lender:
    def __init__(self, database: Database) -> None:
        self._db = database
        # Apart from the store's own, which a handler's settings must not reach.
        self._pool = Pool(database.address.params, loans=32)

    def atomic(self, task_id: str, token: str, name: str, work: Work, budget: float) -> Answer:
        def check() -> Answer | None:
            answer: Answer | None = self._db.call("check_step", (task_id, token, name), Answer)
            return answer

        if answer := check():
            return answer
        # A lease: by then a frozen handler has lost its claim, and its locks would hold up the next attempt.
        idle = 3 * budget
        try:
            with self._transaction(idle) as connection:
                value, inserts = self._lend(connection, work, idle)
                return self._commit(connection, (task_id, token, name, value, wire.inserts(inserts)))
        except wire.Superseded:
            if answer := check():
                return answer
            raise StoreUnavailable("the step was refused, and its writes were rolled back") from None

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _transaction(self, idle: float) -> Iterator[Connection]:
        sql, deadline = self._db.sql(), self._db.deadline()
        with ExitStack() as stack:
            with self._db.translated():
                connection = stack.enter_context(self._pool.connection("loans", deadline))
                connection.run(deadline, sql["begin_atomic"] % min(max(idle * 1_000, 1), _LONGEST_IDLE))
            try:
                yield connection
            except Exception:
                # Closing would do it too, but the locks must be gone before the caller goes on.
                with suppress(*failures.FAULTS):
                    connection.run(self._db.deadline(), "ROLLBACK")
                raise

    def _lend(self, connection: Connection, work: Work, idle: float) -> Any:
        lent = LentConnection(connection.raw)
        lent.prepare_threshold = None  # a pooler may not keep prepared statements
        try:
            done = work(lent)
            if connection.idle:
                raise InvalidState(_ENDED)
            if connection.raw.transaction_status == pq.TransactionStatus.INERROR:
                raise InvalidState("an error inside ctx.atomic aborted its transaction; let that error out")
            # A deferred constraint fails here, as the handler's own error.
            try:
                connection.run(self._db.deadline(max(idle, self._db.timeout)), self._db.sql()["check_atomic"])
            except TimeoutError as error:
                raise failures.translate(error, self._db.address.shown) from None
            return done
        except (psycopg.Error, DibsError) as error:
            if failures.code(error) == "25P03":
                raise TimeoutError(
                    f"ctx.atomic left its transaction idle for {idle:.3g} s, a whole lease, and was rolled "
                    "back; do slow work before it"
                ) from None
            if failures.code(error) in ("DB004", "34000"):
                raise InvalidState(_ENDED) from None
            if isinstance(error, psycopg.Error) and connection.raw.status == pq.ConnStatus.BAD:
                raise failures.translate(error, self._db.address.shown) from None
            raise
        finally:
            # From here on it is a closed connection to whoever kept it.
            lent.pgconn = pq.PGconn.connect_start(b"=")
            lent.pgconn.finish()

    def _commit(self, connection: Connection, args: tuple[object, ...]) -> Answer:
        sql, deadline, now = self._db.sql(), self._db.deadline(), self._db.now()
        with self._db.translated():
            quoted = connection.literal(wire.encode(args))
            values = "NULL" if now is None else now, self._db.patience(deadline), quoted
            try:
                reply: bytes | str = connection.run(deadline, sql["end_atomic"] % values)[-1][0] or b""
            except psycopg.Error as error:
                if failures.code(error) != "DB002":
                    raise
                reply = error.diag.message_detail or ""
        answer: Answer = wire.decode(reply, Answer)
        return answer
