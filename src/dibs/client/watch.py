"""One thread that reads the store for all of the threads and coroutines that wait through a client.

It polls, and a notification makes it read for every waiter at once, which is a *sweep*. A notification does
not say whom it concerns, so sweeps are rationed. Each costs some time from an allowance that real time
refills, and gets part of that back for each waiter that it answers. While the allowance lasts, the poll is
slow. Otherwise it is as quick as it would be with no listener.
"""

from __future__ import annotations

import copy
import heapq
import itertools
import math
import os
import threading
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from dibs.client.notifications import ReaderListener
from dibs.client.session import StoreSession
from dibs.client.waiters import Waiter, read_for
from dibs.core.records import BATCH_SIZE
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores import threads

# Seconds between two reads for one waiter, longest first. Each interval divides the one before it.
_INTERVALS = [0.25 / 2**halvings for halvings in range(9)]
_SLOW_INTERVALS = [1 / 2**halvings for halvings in range(6)]
# A sweep costs these seconds, and more for each waiter, up to the longest of `_INTERVALS`.
_SWEEP_COST = 0.05
_WAITER_COST = 0.0004
_ALLOWANCE = 0.5
_LINGER = 5.0  # Seconds for which the listener outlasts the last waiter.
# Seconds that a wait may outlast its timeout, if the store is slow to answer the read made at the deadline.
_GRACE = 1.0


class _Watch:
    """Reads on one thread, for as long as it has waiters."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._schedule: list[tuple[float, int, Waiter]] = []  # A heap, ordered by the time of the next read.
        self._order = itertools.count()
        self._running = False
        self._stopped_at = 0.0
        self._listener: ReaderListener | None = None
        self._notified_at = self._swept_at = -math.inf
        self._next_sweep = -math.inf  # The allowance is the time since then, up to `_ALLOWANCE`.
        self._refundable = 0.0

    def add(self, session: StoreSession, waiter: Waiter) -> None:
        with self._changed:
            if not self._running:
                threads.start(self._run, session)
                self._running = True
            if self._listener and self._listener.store is not session.store:
                self._listener = None
            self._schedule_read(waiter, time.monotonic())
            self._changed.notify()

    def _notify(self) -> None:
        with self._changed:
            is_first, self._notified_at = self._notified_at <= self._swept_at, time.monotonic()
            if is_first:
                self._changed.notify()

    def _needs_listener(self) -> bool:
        return self._running or time.monotonic() < self._stopped_at + _LINGER

    def _schedule_read(self, waiter: Waiter, now: float) -> None:
        # A waiter that was added after a sweep began, but read before it, may have missed a notification.
        if waiter.read_at is None or waiter.read_at < self._swept_at:
            due = now
        else:
            is_notified = self._listener and self._listener.is_listening and self._next_sweep <= now
            waited = now - waiter.began
            intervals, longest = (_SLOW_INTERVALS, waited) if is_notified else (_INTERVALS, waited / 10)
            interval = next((one for one in intervals if one <= longest), intervals[-1])
            # The time is rounded to a multiple of the interval, so that waiters are due together and share a
            # read.
            due = min((math.floor(now / interval) + 1) * interval, waiter.deadline)
        heapq.heappush(self._schedule, (due, next(self._order), waiter))

    def _run(self, session: StoreSession) -> None:
        while due := self._next_batch():
            waiters = [waiter for waiter in due if not (waiter.done or waiter.is_gone())]
            began = time.monotonic()
            try:
                read_for(session, waiters)
            except (StoreUnavailable, ConfigError) as error:
                # Others that were waiting all through the failed call would only fail in the same way, later.
                with self._changed:
                    waiters += [waiter for _, _, waiter in self._schedule if waiter.began <= began]
                for waiter in waiters:
                    if not waiter.done:
                        waiter.finish(copy.copy(error))
            with self._changed:
                self._after_read(session, waiters, began)

    def _after_read(self, session: StoreSession, waiters: list[Waiter], began: float) -> None:
        left, now = [waiter for waiter in waiters if not waiter.done], time.monotonic()
        refund = min(self._refundable, (len(waiters) - len(left)) * (_SWEEP_COST + _WAITER_COST))
        self._next_sweep -= refund
        self._refundable -= refund
        for waiter in left:
            if waiter.deadline <= began:
                waiter.finish(TimeoutError())
            else:
                self._schedule_read(waiter, now)
        # A client whose calls are all answered by their first read never needs a listener's connection.
        if (self._listener is None or self._listener.closed.is_set()) and not all(w.done for w in left):
            self._listener = ReaderListener(session.store, self._notify, self._needs_listener)

    def _next_batch(self) -> list[Waiter]:
        """Sleep until some waiters are due. An empty list ends the thread."""
        with self._changed:
            while self._schedule:
                now, wake_at = time.monotonic(), self._schedule[0][0]
                if self._notified_at > self._swept_at:
                    if self._next_sweep <= now:
                        self._sweep(now)
                        break
                    wake_at = min(wake_at, self._next_sweep)
                if wake_at <= now:
                    break
                self._changed.wait(wake_at - now)
            due: list[Waiter] = []
            now = time.monotonic()
            while self._schedule and self._schedule[0][0] <= now and len(due) < BATCH_SIZE:
                due.append(heapq.heappop(self._schedule)[2])
            self._running, self._stopped_at = bool(due), now
            return due

    def _sweep(self, now: float) -> None:
        """Make every waiter due. Those that already were keep their places, so that none is starved."""
        self._schedule = [(min(due, now), order, waiter) for due, order, waiter in self._schedule]
        heapq.heapify(self._schedule)
        self._refundable = min(_SWEEP_COST + _WAITER_COST * len(self._schedule), _INTERVALS[0])
        self._next_sweep = max(self._next_sweep, now - _ALLOWANCE) + self._refundable
        self._swept_at = now


_watches: WeakKeyDictionary[StoreSession, _Watch] = WeakKeyDictionary()


def _add(session: StoreSession, waiter: Waiter) -> None:
    (_watches.get(session) or _watches.setdefault(session, _Watch())).add(session, waiter)


def wait(session: StoreSession, waiter: Waiter) -> bool:
    """Block until the waiter has its answer, or return False at its deadline. Raises what its read raised."""
    answered = threading.Event()
    waiter.wake = answered.set
    try:
        _add(session, waiter)
        while not answered.wait(_until_next_check(waiter)):
            if _is_overdue(waiter):
                return False
    finally:
        waiter.done = True
    return _is_answered(waiter)


async def await_answer(session: StoreSession, waiter: Waiter) -> bool:
    """Do the same as `wait` from a coroutine, without a thread for each caller."""
    import asyncio

    loop, answered = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop may have been closed.
            loop.call_soon_threadsafe(answered.set)

    waiter.wake, waiter.is_gone = wake, loop.is_closed
    try:
        _add(session, waiter)
        while not waiter.done:
            alarm = loop.call_later(_until_next_check(waiter), answered.set)
            try:
                await answered.wait()
            finally:
                alarm.cancel()
            answered.clear()
            if _is_overdue(waiter):
                return False
    finally:
        waiter.done = True
    return _is_answered(waiter)


def _until_next_check(waiter: Waiter) -> float:
    """Return the seconds until the caller checks its own deadline. Locks refuse very long timeouts."""
    return min(max(waiter.deadline - time.monotonic(), 0) + _GRACE, 3_600)


def _is_overdue(waiter: Waiter) -> bool:
    """The watch normally reports a timeout, but it cannot while an outage holds up its read."""
    return waiter.read_at is not None and not waiter.done and time.monotonic() > waiter.deadline


def _is_answered(waiter: Waiter) -> bool:
    if waiter.error is None or isinstance(waiter.error, TimeoutError):
        return waiter.error is None
    raise waiter.error


if hasattr(os, "register_at_fork"):
    # A forked child has neither the polling threads nor the callers that they served.
    os.register_at_fork(after_in_child=_watches.clear)
