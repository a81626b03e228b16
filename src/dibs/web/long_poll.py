"""Long polling for claims. A request holds no thread, and those with the same filters share one poll."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from weakref import WeakValueDictionary

from dibs import Claim

_POLL = 0.1


class _Waiters:
    """The requests that have the same filters. They take turns to poll the store."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.wake = asyncio.Event()


class LongPoll:
    def __init__(self) -> None:
        self._groups: WeakValueDictionary[Hashable, _Waiters] = WeakValueDictionary()
        self.is_closed = False

    def notify(self) -> None:
        """Poll at once, since a task may have become ready."""
        for group in self._groups.values():
            group.wake.set()

    def close(self) -> None:
        """End every wait, so that a shutdown is not held up. This is safe in a signal handler."""
        self.is_closed = True

    async def wait(
        self,
        filters: Hashable,
        timeout: float,
        claim: Callable[[], Awaitable[list[Claim]]],
        disconnected: Callable[[], Awaitable[bool]],
    ) -> list[Claim]:
        """Call `claim` until it finds tasks, the timeout passes, or the caller disconnects."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        claims = await claim()
        group = self._groups.setdefault((loop, filters), _Waiters())
        while not claims and loop.time() < deadline:
            # The deadline never interrupts a claim, whose tasks would stay leased to nobody.
            try:
                async with asyncio.timeout_at(deadline):
                    await group.turn.acquire()
            except TimeoutError:
                break
            # A turn is one poll. A repeated request id may never get a task, and must not block the others.
            try:
                if self.is_closed or await disconnected():
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL):
                        await group.wake.wait()
                if await disconnected():
                    break
                group.wake.clear()
                if claims := await claim():
                    group.wake.set()
            finally:
                group.turn.release()
        return claims
