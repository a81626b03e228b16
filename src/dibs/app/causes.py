"""Looking into an exception: the members of its groups, and what it was raised from."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

from dibs.app.control import Fatal, Retry, Snooze


def leaves(error: BaseException) -> list[BaseException]:
    """Return the members of a group at any depth, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def explicit(error: BaseException) -> list[BaseException]:
    """Return the exception, the members of its groups, and all that they were raised `from`."""
    return _walk(error, lambda _: False)


def blamed(error: BaseException) -> list[BaseException]:
    """Return the same as `explicit`, plus each exception being handled that was surely the reason."""
    return _walk(error, _passes_on_its_context)


def chain(error: BaseException) -> list[BaseException]:
    """Return the same as `explicit`, plus every exception being handled: all that a traceback could show."""
    return _walk(error, lambda _: True)


def overlap(first: Iterable[BaseException], second: Iterable[BaseException]) -> bool:
    """Whether one exception object is in both. Exceptions may define their own equality, or no hash."""
    return not set(map(id, first)).isdisjoint(map(id, second))


def is_cancellation(error: BaseException | None) -> bool:
    # A program that has not imported asyncio has no cancellations, and should not pay for the import.
    asyncio = sys.modules.get("asyncio.exceptions")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)


def _passes_on_its_context(error: BaseException) -> bool:
    # A task group cancels its own body too, and then raises its group while handling that cancellation.
    from_task_group = isinstance(error, BaseExceptionGroup) and is_cancellation(error.__context__)
    return from_task_group or isinstance(error, Retry | Snooze | Fatal)


def _walk(error: BaseException, follows_context: Callable[[BaseException], bool]) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    todo = [error]
    for one in todo:
        if id(one) not in found:
            found[id(one)] = one
            todo += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
            related = (one.__cause__, one.__context__ if follows_context(one) else None)
            todo += [other for other in related if other is not None]
    return list(found.values())
