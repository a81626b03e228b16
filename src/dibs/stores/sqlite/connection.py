"""A store's two connections to its database, one for writing and one for reading, and their locks."""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from dibs.errors import ConfigError, DibsError
from dibs.stores.sqlite import errors, files, forks
from dibs.stores.sqlite.address import Address
from dibs.stores.sqlite.checkpoints import WAL_LIMIT, Checkpointer
from dibs.stores.sqlite.write_lock import WriteStreak, retry_while_busy, take_in_turn

T = TypeVar("T")

log = logging.getLogger("dibs.store")

_OLDEST = (3, 35)  # for RETURNING
# The files are checked before and after a write. Between writes this close together, one check does for both.
_BACK_TO_BACK = 0.0001
# Connections that a forked child inherited. Closing one would damage the parent's transaction.
_never_closed: list[object] = []


class Database:
    def __init__(self, address: Address, check: Callable[[sqlite3.Connection], object]) -> None:
        """`check` is given each new connection before anything is written, and raises to refuse the file."""
        self.address = address
        self.path = address.path
        self._check = check
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._files: files.OpenFiles | None = None  # set while a connection to a file is open
        self._must_exist = False
        self._forked_in_transaction = False
        self._streak = WriteStreak()
        self._checkpointer = Checkpointer()
        self._make_locks()
        forks.register(self)

    def __del__(self) -> None:
        if self._files and not self._files.in_place():
            self._disconnect()

    def _make_locks(self) -> None:
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock() if self.path else self._write_lock

    def begin(self, deadline: float, borrowed: sqlite3.Connection | None = None) -> sqlite3.Connection:
        """Take the write lock, on the application's connection if one is given. The caller must `end`."""
        self._enter(self._write_lock, deadline)
        try:
            own = self._ready_to_write(deadline)
            connection = borrowed or own
            self._in_turn(lambda: connection.execute("BEGIN IMMEDIATE"), deadline)
        except BaseException:
            self._write_lock.release()
            raise
        return connection

    def await_write_lock(self, deadline: float) -> None:
        """Return once the write lock has been seen free, or at the deadline."""
        # Whatever goes wrong here, the write that follows meets it too and reports it.
        with suppress(sqlite3.Error, DibsError):
            connection = self.begin(deadline)
            try:
                connection.execute("ROLLBACK")
            finally:
                self._write_lock.release()

    def write(self, action: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        """Run `action` in a transaction, which commits unless it raises."""
        connection, commit = self.begin(deadline), False
        try:
            result = action(connection)
            commit = True
            return result
        finally:
            self.end(connection, commit=commit)

    def write_statement(self, statement: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        """Run one statement as a transaction of its own."""
        if self._files and time.monotonic() - self._streak.last_write < _BACK_TO_BACK:
            self._acquire(self._write_lock, deadline)
        else:
            self._enter(self._write_lock, deadline)
        try:
            connection = self._ready_to_write(deadline)
            result = self._in_turn(lambda: statement(connection), deadline)
            self._committed(connection)
            self._streak.last_write = time.monotonic()
            return result
        finally:
            self._write_lock.release()

    def end(self, connection: sqlite3.Connection, *, commit: bool) -> None:
        try:
            if commit:
                connection.execute("COMMIT")
                self._committed(connection)
        finally:
            try:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            finally:
                self._streak.last_write = time.monotonic()
                self._write_lock.release()

    def read(self, action: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        """Run `action` on one snapshot, without waiting for writers."""
        self._enter(self._read_lock, deadline)
        try:
            if self.path:
                connection = self._reader = self._reader or self._connect(deadline)
            else:
                connection = self._writer = self._writer or self._connect(deadline)
            return retry_while_busy(lambda: _in_snapshot(connection, action), deadline)
        finally:
            self._read_lock.release()

    def close(self, *, keep_memory: bool = True) -> None:
        if self.path or not keep_memory:
            with ExitStack() as stack:
                for lock in self._locks():
                    stack.enter_context(lock)
                self._disconnect()
                self._must_exist = False

    def _locks(self) -> list[threading.Lock]:
        return [self._write_lock, self._read_lock] if self.path else [self._write_lock]

    def _disconnect(self) -> None:
        """The caller holds both locks."""
        connections = [connection for connection in (self._writer, self._reader) if connection]
        opened, self._files, self._writer, self._reader = self._files, None, None, None
        if connections and opened and not opened.in_place():
            opened.abandon(connections)
            log.warning("%s, or its -wal or -shm file, was deleted or replaced while in use", self.path)
        for connection in connections:
            connection.close()

    def _enter(self, lock: threading.Lock, deadline: float) -> None:
        """Take the lock, after closing any connections to files that the path no longer names."""
        self._acquire(lock, deadline)
        if not self.path or (self._files and self._files.in_place()):
            return
        lock.release()
        # A process's connections share one index of the WAL, so other stores' stale ones must close too.
        target = os.path.realpath(self.path)
        for database in forks.databases():
            opened = database._files
            if opened and (database is self or opened.target == target) and not opened.in_place():
                database._abandon(opened, deadline)
        self._acquire(lock, deadline)

    def _abandon(self, opened: files.OpenFiles, deadline: float) -> None:
        with ExitStack() as stack:
            for lock in self._locks():
                self._acquire(lock, deadline)
                stack.callback(lock.release)
            if self._files is opened:
                self._disconnect()

    def _committed(self, connection: sqlite3.Connection) -> None:
        if self._files:
            if not self._files.in_place():
                raise errors.replaced(self._files.path)
            self._checkpointer.after_commit(connection, self._files.target)

    def _acquire(self, lock: threading.Lock, deadline: float) -> None:
        if not lock.acquire(timeout=max(0.001, deadline - time.monotonic())):
            raise errors.locked(self.path)

    def _in_turn(self, action: Callable[[], T], deadline: float) -> T:
        return take_in_turn(action, self._files.wal if self._files else None, deadline)

    def _ready_to_write(self, deadline: float) -> sqlite3.Connection:
        connection = self._writer = self._writer or self._connect(deadline)
        # An interrupt can leave a transaction open. A single statement would join it and never be committed.
        if connection.in_transaction:
            connection.execute("ROLLBACK")
        if self.path:
            self._streak.pause_if_long()
        return connection

    def _connect(self, deadline: float) -> sqlite3.Connection:
        if self._forked_in_transaction:
            raise ConfigError(
                f"url: this process was forked during a transaction on {self.path}, so SQLite's locks "
                "would not protect it; start it with spawn"
            )
        if sqlite3.sqlite_version_info < _OLDEST:
            raise ConfigError(
                f"url: dibs needs SQLite {_OLDEST[0]}.{_OLDEST[1]} or later, but this Python has "
                f"{sqlite3.sqlite_version}; use a newer build of Python, or another store"
            )
        if self.path:
            # An empty queue made here would hide the loss, and would be in the way of a restored file.
            if self._must_exist and not files.size(self.path):
                raise errors.missing(self.path)
            files.remove_orphaned_index(self.path)
        connection = sqlite3.connect(
            self.path or ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        try:
            retry_while_busy(lambda: self._prepare(connection), deadline)
            if self.path and not self._files:
                self._files, self._must_exist = files.OpenFiles(self.path), True
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        _in_snapshot(connection, self._check)
        if self.path:
            (mode,) = connection.execute("PRAGMA journal_mode = WAL").fetchall()[0]
            if mode != "wal":
                raise ConfigError(f"url: {self.path} cannot use write-ahead logging; put it on a local disk")
            for pragma in (
                f"synchronous = {self.address.sync}",
                "fullfsync = ON",
                "wal_autocheckpoint = 0",
                f"journal_size_limit = {WAL_LIMIT}",
                "cache_size = -16000",
                "secure_delete = FAST",
                "temp_store = MEMORY",
                "schema_version",  # a read, which opens the log if the mode has only just been set
            ):
                connection.execute(f"PRAGMA {pragma}").fetchall()

    def before_fork(self) -> None:
        # A child inherits SQLite's belief that it holds file locks, but not the locks. Even its new
        # connections would share that belief, so none may be open across the fork.
        self._held = []
        for lock in self._locks():
            if not lock.acquire(timeout=10):
                return
            self._held.append(lock)
        if self.path:
            self._disconnect()

    def after_fork(self, *, child: bool) -> None:
        if not child:
            for lock in self._held:
                lock.release()
            return
        if self.path and (self._writer or self._reader):
            _never_closed.extend((self._writer, self._reader))
            self._writer = self._reader = self._files = None
            self._forked_in_transaction = True
        self._make_locks()


def _in_snapshot(connection: sqlite3.Connection, action: Callable[[sqlite3.Connection], T]) -> T:
    connection.execute("BEGIN")
    try:
        return action(connection)
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
