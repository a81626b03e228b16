"""Blocking calls of a client, made from a coroutine."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from dibs.client.session import StoreSession
from dibs.errors import StoreFull, StoreUnavailable
from dibs.stores.threads import run_in_thread

__all__ = ["call_store", "run_in_thread"]

T = TypeVar("T")


class _LastOutage:
    """When a call last gave up on the store, and what it said."""

    at = 0.0
    message = ""


_outages: WeakKeyDictionary[StoreSession, _LastOutage] = WeakKeyDictionary()


async def call_store(
    session: StoreSession, function: Callable[..., T], *args: Any, blocked: bool = False
) -> T:
    """Call `function`, which uses `session`'s store, on one of that client's threads.

    `blocked` marks a call that is known to wait for a lock. Those have separate threads, so that they cannot
    take all of the client's.
    """
    outage = _outages.get(session) or _outages.setdefault(session, _LastOutage())
    deadline = time.monotonic() + session.timeout

    def call() -> T:
        # This call spent its whole timeout waiting for a thread, behind calls that found the store down. It
        # fails at once, because if each used a full timeout, the last of many would fail hours late.
        if outage.at > deadline:
            raise StoreUnavailable(outage.message)
        try:
            return function(*args)
        except StoreUnavailable as error:
            if not isinstance(error, StoreFull):
                outage.message, outage.at = str(error), time.monotonic()
            raise

    return await run_in_thread(call, owner=outage if blocked else session)
