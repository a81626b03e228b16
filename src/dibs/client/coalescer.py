"""Async enqueues that arrive while a write is in flight share the next write."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from typing import NamedTuple

from dibs.client.collector import size_of
from dibs.client.sending import asend, has_keys, try_send
from dibs.client.session import StoreSession
from dibs.client.threads import run_in_thread
from dibs.core.records import InsertParams, Stored
from dibs.errors import ConfigError, InvalidTask, KeyConflict

_MAX_TASKS = 1_000
_MAX_BYTES = 4 << 20


class _Request(NamedTuple):
    """One caller's enqueue, which is stored whole or not at all."""

    inserts: list[InsertParams]
    answer: asyncio.Future[Stored]


class EnqueueCoalescer:
    """Combines the enqueues of one client on one event loop."""

    def __init__(self, session: StoreSession) -> None:
        self._session = session
        self._pending: deque[_Request] = deque()
        self._in_flight: list[_Request] = []
        self._writer: asyncio.Task[None] | None = None
        # The event loop keeps only weak references to tasks, so these are kept here.
        self._separate_writes: set[asyncio.Task[None]] = set()

    async def send(self, inserts: list[InsertParams]) -> Stored:
        loop = asyncio.get_running_loop()
        request = _Request(inserts, loop.create_future())
        self._pending.append(request)
        if self._writer is None:
            # The writer gets an empty context, because it serves every caller and not only this one.
            self._writer = loop.create_task(self._write_pending(), context=contextvars.Context())
            self._writer.add_done_callback(self._writer_ended)
        return await request.answer

    async def _write_pending(self) -> None:
        while requests := self._take_batch():
            self._in_flight = requests
            await self._write(requests)
        self._in_flight, self._writer = [], None

    def _writer_ended(self, writer: asyncio.Task[None]) -> None:
        if writer is self._writer:
            # The writer was cancelled, perhaps before it began, and nothing else would answer its callers.
            for request in (*self._in_flight, *self._pending):
                request.answer.cancel()
            self._pending.clear()
            self._in_flight, self._writer = [], None

    def _take_batch(self) -> list[_Request]:
        requests: list[_Request] = []
        tasks = size = 0
        while self._pending:
            request = self._pending[0]
            tasks += len(request.inserts)
            size += size_of(request.inserts)
            if requests and (tasks > _MAX_TASKS or size > _MAX_BYTES):
                break
            self._pending.popleft()
            if not request.answer.cancelled():
                requests.append(request)
        return requests

    async def _write(self, requests: list[_Request]) -> None:
        inserts = [params for request in requests for params in request.inserts]
        try:
            stored = await run_in_thread(try_send, self._session, inserts)
        except Exception as error:
            refused = isinstance(error, InvalidTask | KeyConflict) and not isinstance(error, ConfigError)
            if refused and len(requests) > 1:
                # Nothing was stored, and perhaps only one of the requests is at fault.
                await self._write(requests[: len(requests) // 2])
                await self._write(requests[len(requests) // 2 :])
            else:
                _fail(requests, error)
            return
        if stored is None:
            await self._write_around_lock(requests)
        else:
            _answer(requests, stored)

    async def _write_around_lock(self, requests: list[_Request]) -> None:
        """An open transaction holds some request's key, so each that has a key is sent on its own."""
        unkeyed = []
        for request in requests:
            if has_keys(request.inserts):
                self._start_separate_write(request)
            else:
                unkeyed.append(request)
        if unkeyed:
            await self._write(unkeyed)

    def _start_separate_write(self, request: _Request) -> None:
        async def write() -> None:
            try:
                _answer([request], await asend(self._session, request.inserts))
            except Exception as error:
                _fail([request], error)

        task = asyncio.create_task(write())
        self._separate_writes.add(task)
        task.add_done_callback(self._separate_writes.discard)
        # Cancelling either one cancels the other.
        task.add_done_callback(lambda _: request.answer.cancel())
        request.answer.add_done_callback(lambda _: task.cancel())


def _answer(requests: list[_Request], stored: Stored) -> None:
    start = 0
    for inserts, answer in requests:
        if not answer.done():
            answer.set_result(Stored(stored.now, stored.records[start : start + len(inserts)]))
        start += len(inserts)


def _fail(requests: list[_Request], error: Exception) -> None:
    for request in requests:
        if not request.answer.done():
            request.answer.set_exception(error)
