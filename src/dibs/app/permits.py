"""Permits for the steps that have limits. docs/internals/runs.md says when a store grants one."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from dibs.app.calls import Call
from dibs.app.concurrency import current_task
from dibs.app.control import WantsPermit
from dibs.app.suspending import Suspending
from dibs.client.write_batches import PendingWrite
from dibs.core.records import SECOND, Permit
from dibs.core.writes import Write

if TYPE_CHECKING:
    import asyncio

# A limit that has room this soon is waited for in place, which costs less than running the handler again.
_SHORT_WAIT = 0.25
# Nothing tells a running task that another has made room, so one that waits in place asks this often.
_POLL = 0.5


class Permits:
    """Gets and gives up one run's permits.

    The steps that were refused queue up by their limits, and only the first of a queue asks again. So a
    thousand parallel steps under one limit cost a few writes each.
    """

    def __init__(self, run: Suspending) -> None:
        self._run = run
        self._releases = 0  # This changes whenever one of the run's steps may have made room.
        self._thread_queues: dict[object, threading.Lock] = {}
        self._loop_queues: dict[object, asyncio.Lock] = {}

    def acquire(self, call: Call, permit: Permit) -> None:
        """Return once the step holds its permit, or suspend the task."""
        run, releases = self._run, self._releases
        wait = self._wait_after(run._journal.write(self._request(permit)), permit)
        if wait is None:
            return
        # A blocking step on an event loop must not queue behind a coroutine, so threads have their own.
        queue = self._thread_queues.setdefault(permit.limits, threading.Lock())
        with run._idle(call, is_over=lambda: not queue.locked()):
            queue.acquire()
        try:
            holds_slot = run._may_wait_in_place(wait, _SHORT_WAIT)
            while wait is not None:
                is_over = self._when_to_ask(wait, releases)
                run._wait_or_suspend(call, None if holds_slot else WantsPermit(permit), is_over)
                holds_slot, releases = False, self._releases
                wait = self._wait_after(run._journal.write(self._request(permit)), permit)
        finally:
            queue.release()

    async def aacquire(self, call: Call, permit: Permit) -> None:
        import asyncio

        run, releases = self._run, self._releases
        wait = self._wait_after(await run._journal.awrite(self._request(permit)), permit)
        if wait is None:
            return
        queue = self._loop_queues.setdefault((current_task().get_loop(), permit.limits), asyncio.Lock())
        with run._idle(call, is_over=lambda: not queue.locked()):
            await queue.acquire()
        try:
            holds_slot = run._may_wait_in_place(wait, _SHORT_WAIT)
            while wait is not None:
                is_over = self._when_to_ask(wait, releases)
                await run._await_or_suspend(call, None if holds_slot else WantsPermit(permit), is_over)
                holds_slot, releases = False, self._releases
                wait = self._wait_after(await run._journal.awrite(self._request(permit)), permit)
        finally:
            queue.release()

    def release(self, permit: Permit) -> None:
        """Give up the permit, if the task holds it. Any later request of this run comes after that."""
        write = self._run._journal.new_write()
        write.release = [permit.step]
        self._run._journal.writer.post(write)
        self._releases += 1

    def _request(self, permit: Permit) -> Write:
        write = self._run._journal.new_write()
        write.acquire = [permit]
        return write

    def _wait_after(self, answered: PendingWrite, permit: Permit) -> float | None:
        """Return None if the permit was granted, or else the seconds until there may be room."""
        room_at = answered.permit(permit.step)
        if room_at == 0:
            return None
        return math.inf if room_at is None else (room_at - answered.at) / SECOND

    def _when_to_ask(self, wait: float, releases: int) -> Callable[[], bool]:
        ask_at = time.monotonic() + min(wait, _POLL)
        return lambda: self._releases != releases or time.monotonic() >= ask_at
