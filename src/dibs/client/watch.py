"""One poll for all the threads and coroutines that wait, through one client, for tasks to end."""

from __future__ import annotations

import copy
import heapq
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from dibs.client import reading
from dibs.client.session import StoreSession
from dibs.core.records import BATCH_SIZE, Record
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores import threads

# Seconds between two reads of one task. Each interval divides the next.
_INTERVALS = [0.25 / 2**halvings for halvings in range(8, -1, -1)]


class Waiter:
    """One call that waits for a task. The watch fills in its answer, and then calls `wake`.

    `seen` says that the caller has just read the task as unfinished. `gone` says whether the caller has
    vanished without setting `done`, as a coroutine does when its loop is closed.
    """

    def __init__(
        self,
        task_id: str,
        began: float,
        timeout: float,
        wake: Callable[[], object],
        *,
        seen: bool = False,
        gone: Callable[[], bool] = lambda: False,
    ) -> None:
        self.task_id = task_id
        self.began = began
        self.deadline = began + timeout
        self.wake = wake
        self.gone = gone
        self.unfinished = seen  # This is as of the latest read.
        self.done = False
        # The ended task, None for one that is not kept, or what to raise.
        self.answer: Record | BaseException | None = None

    def finish(self, answer: Record | BaseException | None) -> None:
        self.answer, self.done = answer, True
        self.wake()

    def next_read(self, now: float) -> float:
        """Return when to read the task next: within a tenth of the time waited so far, or at the deadline."""
        if not self.unfinished:
            return now
        tenth = (now - self.began) / 10
        interval = next((one for one in reversed(_INTERVALS) if one <= tenth), _INTERVALS[0])
        # The time is rounded to a multiple of the interval, so that waiters are due together and share a
        # read.
        return min((math.floor(now / interval) + 1) * interval, self.deadline)


class _Watch:
    """Polls on one thread, for as long as it has waiters."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._schedule: list[tuple[float, int, Waiter]] = []  # A heap, ordered by the time of the next read.
        self._order = itertools.count()
        self._running = False

    def add(self, session: StoreSession, waiter: Waiter) -> None:
        with self._changed:
            if not self._running:
                threads.start(self._run, session)
                self._running = True
            self._schedule_read(waiter)
            self._changed.notify()

    def _schedule_read(self, waiter: Waiter) -> None:
        heapq.heappush(self._schedule, (waiter.next_read(time.monotonic()), next(self._order), waiter))

    def _run(self, session: StoreSession) -> None:
        while due := self._next_batch():
            waiters = [waiter for waiter in due if not (waiter.done or waiter.gone())]
            began = time.monotonic()
            try:
                _read_each_if_one_fails(session, waiters)
            except (StoreUnavailable, ConfigError) as error:
                # Others that were waiting all through the failed call would only fail in the same way, later.
                with self._changed:
                    waiters += [waiter for _, _, waiter in self._schedule if waiter.began <= began]
                for waiter in waiters:
                    if not waiter.done:
                        waiter.finish(copy.copy(error))
            with self._changed:
                for waiter in waiters:
                    if waiter.done:
                        continue
                    if waiter.deadline <= began:
                        waiter.finish(TimeoutError())
                    else:
                        self._schedule_read(waiter)

    def _next_batch(self) -> list[Waiter]:
        """Sleep until some waiters are due. An empty list ends the thread."""
        with self._changed:
            while self._schedule and (pause := self._schedule[0][0] - time.monotonic()) > 0:
                self._changed.wait(pause)
            due: list[Waiter] = []
            now = time.monotonic()
            while self._schedule and self._schedule[0][0] <= now and len(due) < BATCH_SIZE:
                due.append(heapq.heappop(self._schedule)[2])
            self._running = bool(due)
            return due


def _read_each_if_one_fails(session: StoreSession, waiters: list[Waiter]) -> None:
    """Read the tasks together, and one by one after an error, so a damaged task fails only its waiters."""
    try:
        _read(session, waiters)
    except (StoreUnavailable, ConfigError):
        raise
    except Exception as error:
        if len(waiters) == 1:
            waiters[0].finish(error)
            return
        for waiter in waiters:
            if not waiter.done:
                _read_each_if_one_fails(session, [waiter])


def _read(session: StoreSession, waiters: list[Waiter]) -> None:
    """Answer the waiters whose tasks have ended or are not kept."""
    if polled := list({waiter.task_id for waiter in waiters if waiter.unfinished}):
        statuses = dict(zip(polled, reading.statuses(session, polled), strict=True))
        for waiter in waiters:
            status = statuses.get(waiter.task_id)
            waiter.unfinished = status is not None and not status.final
    # A new waiter's task has often ended already, so its first read asks for the outcome at once.
    if wanted := list({waiter.task_id for waiter in waiters if not waiter.unfinished}):
        records = dict(zip(wanted, reading.outcomes(session, wanted), strict=True))
        for waiter in waiters:
            if waiter.unfinished:
                continue
            record = records[waiter.task_id]
            if record is None or record.status.final:
                waiter.finish(record)
            else:
                waiter.unfinished = True


_watches: WeakKeyDictionary[StoreSession, _Watch] = WeakKeyDictionary()


def add(session: StoreSession, waiter: Waiter) -> None:
    """Poll for `waiter` until it is done."""
    (_watches.get(session) or _watches.setdefault(session, _Watch())).add(session, waiter)


if hasattr(os, "register_at_fork"):
    # A forked child has neither the polling threads nor the callers that they served.
    os.register_at_fork(after_in_child=_watches.clear)
