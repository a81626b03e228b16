"""The store contract on SQLite: each method is one transaction."""

from __future__ import annotations

import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dibs.core.records import (
    Bundle,
    Change,
    Detail,
    Entry,
    Exchange,
    Finding,
    InsertParams,
    KeyValue,
    LimitState,
    Query,
    QueueCounts,
    Record,
    Reply,
    Status,
    Step,
    Stored,
    Verdict,
)
from dibs.errors import InvalidState, InvalidTask, Unsupported
from dibs.stores.contract import PAGE_BYTES, Settings, Work, read_answers
from dibs.stores.sqlite import (
    address,
    attempts,
    changes,
    doctor,
    failures,
    reads,
    rows,
    schema,
    tail,
    transfer,
)
from dibs.stores.sqlite.atomic import Loan
from dibs.stores.sqlite.database import Database
from dibs.stores.sqlite.enqueue import enqueue
from dibs.stores.sqlite.exchange import exchange
from dibs.stores.sqlite.listener import Listener
from dibs.stores.sqlite.statements import statements
from dibs.stores.sqlite.tx import Tx
from dibs.stores.urls import prefix

T = TypeVar("T")

# Whoever waited this long for the lock was not alone in waiting, and the others have leases to renew.
_STALL = 0.5


class _Local(threading.local):
    loan: Loan | None = None


class SQLiteStore:
    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._clock = settings.clock or (lambda: time.time_ns() // 1_000)
        self._prefix = prefix(settings.namespace)
        self._sql = statements(self._prefix)
        self._db = Database(address.parse(settings.url), self._prefix)
        self._listeners: tuple[weakref.ref[Listener], ...] = ()
        self._local = _Local()

    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        lone = len(inserts) == 1 and connection is None and tail.admits(inserts[0]) and not self._local.loan
        if lone and (stored := self._guarded(lambda: self._append(inserts[0]))):
            return stored

        def store(tx: Tx) -> tuple[int, list[Record | str | None]]:
            # Only the caller's connection can see its own transaction, so nothing can be left for later.
            room, newest = PAGE_BYTES if connection is None else sys.maxsize, tx.seq
            return tx.now, reads.answers(tx, enqueue(tx, inserts), newest, room)

        if connection is None or ((loan := self._local.loan) and connection is loan.lent):
            now, answers = self._write(store)
        else:
            now, answers = self._guarded(lambda: self._join(connection, store))
        return Stored(now, read_answers(self, answers))

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        asked = time.monotonic()
        reply = self._write(
            lambda tx: exchange(tx, request, recover=request.recover and time.monotonic() - asked < _STALL),
            timeout,
        )
        if request.claim_request:
            for listener in self._listening():
                listener.note_claim(filled=len(reply.jobs) == len(request.claim_request.tokens))
        return reply

    def await_turn(self, timeout: float) -> None:
        self._db.await_turn(time.monotonic() + timeout)

    def change(self, change: Change) -> list[Verdict]:
        return self._write(lambda tx: changes.change(tx, change))

    def signal(self, task_id: str, name: str, value: bytes) -> Verdict:
        return self._write(lambda tx: changes.signal(tx, task_id, name, value))

    def pause(self, queue: str, name: str, paused: bool) -> None:
        def write(tx: Tx) -> None:
            tx.run("pause" if paused else "resume", queue, name)
            tx.notify = not paused

        self._write(write)

    def log(self, task_id: str, token: str | None, request: str, data: bytes) -> Verdict:
        return self._write(lambda tx: attempts.log(tx, task_id, token, request, data))

    def progress(self, task_id: str, token: str, data: bytes) -> Verdict:
        return self._write(lambda tx: attempts.progress(tx, task_id, token, data))

    def steps(self, task_id: str, start: str = "") -> tuple[int, list[Step], str | None]:
        return self._read(lambda tx: (tx.now, *reads.steps(tx, task_id, start)))

    def history(self, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
        return self._read(lambda tx: reads.history(tx, task_id, start))

    def save_step(
        self, task_id: str, token: str, name: str, value: bytes, inserts: Sequence[InsertParams] = ()
    ) -> tuple[Verdict, Step | None]:
        return self._write(lambda tx: attempts.save_step(tx, task_id, token, name, value, inserts))

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float
    ) -> tuple[Verdict, Step | None]:
        self._refuse_in_loan("another ctx.atomic")
        loan = self._guarded(lambda: Loan(self._db, time.monotonic() + self._timeout, budget))
        self._local.loan, commit = loan, False
        try:
            # Nobody can take the task while this holds the write lock, so a stale claim need not run at all.
            verdict, step = self._write(
                lambda tx: (attempts.check(tx, task_id, token), tx.step(task_id, name))
            )
            if verdict is not Verdict.OK or step:
                commit = True
                return verdict, step if verdict is Verdict.OK else None
            value, inserts = work(loan.lent)
            loan.stop_timer()
            verdict, step = self.save_step(task_id, token, name, value, inserts)
            commit = verdict is Verdict.OK
            return verdict, step
        finally:
            self._local.loan = None
            self._guarded(lambda: loan.end(commit=commit))

    def watch(self, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
        return self._write(lambda tx: attempts.watch(tx, task_id, token, parents))

    def statuses(self, ids: Sequence[str]) -> list[Status | None]:
        return self._read(lambda tx: reads.statuses(tx, ids))

    def get(self, ids: Sequence[str], slim: bool = False, results: bool = False) -> list[Record | None]:
        return self._read(lambda tx: reads.get(tx, ids, slim=slim, results=results))

    def find(self, query: Query) -> list[Record]:
        return self._read(lambda tx: reads.find(tx, query))

    def detail(self, task_id: str, slim: bool = False, history: bool = True) -> Detail | None:
        return self._read(lambda tx: reads.detail(tx, task_id, slim=slim, with_history=history))

    def queue_counts(self) -> QueueCounts:
        return self._read(reads.queue_counts)

    def limit_states(self, after: str, limit: int) -> list[LimitState]:
        return self._read(
            lambda tx: [rows.to_limit_state(row) for row in tx.all("limit_states", after, limit)]
        )

    def key_values(self, kind: str) -> tuple[int, list[KeyValue]]:
        return self._read(lambda tx: (tx.now, [KeyValue(*row) for row in tx.all("key_values", kind, tx.now)]))

    def put_key_value(
        self,
        kind: str,
        name: str,
        value: bytes,
        ttl: int,
        expect: int | None = None,
        inserts: Sequence[InsertParams] = (),
    ) -> bool:
        def write(tx: Tx) -> bool:
            version = tx.value("key_value_version", kind, name, tx.now) or 0
            if expect not in (None, version):
                return False
            enqueue(tx, inserts)
            tx.run("put_key_value", kind, name, version + 1, tx.now, tx.now + ttl, value)
            return True

        return self._write(write)

    def dump(self, after: int, limit: int) -> list[Bundle]:
        return self._read(lambda tx: transfer.dump(tx, after, limit))

    def load(
        self, bundles: Sequence[Bundle], limit_states: Sequence[LimitState] = (), fence: int = 0
    ) -> list[Verdict]:
        return self._write(lambda tx: transfer.load(tx, bundles, limit_states, fence))

    def listen(self) -> Listener:
        listener = Listener((lambda: self._read(lambda tx: tx.notifications)) if self._db.path else None)
        self._listeners = (*(ref for ref in self._listeners if ref()), weakref.ref(listener))
        return listener

    def diagnose(self) -> list[Finding]:
        return self._read(lambda _: doctor.diagnose(self._db.address))

    def drop(self) -> None:
        def drop(connection: sqlite3.Connection) -> None:
            for table in schema.tables(connection, self._prefix):
                connection.execute('DROP TABLE "{}"'.format(table.replace('"', '""')))

        self._refuse_in_loan("dropping the store")
        self._guarded(lambda: self._transaction(drop, self._timeout))
        self._db.forget_schema()
        self._db.close(keep_memory=False)

    def close(self) -> None:
        self._refuse_in_loan("closing the store")
        self._db.close()

    def _refuse_in_loan(self, what: str) -> None:
        if self._local.loan:
            raise InvalidState(f"{what} inside ctx.atomic would wait on its own write lock; do it afterwards")

    def _guarded(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except sqlite3.Error as error:
            if failures.lacks_table(error):
                self._db.forget_schema()
            raise failures.translate(error, self._db.path) from error

    def _append(self, params: InsertParams) -> Stored | None:
        def append(connection: sqlite3.Connection) -> Stored | None:
            # Noted first, since a poll may count this task too, and that would hide the next hint.
            before = [(listener, listener.seen) for listener in self._listening()]
            now = self._clock()
            if not tail.append(connection, self._sql, params, now):
                return None
            for listener, seen in before:
                listener.poke(None if seen is None else seen + 1)
            return Stored(now, [None])

        return self._db.write_alone(append, time.monotonic() + self._timeout)

    def _apply(self, connection: sqlite3.Connection, action: Callable[[Tx], T]) -> T:
        tx = Tx(connection, self._sql, self._clock())
        tail.file(tx)
        result = action(tx)
        tx.flush()
        # Before the commit, but a woken exchange has to wait for this transaction's lock anyway.
        if tx.notify:
            for listener in self._listening():
                listener.poke(tx.notifications + 1)
        return result

    def _listening(self) -> list[Listener]:
        return [listener for ref in self._listeners if (listener := ref())]

    def _read(self, action: Callable[[Tx], T]) -> T:
        if self._local.loan:
            return self._write(action)
        deadline = time.monotonic() + self._timeout
        return self._guarded(
            lambda: self._db.read(
                lambda connection: action(Tx(connection, self._sql, self._clock())), deadline
            )
        )

    def _write(self, action: Callable[[Tx], T], timeout: float | None = None) -> T:
        def apply(connection: sqlite3.Connection) -> T:
            return self._apply(connection, action)

        def join(loan: Loan) -> T:
            with loan.use():
                return _in_savepoint(loan.connection, apply)

        if loan := self._local.loan:
            return self._guarded(lambda: join(loan))
        return self._guarded(lambda: self._transaction(apply, timeout or self._timeout))

    def _transaction(self, action: Callable[[sqlite3.Connection], T], timeout: float) -> T:
        connection, commit = self._db.begin(time.monotonic() + timeout), False
        try:
            result = action(connection)
            commit = True
            return result
        finally:
            self._db.end(connection, commit=commit)

    def _join(self, connection: Any, action: Callable[[Tx], T]) -> T:
        """Write inside the caller's transaction. This store's own connections would wait on it for ever."""
        if self._db.path is None:
            raise Unsupported("connection: memory:// is private, so no transaction of yours can include it")
        if not isinstance(connection, sqlite3.Connection):
            raise InvalidTask(f"connection: this store is SQLite, but got a {type(connection).__name__}")
        try:
            cursor = connection.cursor()
        except sqlite3.ProgrammingError as error:
            raise InvalidTask(f"connection: {error}") from None
        cursor.row_factory = None
        theirs = cursor.execute("PRAGMA database_list").fetchall()[0][2]
        if os.path.realpath(theirs) != os.path.realpath(self._db.path):
            raise InvalidTask(
                f"connection: it is to {theirs or ':memory:'}, but the queue is in {self._db.path}"
            )
        # As sqlite3 would before an INSERT, unless it is in autocommit mode.
        autocommit = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
        if not connection.in_transaction and not autocommit:
            connection.execute("BEGIN IMMEDIATE")

        def apply(connection: sqlite3.Connection) -> T:
            # Write first: SQLite does not wait for the lock on behalf of a transaction that has already read.
            try:
                connection.execute(self._sql["take_write_lock"])
            except sqlite3.OperationalError as error:
                if not failures.lacks_table(error):
                    raise
            schema.migrate(connection, self._prefix)
            return self._apply(connection, action)

        return _in_savepoint(connection, apply)


def _in_savepoint(connection: sqlite3.Connection, action: Callable[[sqlite3.Connection], T]) -> T:
    connection.execute("SAVEPOINT dibs")
    try:
        return action(connection)
    except BaseException:
        if connection.in_transaction:
            connection.execute("ROLLBACK TO dibs")
        raise
    finally:
        if connection.in_transaction:
            connection.execute("RELEASE dibs")
