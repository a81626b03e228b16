"""Enqueueing inside a transaction that the caller holds. Stores know only their own driver's connections."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from dibs.core.records import InsertParams, Stored
from dibs.errors import InvalidTask
from dibs.stores.contract import Store

_ASYNC = "sqlalchemy.ext.asyncio"


def enqueue(store: Store, inserts: Sequence[InsertParams], connection: Any) -> Stored:
    if _is(connection, _ASYNC, "AsyncConnection", "AsyncSession", "async_scoped_session"):
        raise InvalidTask("connection: it is asynchronous; pass it to AsyncClient.enqueue or aenqueue")
    return store.enqueue(inserts, _unwrapped(connection))


async def aenqueue(store: Store, inserts: Sequence[InsertParams], connection: Any) -> Stored:
    if _is(connection, _ASYNC, "AsyncSession", "async_scoped_session"):
        connection = await connection.connection()
    if _is(connection, _ASYNC, "AsyncConnection"):
        if connection.sync_connection is None:
            raise InvalidTask("connection: it has not been started; use it inside `async with`")
        connection = await connection.run_sync(_unwrapped)
    else:
        connection = _unwrapped(connection)
    if inspect.iscoroutinefunction(getattr(connection, "commit", None)) and hasattr(store, "aenqueue"):
        stored: Stored = await store.aenqueue(inserts, connection)
        return stored
    # This blocks the event loop, because a synchronous connection may only be usable on its own thread.
    return store.enqueue(inserts, connection)


def _unwrapped(connection: Any) -> Any:
    """Return the driver's own connection, in the transaction that its wrapper will commit or roll back."""
    if _is(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        connection = connection.connection()
    if _is(connection, "sqlalchemy.engine", "Connection"):
        if connection.closed or connection.invalidated:
            raise InvalidTask("connection: it is closed")
        # Otherwise SQLAlchemy would see nothing to commit.
        if not connection.in_transaction():
            connection.begin()
        return connection.connection.driver_connection
    if _is(connection, "django.db.backends.base.base", "BaseDatabaseWrapper") or _is(
        connection, "django.utils.connection", "ConnectionProxy"
    ):
        connection.ensure_connection()
        return connection.connection
    return connection


def _is(value: object, module: str, *classes: str) -> bool:
    """Check the value's class without importing its module. If that is not imported, no value can have it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))
