"""Where claims wait for a task. They hold no thread, and those that want the same tasks share one poll."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from weakref import WeakValueDictionary

from dibs import Claim

_POLL = 0.1


class _Line:
    def __init__(self) -> None:
        self.front = asyncio.Lock()
        self.news = asyncio.Event()


class LongPoll:
    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, _Line] = WeakValueDictionary()
        self._closed = False

    def nudge(self) -> None:
        """Something may have become ready, so look now."""
        for line in self._lines.values():
            line.news.set()

    def close(self) -> None:
        """Send everyone away, so that a shutdown need not wait for them. Safe in a signal handler."""
        self._closed = True

    async def wait(
        self,
        wants: Hashable,
        patience: float,
        claim: Callable[[], Awaitable[list[Claim]]],
        gone: Callable[[], Awaitable[bool]],
    ) -> list[Claim]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience
        claims = await claim()
        line = self._lines.setdefault((loop, wants), _Line())
        while not claims and loop.time() < deadline:
            # The deadline never interrupts a claim, whose tasks would be stranded.
            try:
                async with asyncio.timeout_at(deadline):
                    await line.front.acquire()
            except TimeoutError:
                break
            # One look each, then to the back: a repeat of a spent request would never leave the front.
            try:
                if self._closed or await gone():
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL):
                        await line.news.wait()
                if await gone():
                    break
                line.news.clear()
                if claims := await claim():
                    line.news.set()
            finally:
                line.front.release()
        return claims
