"""The connection that `ctx.atomic` gives a handler. It runs any SQL, but cannot end the transaction."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self
from weakref import WeakSet

from dibs.errors import InvalidState

# This is entered around each use of the connection, and raises once the transaction is over.
Guard = Callable[[], AbstractContextManager[None]]

_COMMENT = re.compile(r"--[^\n]*|/\*.*?(?:\*/|$)", re.DOTALL)
_ENDING = re.compile(r"[\s;\ufeff]*(COMMIT|END|ROLLBACK(?!.*\bTO\b))\b", re.IGNORECASE | re.DOTALL)
_HARMLESS = re.compile(r"create_\w+|\w*Error|Warning|in_transaction|isolation_level|total_changes|getlimit")


def _refuse(what: str) -> NoReturn:
    raise InvalidState(f"ctx.atomic commits for you, together with the step; do not use {what}")


def _checked(sql: str) -> str:
    if ending := _ENDING.match(_COMMENT.sub(" ", sql)):
        _refuse(ending[1].upper())
    return sql


class GuardedConnection:
    # The other settings would outlast the transaction, and changing `isolation_level` commits.
    __slots__ = ("_connection", "_cursors", "_guard", "row_factory")

    def __init__(
        self, connection: sqlite3.Connection, guard: Guard, cursors: WeakSet[sqlite3.Cursor]
    ) -> None:
        self._connection = connection
        self._guard = guard
        self._cursors = cursors
        self.row_factory: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Libraries such as pandas choose their dialect with `isinstance`.
        return sqlite3.Connection

    def __getattr__(self, name: str) -> Any:
        if not _HARMLESS.fullmatch(name):
            raise AttributeError(f"the connection of ctx.atomic has no {name}")
        with self._guard():
            return getattr(self._connection, name)

    def cursor(self, factory: type[sqlite3.Cursor] = sqlite3.Cursor) -> GuardedCursor:
        with self._guard():
            cursor = self._connection.cursor(factory)
            cursor.row_factory = self.row_factory
            self._cursors.add(cursor)
        return GuardedCursor(self, cursor, self._guard)

    def execute(self, sql: str, parameters: Any = (), /) -> GuardedCursor:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, batch: Iterable[Any], /) -> GuardedCursor:
        return self.cursor().executemany(sql, batch)

    def executescript(self, script: str, /) -> NoReturn:
        _refuse("executescript(), which commits first")

    def commit(self) -> NoReturn:
        _refuse("commit()")

    def rollback(self) -> NoReturn:
        _refuse("rollback()")

    def close(self) -> NoReturn:
        _refuse("close()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class GuardedCursor:
    _cursor: sqlite3.Cursor
    _guard: Guard
    connection: GuardedConnection

    def __init__(self, connection: GuardedConnection, cursor: sqlite3.Cursor, guard: Guard) -> None:
        vars(self).update(connection=connection, _cursor=cursor, _guard=guard)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        if name == "row_factory" or not callable(found):
            return found

        def guarded(*args: Any, **options: Any) -> Any:
            with self._guard():
                return found(*args, **options)

        return guarded

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._cursor, name, value)

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        with self._guard():
            self._cursor.execute(_checked(sql), parameters)
        return self

    def executemany(self, sql: str, batch: Iterable[Any], /) -> Self:
        # Read the batch first. The timer could not end the transaction while a slow generator ran.
        batch = list(batch)
        with self._guard():
            self._cursor.executemany(_checked(sql), batch)
        return self

    def executescript(self, script: str, /) -> NoReturn:
        self.connection.executescript(script)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._guard():
            return next(self._cursor)
