"""A process's connections to one database, and its turns at the write lock."""

from __future__ import annotations

import logging
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from dibs.errors import ConfigError, DibsError
from dibs.stores.sqlite import failures, files, schema
from dibs.stores.sqlite.address import Address

T = TypeVar("T")

log = logging.getLogger("dibs.store")

_OLDEST = (3, 35)  # for RETURNING
WAL_LIMIT = 8 << 20
# Small commits reuse the WAL before it reaches its limit, since a file that grows is slower to sync.
_COMMITS_PER_CHECKPOINT = 500
# SQLite's own busy handler sleeps longer and longer, and so loses to any steady writer. Here everyone
# polls at one pace, and a steady writer leaves a gap that is longer than a poll.
_POLL = 0.001
_STREAK = 0.05
_GAP = 0.0015
# For a writer whose short pauses add up to a gap: a poll will most likely have fallen in one of them.
_LOOSE_STREAK = 0.25
# The files are checked before and after a write. Between writes this close together, one check does for both.
_BACK_TO_BACK = 0.0001


class Database:
    def __init__(self, address: Address, prefix: str) -> None:
        self.address = address
        self.path = address.path
        self._prefix = prefix
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._files: files.OpenFiles | None = None  # while a connection is open
        self._must_exist = False
        self._migrated = False
        self._inherited = False
        self._make_locks()
        self._streak_began = self._paused = self._last_write = self._next_checkpoint = 0.0
        self._commits = 0  # since this process last checkpointed
        _open[id(self)] = self

    def __del__(self) -> None:
        if self._files and not self._files.in_place():
            self._disconnect()

    def _make_locks(self) -> None:
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock() if self.path else self._write_lock

    def begin(self, deadline: float) -> sqlite3.Connection:
        """Take the write lock. The caller must `end`."""
        self._enter(self._write_lock, deadline)
        try:
            connection = self._take_turn(deadline)
            _patiently(lambda: connection.execute("BEGIN IMMEDIATE"), deadline)
        except BaseException:
            self._write_lock.release()
            raise
        return connection

    def await_turn(self, deadline: float) -> None:
        """Return once the write lock has been seen free, or at the deadline."""
        # Whatever goes wrong here, the write that follows meets it too and reports it.
        with suppress(sqlite3.Error, DibsError):
            connection = self.begin(deadline)
            try:
                connection.execute("ROLLBACK")
            finally:
                self._write_lock.release()

    def write_alone(self, statement: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        """Run one statement as a transaction of its own."""
        if self._files and time.monotonic() - self._last_write < _BACK_TO_BACK:
            self._acquire(self._write_lock, deadline)
        else:
            self._enter(self._write_lock, deadline)
        try:
            connection = self._take_turn(deadline)
            result = _patiently(lambda: statement(connection), deadline)
            self._committed(connection)
            self._last_write = time.monotonic()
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
                self._last_write = time.monotonic()
                self._write_lock.release()

    def read(self, action: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        """Run `action` on one snapshot, without waiting for writers."""
        self._enter(self._read_lock, deadline)
        try:
            if self.path:
                connection = self._reader = self._reader or self._connect(deadline)
            else:
                connection = self._writer = self._writer or self._connect(deadline)
            self._ensure_schema(connection, deadline)
            return _patiently(lambda: _in_snapshot(connection, action), deadline)
        finally:
            self._read_lock.release()

    def forget_schema(self) -> None:
        """The tables were dropped, here or by another process; the next call makes them again."""
        self._migrated = False

    def close(self, *, keep_memory: bool = True) -> None:
        if self.path or not keep_memory:
            with ExitStack() as stack:
                for lock in self._locks():
                    stack.enter_context(lock)
                self._disconnect()
                self._migrated = self._must_exist = False

    def _locks(self) -> list[threading.Lock]:
        return [self._write_lock, self._read_lock] if self.path else [self._write_lock]

    def _disconnect(self) -> None:
        """The caller holds both locks."""
        connections = [connection for connection in (self._writer, self._reader) if connection]
        opened, self._files, self._writer, self._reader = self._files, None, None, None
        if connections and opened and not opened.in_place():
            self._migrated = False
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
        # All connections of a process share one index of the log, so a stale one would mislead a new one.
        target = os.path.realpath(self.path)
        for database in _databases():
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
        if self._files and not self._files.in_place():
            raise failures.replaced(self._files.path)
        self._checkpoint(connection)

    def _acquire(self, lock: threading.Lock, deadline: float) -> None:
        if not lock.acquire(timeout=max(0.001, deadline - time.monotonic())):
            raise failures.locked(self.path)

    def _take_turn(self, deadline: float) -> sqlite3.Connection:
        connection = self._writer = self._writer or self._connect(deadline)
        if connection.in_transaction:  # left by an interrupt; a lone statement would join it, uncommitted
            connection.execute("ROLLBACK")
        self._ensure_schema(connection, deadline)
        now = time.monotonic()
        pause = now - self._last_write
        self._paused += pause
        if pause > _GAP:
            self._streak_began, self._paused = now, 0.0
        elif self.path and now - self._streak_began > (_LOOSE_STREAK if self._paused > 2 * _GAP else _STREAK):
            time.sleep(_GAP)
            self._streak_began, self._paused = time.monotonic(), 0.0
        return connection

    def _connect(self, deadline: float) -> sqlite3.Connection:
        if self._inherited:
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
                raise failures.missing(self.path)
            files.remove_orphaned_index(self.path)
        connection = sqlite3.connect(
            self.path or ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        try:
            _patiently(lambda: self._prepare(connection), deadline)
            if self.path and not self._files:
                self._files, self._must_exist = files.OpenFiles(self.path), True
        except BaseException:
            connection.close()
            raise
        return connection

    def _ensure_schema(self, connection: sqlite3.Connection, deadline: float) -> None:
        if not self._migrated:
            _patiently(lambda: self._prepare(connection), deadline)

    def _prepare(self, connection: sqlite3.Connection) -> None:
        # First, so that a file which is refused is also left as it was.
        current = self._migrated or schema.stored_version(connection, self._prefix) == schema.VERSION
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
        if not current:
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                schema.migrate(connection, self._prefix)
        self._migrated = True

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        """Fold the WAL into the file once it is large. Whoever writes does this, worker or not."""
        self._commits += 1
        owed = self._commits >= _COMMITS_PER_CHECKPOINT
        if not self.path or (not owed and time.monotonic() < self._next_checkpoint):
            return
        # The commit stands whatever happens here, and the next write tries again.
        with suppress(OSError, sqlite3.Error):
            if not owed and os.stat(f"{os.path.realpath(self.path)}-wal").st_size <= WAL_LIMIT:
                self._next_checkpoint = time.monotonic() + 0.02
                return
            # Before SQLite 3.51.3, a checkpoint that races a write can lose commits. So hold the write lock.
            connection.execute("BEGIN IMMEDIATE")
            try:
                self._next_checkpoint, self._commits = time.monotonic() + 0.02, 0
                with closing(sqlite3.connect(self.path, timeout=0, isolation_level=None)) as helper:
                    helper.execute("PRAGMA fullfsync = ON")
                    helper.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                connection.execute("ROLLBACK")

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
            self._inherited = True
        self._make_locks()


def _patiently(action: Callable[[], T], deadline: float) -> T:
    while True:
        try:
            return action()
        except sqlite3.OperationalError as error:
            if not failures.is_busy(error) or time.monotonic() >= deadline:
                raise
        time.sleep(_POLL * random.uniform(0.2, 1))


def _in_snapshot(connection: sqlite3.Connection, action: Callable[[sqlite3.Connection], T]) -> T:
    connection.execute("BEGIN")
    try:
        return action(connection)
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


_open: weakref.WeakValueDictionary[int, Database] = weakref.WeakValueDictionary()
_forking: list[Database] = []
_fork_lock = threading.Lock()
_never_closed: list[object] = []


def _databases() -> list[Database]:
    # Unlike iterating, `valuerefs` is safe while another thread adds one.
    return [database for ref in _open.valuerefs() if (database := ref())]


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking.extend(_databases())
    for database in _forking:
        database.before_fork()


def _after_fork(child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(child=child)
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
