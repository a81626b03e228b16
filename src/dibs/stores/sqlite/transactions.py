"""Writing inside a transaction that the application holds, as `enqueue(connection=...)` does.

Only the application's connection is used here. The store's own would wait for ever on its write lock.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar

from dibs.errors import InvalidTask, Unsupported
from dibs.stores.sqlite import errors

T = TypeVar("T")


def check_connection(connection: Any, path: str | None) -> None:
    """Raise unless this is an open SQLite connection to the file at `path`."""
    if path is None:
        raise Unsupported("connection: memory:// is private, so no transaction of yours can include it")
    if not isinstance(connection, sqlite3.Connection):
        raise InvalidTask(f"connection: this store is SQLite, but got a {type(connection).__name__}")
    try:
        cursor = connection.cursor()
    except sqlite3.ProgrammingError as error:
        raise InvalidTask(f"connection: {error}") from None
    cursor.row_factory = None
    theirs = cursor.execute("PRAGMA database_list").fetchall()[0][2]
    if os.path.realpath(theirs) != os.path.realpath(path):
        raise InvalidTask(f"connection: it is to {theirs or ':memory:'}, but the queue is in {path}")


def join(connection: sqlite3.Connection, action: Callable[[], T]) -> T:
    """Run `action`, first opening a transaction if sqlite3 would open one before an INSERT."""
    autocommit = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
    if connection.in_transaction or autocommit:
        return action()
    connection.execute("BEGIN IMMEDIATE")
    try:
        return action()
    except errors.SchemaNotReady:
        # With no transaction open, each step of the migration commits and frees the write lock.
        connection.execute("ROLLBACK")
        raise


def in_savepoint(connection: sqlite3.Connection, action: Callable[[sqlite3.Connection], T]) -> T:
    """Run `action`, and undo only its own writes if it raises."""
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
