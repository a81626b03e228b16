"""Enqueues that arrive while one is in flight share the next write."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque

from dibs.client.batch import send
from dibs.client.link import Link
from dibs.errors import InvalidTask, KeyConflict
from dibs.records import Draft, Stored

_MOST_TASKS = 1_000
_MOST_BYTES = 4 << 20

_Rider = tuple[list[Draft], asyncio.Future[Stored]]


class Carpool:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: deque[_Rider] = deque()
        self._aboard: list[_Rider] = []
        self._driver: asyncio.Task[None] | None = None

    async def send(self, drafts: list[Draft]) -> Stored:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Stored] = loop.create_future()
        self._waiting.append((drafts, future))
        if self._driver is None:
            self._driver = loop.create_task(self._drive(), context=contextvars.Context())
            self._driver.add_done_callback(self._parked)
        return await future

    async def _drive(self) -> None:
        while riders := self._board():
            self._aboard = riders
            await self._deliver(riders)
        self._aboard, self._driver = [], None

    def _parked(self, driver: asyncio.Task[None]) -> None:
        if driver is self._driver:
            # It was cancelled, perhaps before its first line, and nobody else would answer its riders.
            for _, future in (*self._aboard, *self._waiting):
                future.cancel()
            self._waiting.clear()
            self._aboard, self._driver = [], None

    def _board(self) -> list[_Rider]:
        riders: list[_Rider] = []
        tasks = size = 0
        while self._waiting:
            drafts, future = self._waiting[0]
            tasks += len(drafts)
            size += sum(len(draft.payload) for draft in drafts)
            if riders and (tasks > _MOST_TASKS or size > _MOST_BYTES):
                break
            self._waiting.popleft()
            if not future.cancelled():
                riders.append((drafts, future))
        return riders

    async def _deliver(self, riders: list[_Rider]) -> None:
        try:
            stored = await asyncio.to_thread(send, self._link, [d for drafts, _ in riders for d in drafts])
        except Exception as error:
            if len(riders) > 1 and isinstance(error, InvalidTask | KeyConflict):
                # Nothing was stored, and only one of them need be at fault.
                await self._deliver(riders[: len(riders) // 2])
                await self._deliver(riders[len(riders) // 2 :])
                return
            for _, future in riders:
                if not future.done():
                    future.set_exception(error)
            return
        start = 0
        for drafts, future in riders:
            if not future.done():
                future.set_result(Stored(stored.now, stored.records[start : start + len(drafts)]))
            start += len(drafts)
