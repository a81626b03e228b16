"""Runs handlers in this process: coroutines on one event loop, plain functions on threads."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from dibs import codec, policy
from dibs.app.app import App
from dibs.client.results import handler_context
from dibs.records import SECOND, Job, Outcome
from dibs.worker.attempt import Attempt
from dibs.worker.stops import Stop, timeout_of

log = logging.getLogger("dibs.worker")


class Runner:
    """`start` is for one thread at a time. `report` is called once for each job, from any thread."""

    def __init__(
        self,
        app: App,
        slots: int,
        lease: float,
        report: Callable[[Outcome], None],
        loop: asyncio.AbstractEventLoop | None = None,
        may_let_go: Callable[[], bool] = lambda: True,
    ) -> None:
        self._app = app
        self._slots = slots
        self._lease = lease
        self._report = report
        self._may_let_go = may_let_go
        self._running: dict[str, Attempt] = {}
        self._on_threads: set[str] = set()
        self._queue: SimpleQueue[Attempt | None] = SimpleQueue()
        self._threads = 0
        self._loop = loop
        self._own_loop: threading.Thread | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}  # the loop itself keeps only weak references
        self._alarm = math.inf
        self._alarm_moved: threading.Condition | None = None
        self._closed = False

    def open(self) -> None:
        for hook in self._app._startup:
            self._call(hook)

    def close(self) -> None:
        for hook in reversed(self._app._shutdown):
            try:
                self._call(hook)
            except Exception:
                log.exception("a shutdown hook failed")
        self.discard()

    def discard(self) -> None:
        """End the threads, without calling any hook."""
        self._closed = True
        for _ in range(self._threads):
            self._queue.put(None)
        self._set_alarm(0)
        if self._loop and self._own_loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._own_loop.join(5)

    def start(self, jobs: Iterable[Job]) -> None:
        handlers, coroutines = self._app.handlers, []
        for job in jobs:
            handler = handlers.get(job.name)
            if handler is None:  # the code on disk has changed since the supervisor read it
                self._report(policy.unstarted(job, 5 * SECOND))
                continue
            attempt = self._running[job.token] = Attempt(handler, job, self._lease)
            if timeout := timeout_of(job, handler._plan):
                attempt._deadline = time.monotonic() + timeout
                self._set_alarm(attempt._deadline)
            if handler._is_async:
                coroutines.append(attempt)
                continue
            self._on_threads.add(job.token)
            if len(self._on_threads) > self._threads:
                threading.Thread(target=self._serve, name=f"dibs-{self._threads}", daemon=True).start()
                self._threads += 1
            self._queue.put(attempt)
        if coroutines:
            self._the_loop().call_soon_threadsafe(self._spawn, coroutines, context=contextvars.Context())

    def stop(self, tokens: Iterable[str], why: str) -> None:
        for token in tokens:
            attempt = self._running.get(token)
            if attempt and attempt._stop is None:
                attempt._stop = why
                if attempt._handler._is_async and self._loop:
                    self._loop.call_soon_threadsafe(_cancel, attempt)

    def _serve(self) -> None:
        while attempt := self._queue.get():
            try:
                # A new context each time, or one task's variables would reach the next.
                outcome = contextvars.Context().run(attempt._run)
            except BaseException as error:
                outcome = policy.cut_short(attempt._job, codec.describe(error))
            self._on_threads.discard(outcome.token)
            self._finish(attempt, outcome)
            del attempt, outcome

    def _spawn(self, attempts: list[Attempt]) -> None:
        create = asyncio.get_running_loop().create_task
        for attempt in attempts:
            self._tasks[attempt._job.token] = create(self._await(attempt))

    async def _await(self, attempt: Attempt) -> None:
        try:
            outcome = await attempt._arun()
        except BaseException as error:
            outcome = policy.cut_short(attempt._job, codec.describe(error))
        self._tasks.pop(outcome.token, None)
        self._finish(attempt, outcome)

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        del self._running[outcome.token]
        if attempt._stop is None or self._may_let_go():
            self._report(outcome)

    def _set_alarm(self, at: float) -> None:
        if self._alarm_moved is None:
            if self._closed:
                return
            self._alarm_moved = threading.Condition()
            threading.Thread(
                target=self._ring, args=(self._alarm_moved,), name="dibs-alarm", daemon=True
            ).start()
        with self._alarm_moved:
            if at < self._alarm:
                self._alarm = at
                self._alarm_moved.notify()

    def _ring(self, moved: threading.Condition) -> None:
        with moved:
            while not self._closed:
                if (left := self._alarm - time.monotonic()) > 0:
                    moved.wait(min(left, 3600))
                    continue
                now = time.monotonic()
                timed = {t: a._deadline for t, a in self._running.copy().items() if a._deadline is not None}
                self.stop([token for token, at in timed.items() if at <= now], Stop.TIMEOUT)
                self._alarm = min((at for at in timed.values() if at > now), default=math.inf)

    def _call(self, hook: Callable[[], Any]) -> None:
        if inspect.iscoroutine(result := hook()):
            asyncio.run_coroutine_threadsafe(result, self._the_loop()).result()

    def _the_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(_Threads(self._slots + 16, "dibs-to-thread"))
            self._own_loop = threading.Thread(
                target=self._spin, args=(self._loop,), name="dibs-loop", daemon=True
            )
            self._own_loop.start()
        return self._loop

    def _spin(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        while not self._closed:
            # asyncio lets these two out of any task, and a handler may have stopped the loop itself.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        strays = asyncio.all_tasks(loop)
        for task in strays:
            task.cancel()
        with contextlib.suppress(RuntimeError):
            if strays:
                loop.run_until_complete(asyncio.wait(strays, timeout=1))
            loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def _cancel(attempt: Attempt) -> None:
    if attempt._task:
        attempt._task.cancel()


class _Threads(ThreadPoolExecutor):
    """Notes which attempt each call belongs to."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        if isinstance(attempt := handler_context.get(), Attempt):
            attempt._threads = (*(other for other in attempt._threads if not other.done()), future)
        return future
