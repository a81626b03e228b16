"""dibs's own threads, on which coroutines make blocking calls.

The event loop's default executor is the application's. asyncio resolves host names on it, so store calls
that filled it during an outage would stop unrelated work.
"""

from __future__ import annotations

import contextvars
import functools
import math
import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_THREADS_PER_OWNER = 32
_IDLE_SECONDS = 5


async def run_in_thread(function: Callable[..., T], *args: Any, owner: object = None) -> T:
    """Call `function` on one of dibs's threads, with a copy of the caller's context variables.

    Calls with the same `owner`, such as a client's link, share a bounded number of threads, and never wait
    for another owner's calls. A call with no owner starts at once, so its caller must bound their number.
    Cancelling drops a call that has not started, and leaves one that has started to finish.
    """
    import asyncio

    call = functools.partial(contextvars.copy_context().run, function, *args)
    return await asyncio.wrap_future(_pool_of(owner).submit(call))


def start(function: Callable[..., object], *args: Any) -> None:
    """Call `function` on one of dibs's threads, and do not wait. It must handle its own errors."""
    _shared.submit(functools.partial(function, *args))


class _Pool:
    """Threads that start on demand and end when idle.

    They are daemons. Python joins a `ThreadPoolExecutor`'s threads at exit, which in an outage would hold
    the process until every call had reached its deadline.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, call: Callable[[], T]) -> Future[T]:
        from concurrent.futures import Future

        future: Future[T] = Future()
        with self._lock:
            if self._threads <= self._unfinished and self._threads < self._limit:
                threading.Thread(target=self._work, name="dibs-call", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._calls.put((call, future))
        return future

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._calls.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return

    def _run(self, call: Callable[[], T], future: Future[T]) -> None:
        answer = None
        if future.set_running_or_notify_cancel():
            try:
                answer = functools.partial(future.set_result, call())
            except BaseException as error:
                answer = functools.partial(future.set_exception, error)
        # The thread counts as free before the caller wakes, so that the caller's next call reuses it.
        with self._lock:
            self._unfinished -= 1
        if answer:
            answer()


_shared = _Pool(math.inf)
_owned: WeakKeyDictionary[object, _Pool] = WeakKeyDictionary()


def _pool_of(owner: object) -> _Pool:
    if owner is None:
        return _shared
    return _owned.get(owner) or _owned.setdefault(owner, _Pool(_THREADS_PER_OWNER))


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, and must not repeat the calls that were queued."""
    global _shared
    _shared = _Pool(math.inf)
    _owned.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
