"""A process's connections to one database, and its turns at the write lock."""

from __future__ import annotations

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from dibs.errors import ConfigError, DibsError
from dibs.stores.sqlite import failures, schema
from dibs.stores.sqlite.address import Address

T = TypeVar("T")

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


class Database:
    def __init__(self, address: Address, prefix: str) -> None:
        self.address = address
        self.path = address.path
        self._prefix = prefix
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._migrated = False
        self._inherited = False
        self._make_locks()
        self._streak_began = self._paused = self._last_write = self._next_checkpoint = 0.0
        self._commits = 0  # since this process last checkpointed
        _open.add(self)

    def _make_locks(self) -> None:
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock() if self.path else self._write_lock

    def begin(self, deadline: float) -> sqlite3.Connection:
        """Take the write lock. The caller must `end`."""
        self._acquire(self._write_lock, deadline)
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
        self._acquire(self._write_lock, deadline)
        try:
            connection = self._take_turn(deadline)
            result = _patiently(lambda: statement(connection), deadline)
            self._checkpoint(connection)
            self._last_write = time.monotonic()
            return result
        finally:
            self._write_lock.release()

    def end(self, connection: sqlite3.Connection, *, commit: bool) -> None:
        try:
            if commit:
                connection.execute("COMMIT")
                self._checkpoint(connection)
        finally:
            try:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            finally:
                self._last_write = time.monotonic()
                self._write_lock.release()

    def read(self, action: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        """Run `action` on one snapshot, without waiting for writers."""
        self._acquire(self._read_lock, deadline)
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
            with self._write_lock:
                self._close_writer()
            with self._read_lock:
                self._close_reader()

    def _close_writer(self) -> None:
        connection, self._writer = self._writer, None
        if connection:
            connection.close()

    def _close_reader(self) -> None:
        connection, self._reader = self._reader, None
        if connection:
            connection.close()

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
        connection = sqlite3.connect(
            self.path or ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        try:
            _patiently(lambda: self._prepare(connection), deadline)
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
        for lock in dict.fromkeys((self._write_lock, self._read_lock)):
            if not lock.acquire(timeout=10):
                return
            self._held.append(lock)
        if self.path:
            self._close_writer()
            self._close_reader()

    def after_fork(self, *, child: bool) -> None:
        if not child:
            for lock in self._held:
                lock.release()
            return
        if self.path and (self._writer or self._reader):
            _never_closed.extend((self._writer, self._reader))
            self._writer = self._reader = None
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


_open: weakref.WeakSet[Database] = weakref.WeakSet()
_forking: list[Database] = []
_fork_lock = threading.Lock()
_never_closed: list[object] = []


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking.extend(_open)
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
