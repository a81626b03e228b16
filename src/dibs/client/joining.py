"""Writing inside a transaction that the caller holds. Stores know only their own driver's connections."""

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
    return store.enqueue(inserts, unwrapped(connection, "AsyncClient.enqueue or aenqueue"))


async def aenqueue(store: Store, inserts: Sequence[InsertParams], connection: Any) -> Stored:
    stored: Stored = await acall(store, "enqueue", inserts, connection)
    return stored


def unwrapped(connection: Any, async_method: str) -> Any:
    """Return the driver's connection for a blocking call. `async_method` is named if it is asynchronous."""
    if _is(connection, _ASYNC, "AsyncConnection", "AsyncSession", "async_scoped_session"):
        raise InvalidTask(f"connection: it is asynchronous; pass it to {async_method}")
    return _unwrapped(connection)


async def acall(store: Store, method: str, items: Sequence[object], connection: Any) -> Any:
    """Call the store's method in the transaction, or its coroutine form if the connection needs that."""
    if _is(connection, _ASYNC, "AsyncSession", "async_scoped_session"):
        connection = await connection.connection()
    if _is(connection, _ASYNC, "AsyncConnection"):
        if connection.sync_connection is None:
            raise InvalidTask("connection: it has not been started; use it inside `async with`")
        connection = await connection.run_sync(_unwrapped)
    else:
        connection = _unwrapped(connection)
    if inspect.iscoroutinefunction(getattr(connection, "commit", None)) and hasattr(store, f"a{method}"):
        return await getattr(store, f"a{method}")(items, connection)
    # This blocks the event loop, because a synchronous connection may only be usable on its own thread.
    return getattr(store, method)(items, connection)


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
