"""The schema's version, and the migrations that lead to it."""

from __future__ import annotations

import sqlite3

from dibs.errors import ConfigError
from dibs.stores.sqlite.statements import migration

VERSION = 1


def check_version(version: int) -> None:
    if version > VERSION:
        raise ConfigError(
            f"url: the store has schema version {version}, newer than the {VERSION} that this dibs "
            "knows; upgrade dibs"
        )


def tables(connection: sqlite3.Connection, prefix: str) -> list[str]:
    cursor = connection.cursor()
    cursor.row_factory = None
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB ?"
    return [name for (name,) in cursor.execute(query, (f"{prefix}__*",)).fetchall()]


def stored_version(connection: sqlite3.Connection, prefix: str) -> int:
    if not tables(connection, prefix):
        return 0
    cursor = connection.cursor()
    cursor.row_factory = None
    try:
        found = cursor.execute(f"SELECT version FROM {prefix}__meta").fetchall()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise
        found = []
    if len(found) != 1 or not isinstance(version := found[0][0], int):
        raise ConfigError(f"url: not a dibs database: its tables named {prefix}__* were not made by dibs")
    check_version(version)
    return version


def migrate(connection: sqlite3.Connection, prefix: str) -> None:
    """Bring the namespace up to date, inside a transaction that the caller holds."""
    for version in range(stored_version(connection, prefix) + 1, VERSION + 1):
        for statement in migration(prefix, version):
            connection.execute(statement)
        connection.execute(f"UPDATE {prefix}__meta SET version = ?", (version,))
