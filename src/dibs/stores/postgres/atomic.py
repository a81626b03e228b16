"""A handler's own transaction, which commits with its step. It locks nothing of the queue's until then."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import psycopg
from psycopg import pq

from dibs.core.records import Step, Verdict
from dibs.errors import InvalidState, InvalidTask, StoreUnavailable
from dibs.stores.contract import StepWrite, Work
from dibs.stores.postgres import errors, wire
from dibs.stores.postgres.connection import Connection, lock_timeout
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.pool import Pool

Answer = tuple[Verdict, Step | None]

_LONGEST_IDLE = 2**31 - 1
_ENDED = "ctx.atomic commits for you, together with the step; do not end its transaction"


class GuardedConnection(psycopg.Connection[Any]):
    """The connection that a handler gets. It cannot end the transaction."""

    def commit(self) -> NoReturn:
        raise InvalidState(_ENDED)

    rollback = close = commit

    def __exit__(self, *_: object) -> None:
        pass


class _Borrowed(Connection):
    """The application's own connection, which keeps its settings and its adapters."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.raw = connection.pgconn
        self.driver = connection


@contextmanager
def _borrowing(connection: Any) -> Iterator[Connection]:
    if not isinstance(connection, psycopg.Connection):
        raise InvalidTask(f"connection: this store is PostgreSQL, but got a {type(connection).__name__}")
    borrowed = _Borrowed(connection)
    try:
        yield borrowed
    finally:
        if not borrowed.idle:  # A statement has not been answered, or the rollback has failed.
            connection.close()


@contextmanager
def _lending(connection: Connection) -> Iterator[psycopg.Connection[Any]]:
    if isinstance(connection, _Borrowed):
        yield connection.driver
        return
    guarded = GuardedConnection(connection.raw)
    guarded.prepare_threshold = None  # a pooler may not keep prepared statements
    try:
        yield guarded
    finally:
        # Swap in a closed connection, in case the handler has kept a reference.
        guarded.pgconn = pq.PGconn.connect_start(b"=")
        guarded.pgconn.finish()


class HandlerTransactions:
    def __init__(self, database: Database) -> None:
        self._db = database
        # A separate pool, so that settings which a handler changes never reach the store's own calls.
        self._pool = Pool(database.address.params, handlers=32)

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float, borrowed: Any = None
    ) -> Answer:
        args = {"task_id": task_id, "token": token, "name": name}

        def check() -> Answer | None:
            reply = self._db.call("check_step", args, wire.StepReply)
            return wire.saved_step(reply) if reply else None

        if answer := check():
            return answer
        # This is one lease. By then a frozen handler has lost its claim, and its locks would hold up the
        # next attempt.
        idle = 3 * budget
        try:
            with self._transaction(idle, borrowed) as connection:
                step = self._run_handler(connection, work, idle)
                reply = self._commit(connection, wire.step_write(step))
                return wire.saved_step(reply, step.write.steps[0].value)
        except wire.Superseded:
            if answer := check():
                return answer
            raise StoreUnavailable("the step was refused, and its writes were rolled back") from None

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _transaction(self, idle: float, borrowed: Any) -> Iterator[Connection]:
        sql, deadline = self._db.sql(), self._db.deadline()
        with ExitStack() as stack:
            with self._db.translated():
                connection = stack.enter_context(
                    self._pool.connection("handlers", deadline) if borrowed is None else _borrowing(borrowed)
                )
                connection.run(deadline, sql["begin_atomic"] % min(max(idle * 1_000, 1), _LONGEST_IDLE))
            try:
                yield connection
            except Exception:
                # Closing would roll back too, but the locks must be gone before the caller goes on.
                with suppress(*errors.DRIVER_ERRORS):
                    connection.run(self._db.deadline(), "ROLLBACK")
                raise

    def _run_handler(self, connection: Connection, work: Work, idle: float) -> StepWrite:
        try:
            with _lending(connection) as lent:
                done = work(lent)
            if connection.idle:
                raise InvalidState(_ENDED)
            if connection.raw.transaction_status == pq.TransactionStatus.INERROR:
                raise InvalidState("an error inside ctx.atomic aborted its transaction; let that error out")
            # A deferred constraint fails here, as the handler's own error.
            try:
                connection.run(self._db.deadline(max(idle, self._db.timeout)), self._db.sql()["check_atomic"])
            except TimeoutError as error:
                raise errors.translate(error, self._db.address.shown) from None
            return done
        except Exception as raised:
            # An ORM wraps the driver's error in one of its own.
            is_wrapped = isinstance(connection, _Borrowed) and isinstance(raised.__cause__, psycopg.Error)
            cause = (is_wrapped and raised.__cause__) or raised
            if errors.code(cause) == "25P03":  # idle_in_transaction_session_timeout
                raise TimeoutError(
                    f"ctx.atomic left its transaction idle for {idle:.3g} s, a whole lease, and was rolled "
                    "back; do slow work before it"
                ) from None
            if errors.code(cause) in ("DB004", "34000"):  # The handler sent COMMIT or ROLLBACK itself.
                raise InvalidState(_ENDED) from None
            if isinstance(cause, psycopg.Error) and connection.raw.status == pq.ConnStatus.BAD:
                raise errors.translate(cause, self._db.address.shown) from None
            raise

    def _commit(self, connection: Connection, args: wire.Args) -> wire.StepReply:
        sql, deadline, now = self._db.sql(), self._db.deadline(), self._db.now()
        with self._db.translated():
            quoted = connection.literal(wire.encode(args))
            values = "NULL" if now is None else now, lock_timeout(deadline), quoted
            try:
                reply: bytes | str = connection.run(deadline, sql["end_atomic"] % values)[-1][0] or b""
            except psycopg.Error as error:
                if errors.code(error) != "DB002":  # Anything but a refusal.
                    raise
                reply = error.diag.message_detail or ""
        answer: wire.StepReply = wire.decode(reply, wire.StepReply)
        return answer
