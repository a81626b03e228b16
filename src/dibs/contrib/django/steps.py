"""`atomic`: ORM writes that happen exactly once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import transaction

import dibs
from dibs.app import introspection
from dibs.contrib.django import config
from dibs.contrib.django.framework import Django
from dibs.errors import shown

T = TypeVar("T")


def atomic(name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
    """Run a step that calls `fn(*args, **kwargs)` in a transaction, and return its value.

    What `fn` writes to the backend's `DATABASE` commits together with the step, and only while this worker
    holds the task. Outside a task it is a plain transaction. Raises as `Context.atomic` does, `Unsupported`
    without `DATABASE`, and `InvalidState` if a transaction is already open.
    """
    ctx = dibs.current()
    database = _database(ctx, fn)
    if ctx is None:
        with transaction.atomic(database):
            return fn(*args, **kwargs)
    return ctx.atomic(name, _without_connection(fn), *args, type=type, **kwargs)


async def aatomic(name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
    """Run an `atomic` step from a coroutine, and return its value. Raises as `atomic` does.

    `fn` must still be synchronous, and is called in a thread.
    """
    ctx = dibs.current()
    if ctx is None:
        return await sync_to_async(atomic)(name, fn, *args, **kwargs)
    _database(ctx, fn)
    return await ctx.aatomic(name, _without_connection(fn), *args, type=type, **kwargs)


def _database(ctx: dibs.Context | None, fn: Any) -> str | None:
    """Check the call, and return the database that it writes to. None is Django's default."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise dibs.InvalidTask(f"atomic: expected a plain def to call, got {shown(fn)}")
    framework = introspection.framework_of(ctx) if ctx else None
    if ctx and not isinstance(framework, Django):
        raise dibs.Unsupported(
            f"atomic: {ctx.name!r} is not a handler of the Django project; declare it with "
            "dibs.contrib.django.app"
        )
    alias = framework.alias if isinstance(framework, Django) else "default"
    found = config.current(alias)
    if found and found.database is None:
        raise dibs.Unsupported(
            "atomic: the ORM can commit with a step only if the queue is in the same database; set DATABASE "
            f"in TASKS[{alias!r}]['OPTIONS'], or make the writes idempotent with ctx.idempotency_key"
        )
    return found.database if found else None


def _without_connection(fn: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(fn, updated=())  # The step's value is decoded by the annotation of `fn`.
    def call(_connection: Any, /, *args: Any, **kwargs: Any) -> T:
        return fn(*args, **kwargs)

    return call
