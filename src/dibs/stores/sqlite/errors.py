"""SQLite's errors, as dibs reports them."""

from __future__ import annotations

import os
import sqlite3

from dibs.errors import ConfigError, DibsError, StoreFull, StoreUnavailable, TooLarge

# These say "read-only" while another process recovers the log, or after the file has moved.
_BRIEFLY_READ_ONLY = (
    sqlite3.SQLITE_READONLY_RECOVERY,
    sqlite3.SQLITE_READONLY_CANTLOCK,
    sqlite3.SQLITE_READONLY_CANTINIT,
    sqlite3.SQLITE_READONLY_DBMOVED,
)


class SchemaNotReady(StoreUnavailable):
    """The namespace's tables are missing or out of date. Nothing has been written."""

    def __init__(self) -> None:
        super().__init__("the store's tables were dropped or replaced while in use; try again")


def is_busy(error: sqlite3.Error) -> bool:
    return code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


def is_schema_mismatch(error: sqlite3.Error) -> bool:
    return code(error) == sqlite3.SQLITE_ERROR and str(error).startswith(("no such table", "no such column"))


def cannot_migrate(error: sqlite3.Error) -> ConfigError:
    if code(error) == sqlite3.SQLITE_LOCKED:
        return ConfigError(
            "connection: the store must be upgraded, which cannot be done while this connection has a "
            "half-read cursor; close the cursor, or run `dibs migrate` first"
        )
    return ConfigError(f"url: the store cannot be upgraded ({error}); mend that, and run `dibs migrate`")


def locked(path: str | None) -> StoreUnavailable:
    return StoreUnavailable(
        f"{path or 'memory://'} stayed locked by another writer; "
        "look for a long transaction or a frozen process"
    )


def replaced(path: str) -> StoreUnavailable:
    return StoreUnavailable(f"{path}, or its -wal or -shm file, was deleted or replaced during a write")


def missing(path: str) -> StoreUnavailable:
    return StoreUnavailable(
        f"{path} was deleted or moved while in use; put it back, or restart to begin with an empty queue"
    )


def translate(error: sqlite3.Error, path: str | None) -> DibsError:
    primary, where = code(error), path or "memory://"
    extended = getattr(error, "sqlite_errorcode", 0)
    if is_busy(error):
        return locked(path)
    if primary == sqlite3.SQLITE_FULL:
        return StoreFull(f"the disk that holds {where} is full; free some space")
    # SQLite reports a quota or a file size limit as it does a failing disk.
    if extended in (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE):
        return StoreFull(f"{where} cannot grow: its quota is full, or its disk is failing; free some space")
    if primary == sqlite3.SQLITE_TOOBIG:
        return TooLarge(f"SQLite cannot hold this: {error}")
    if primary == sqlite3.SQLITE_NOTADB:
        return ConfigError(f"url: {where} is not a dibs database, nor any SQLite file; it was left untouched")
    if primary == sqlite3.SQLITE_CORRUPT:
        return ConfigError(f"url: {where} is damaged ({error}); restore it from a backup")
    if primary in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM) and extended not in _BRIEFLY_READ_ONLY:
        return ConfigError(
            f"url: {where} is read-only; dibs must be able to write to the file and its folder"
        )
    if primary == sqlite3.SQLITE_CANTOPEN and (reason := _why_not_opened(where)):
        return ConfigError(f"url: cannot open {where}: {reason}")
    return StoreUnavailable(f"SQLite failed on {where}: {error}")


def code(error: sqlite3.Error) -> int:
    """The primary result code, which is the low byte of the extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _why_not_opened(path: str) -> str | None:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        return "its folder does not exist"
    if os.path.isdir(path):
        return "it is a folder"
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK)):
        return "permission denied"
    return None
