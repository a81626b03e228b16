"""Noticing that a database's files were deleted or replaced, and leaving them without harm.

SQLite keeps using the files that it opened, whatever has since become of their names.
"""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

# A device and an inode, which no other file can have while this one is open.
Identity = tuple[int, int] | None
# Two changes of a folder can get the same timestamp if they are closer together than this many seconds. The
# second figure is for file systems that keep only whole seconds.
_TIMESTAMP_STEP = 0.05
_COARSE_TIMESTAMP_STEP = 2.5


class OpenFiles:
    """The database file, its write-ahead log and the log's index, as they were when SQLite opened them."""

    def __init__(self, path: str) -> None:
        self.path = path
        # The log is beside the target of a symbolic link.
        self.target = os.path.realpath(path)
        self.wal, self._shm = f"{self.target}-wal", f"{self.target}-shm"
        self._opened = self._identities()
        # A link's target can change without a trace in the folder that holds the link.
        self._folder = None if os.path.islink(path) else os.path.dirname(path)
        self._folder_seen: tuple[object, float] = (None, 0.0)  # its state, and when that was first seen
        self._folder_verified: object = None  # a state in which the files are known to be in place

    def in_place(self) -> bool:
        """Whether the path still names the open files. This runs around every write, so it has to be cheap.

        Deleting or replacing a file changes its folder's timestamps. While those stay the same, one look at
        the folder does for the three files.
        """
        try:
            if self._folder is None:
                return self._same_files()
            folder = os.stat(self._folder)
            state = (folder.st_dev, folder.st_ino, folder.st_mtime_ns, folder.st_ctime_ns)
            if state == self._folder_verified:
                return True
            seen, since = self._folder_seen
            step = _TIMESTAMP_STEP if folder.st_mtime_ns % 10**9 else _COARSE_TIMESTAMP_STEP
            settled = state == seen and time.monotonic() - since > step
            if state != seen:
                self._folder_seen = (state, time.monotonic())
            same = self._same_files()
            if same and settled:
                self._folder_verified = state
            return same
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            # A process that has dropped its privileges cannot look, but can still use what it has open.
            return True

    def abandon(self, connections: Sequence[sqlite3.Connection]) -> None:
        """Close connections to files that are no longer in place. Their successors are left untouched."""
        database, wal, shm = self._opened
        with ExitStack() as stack, suppress(OSError):
            for connection in connections:
                stack.callback(connection.close)
            moved = _identity(self.target) != database
            if moved or not size(self.wal):
                # Nothing newer has been written to this database, so the commits in the old log can be saved.
                with suppress(sqlite3.Error):
                    connections[0].execute("PRAGMA wal_checkpoint(FULL)").fetchall()
            if moved or _identity(self.wal) != wal:
                # SQLite would apply what is left of the old files to the new ones.
                _remove(self.wal, wal)
                _remove(self._shm, shm)
            if not moved:
                self._close_without_checkpoint(connections)

    def _close_without_checkpoint(self, connections: Sequence[sqlite3.Connection]) -> None:
        # The last connection to close copies its own log into the database, and deletes whichever log has
        # that name by then. A read-only connection does neither, so one is made to be the last.
        uri = f"{Path(self.target).as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, timeout=0, uri=True)) as last:
            # This takes the shared lock, and keeps it even if the read fails.
            with suppress(sqlite3.Error):
                last.execute("PRAGMA schema_version").fetchall()
            for connection in connections:
                connection.close()

    def _same_files(self) -> bool:
        return self._identities() == self._opened and None not in self._opened

    def _identities(self) -> tuple[Identity, Identity, Identity]:
        return _identity(self.path), _identity(self.wal), _identity(self._shm)


def size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def remove_orphaned_index(path: str) -> None:
    """SQLite deletes the log of a database that is gone, but trusts its index while anyone has that open."""
    target = os.path.realpath(path)
    with suppress(OSError):
        # In this order, because a database that is being made now exists before its index does.
        index = _identity(f"{target}-shm")
        if not os.path.exists(target):
            _remove(f"{target}-shm", index)


def _identity(path: str) -> Identity:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino


def _remove(path: str, expected: Identity) -> None:
    if expected and _identity(path) == expected:
        with suppress(FileNotFoundError):
            os.unlink(path)
