"""Copying the write-ahead log (WAL) into the database file. Every writer does so, since no worker may run."""

from __future__ import annotations

import os
import sqlite3
import time
from contextlib import closing, suppress

WAL_LIMIT = 8 << 20
# Small commits reuse the WAL before it reaches its limit, since a file that grows is slower to sync.
_COMMITS_PER_CHECKPOINT = 500
_SECONDS_BETWEEN_SIZE_CHECKS = 0.02


class Checkpointer:
    def __init__(self) -> None:
        self._commits = 0  # since this process last made a checkpoint
        self._next_size_check = 0.0

    def after_commit(self, connection: sqlite3.Connection, path: str) -> None:
        self._commits += 1
        due = self._commits >= _COMMITS_PER_CHECKPOINT
        if not due and time.monotonic() < self._next_size_check:
            return
        # The commit stands whatever happens here, and the next write tries again.
        with suppress(OSError, sqlite3.Error):
            if due or os.stat(f"{path}-wal").st_size > WAL_LIMIT:
                self._checkpoint(connection, path)
            self._next_size_check = time.monotonic() + _SECONDS_BETWEEN_SIZE_CHECKS

    def _checkpoint(self, connection: sqlite3.Connection, path: str) -> None:
        # Before SQLite 3.51.3, a checkpoint that races a write can lose commits. So hold the write lock.
        connection.execute("BEGIN IMMEDIATE")
        try:
            self._commits = 0
            with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as second:
                second.execute("PRAGMA fullfsync = ON")
                second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            connection.execute("ROLLBACK")
