"""Django's database connections around a handler, as Django itself treats them around a request."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections, reset_queries

from dibs.contrib.django import testing

_test_turn = threading.RLock()


@contextlib.contextmanager
def around_function() -> Iterator[None]:
    # Handlers that share a test's connection take turns, or their savepoints would be mixed up.
    with _test_turn if testing.test_connections() else contextlib.nullcontext(), around_thread():
        yield


@contextlib.contextmanager
def around_thread(close: bool = False) -> Iterator[None]:
    """Close this thread's stale connections before and after. With `close`, all of them are closed after."""
    with _sharing(testing.test_connections()):
        # These transactions belong to whoever runs the handler, such as a test.
        kept = {db.alias for db in connections.all(initialized_only=True) if db.in_atomic_block}
        if not kept:
            reset_queries()
        _close_stale(kept, close=False)
        try:
            yield
        finally:
            _close_stale(kept, close)


@contextlib.asynccontextmanager
async def around_coroutine() -> AsyncIterator[None]:
    # As for an ASGI request: the handler's ORM calls get a thread, and so connections, of their own.
    async with ThreadSensitiveContext():
        stack = contextlib.ExitStack()
        try:
            await sync_to_async(lambda: stack.enter_context(around_thread(close=True)))()
            yield
        finally:
            await sync_to_async(lambda: stack.close())()


def _close_stale(kept: set[str], close: bool) -> None:
    for db in connections.all(initialized_only=True):
        if db.alias in kept:
            continue
        if db.in_atomic_block:
            # The task left a transaction open, and the next task on this thread must not run in it.
            db.close()
            del connections[db.alias]
        elif close:
            db.close()
        else:
            db.close_if_unusable_or_obsolete()


@contextlib.contextmanager
def _sharing(shared: list[Any]) -> Iterator[None]:
    """Use a `TestCase`'s connections on this thread, since no others can see the rows that it has made."""
    with contextlib.ExitStack() as undo:
        for db in shared:
            undo.callback(connections.__setitem__, db.alias, connections[db.alias])
            connections[db.alias] = db
            db.inc_thread_sharing()
            undo.callback(db.dec_thread_sharing)
        yield
