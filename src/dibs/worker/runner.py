"""Runs handlers in this process: coroutines on one event loop, synchronous functions on threads."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, NoReturn

from dibs.app.app import App
from dibs.app.observers import StackFrame, observers
from dibs.app.process_hooks import hooks_for
from dibs.client.results import handler_context
from dibs.core import codec, retry
from dibs.core.exchange import Job, Outcome
from dibs.core.records import SECOND, Kind
from dibs.errors import ConfigError
from dibs.worker import advice, bulk_calls, monkeypatching, observing, shared_parents
from dibs.worker.bulk_run import BulkRun
from dibs.worker.handler_run import HandlerRun
from dibs.worker.stops import Stop, timeout_of

log = logging.getLogger("dibs.worker")

_FAILED = Kind.FAILED  # Reading an enum's member is slow before Python 3.12.


class Runner:
    """`start` is for one thread at a time. `report` is called once for each job, from any thread.

    `report_stopped` takes its place for a job that was told to stop. With `owns_process`, the working
    directory that the start-up hooks leave is restored whenever a task starts while no other runs. If
    there are observers, `report_overdue` gets the token and the stack of a handler whose time is up.
    """

    def __init__(
        self,
        app: App,
        slots: int,
        lease: float,
        report: Callable[[Outcome], None],
        loop: asyncio.AbstractEventLoop | None = None,
        report_stopped: Callable[[Outcome], None] | None = None,
        owns_process: bool = False,
        queues: list[str] | None = None,
        report_overdue: Callable[[str, tuple[StackFrame, ...]], None] = lambda token, stack: None,
    ) -> None:
        self._queues = queues  # those that the worker serves, which decide its hooks
        self._app = app
        self._slots = slots
        self._lease = lease
        self._report = report
        self._report_stopped = report_stopped or report
        self._report_overdue = report_overdue
        self._pid = os.getpid()
        self._owns_process = owns_process
        self._directory: str | None = None
        self._running: dict[str, HandlerRun] = {}
        self._on_threads: set[str] = set()
        self._queue: SimpleQueue[HandlerRun | None] = SimpleQueue()
        self._threads = 0
        self._loop = loop
        self._own_loop: threading.Thread | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}  # The loop itself keeps only weak references.
        self._next_timeout = math.inf
        self._timeout_moved: threading.Condition | None = None
        self._closed = False

    def open(self) -> None:
        monkeypatching.refuse()
        for hook in hooks_for(self._app._startup, self._queues):
            self._call_hook(hook)
            monkeypatching.refuse()
        if self._owns_process:
            self._directory = os.getcwd()

    def close(self) -> None:
        self.stop(list(self._running), Stop.LOST)  # Some are left only if the engine has failed.
        self._restore_directory()
        for hook in hooks_for(self._app._shutdown[::-1], self._queues):
            try:
                self._call_hook(hook)
            except Exception:
                log.exception("a shutdown hook failed")
        observing.flush()
        self.discard()

    def discard(self) -> None:
        """End the threads, without calling any hook."""
        self._closed = True
        for _ in range(self._threads):
            self._queue.put(None)
        self._schedule_timeout(0)
        if self._loop and self._own_loop:
            self._stop_loop()
            self._own_loop.join(5)

    def start(self, jobs: Sequence[Job]) -> None:
        self._restore_directory()
        handlers, coroutines = self._app.handlers, []
        parents = shared_parents.share(self._app._session, jobs)
        for job in jobs:
            handler = handlers.get(job.name)
            is_call = bulk_calls.is_call(job)
            # The code on disk may have changed since the supervisor read it.
            if handler is None or is_call != (handler._bulk is not None):
                self._report(retry.unstarted(job, 5 * SECOND))
                continue
            run = self._running[job.token] = (BulkRun if is_call else HandlerRun)(handler, job, self._lease)
            if job.after and not is_call:
                run._shared_parents = parents.get(job.token)
            try:
                if timeout := timeout_of(job, handler._options):
                    run._deadline = time.monotonic() + timeout
                    self._schedule_timeout(run._deadline)
                if handler._is_async:
                    self._ensure_loop()
                    coroutines.append(run)
                    continue
                if len(self._on_threads) >= self._threads:
                    _start_thread(f"dibs-{self._threads}", self._run_queued)
                    self._threads += 1
            except (RuntimeError, OSError, ConfigError) as error:
                remedy = "" if isinstance(error, ConfigError) else "; lower the concurrency"
                log.error("%s %s has no thread to run on%s: %s", job.name, job.id, remedy, error)
                del self._running[job.token]
                self._report(retry.unstarted(job, SECOND))
                continue
            self._on_threads.add(job.token)
            self._queue.put(run)
        if coroutines:
            self._call_on_loop(self._create_tasks, coroutines)

    def drain(self) -> None:
        for run in self._running.copy().values():
            run._draining = True

    def stop(self, tokens: Iterable[str], why: str) -> None:
        for token in tokens:
            run = self._running.get(token)
            if run and run._stop is None:
                if observers and why == Stop.TIMEOUT:
                    run._stack = observing.stack_of(run)
                    self._report_overdue(token, run._stack)
                run._stop = why
                if run._handler._is_async:
                    self._call_on_loop(_cancel, run)

    def stop_members(self, call: str, tokens: Iterable[str], why: str) -> None:
        if isinstance(run := self._running.get(call), BulkRun):
            run._stop_members(tokens, why)

    def abandon_coroutines(self) -> list[Outcome]:
        """Return outcomes for the coroutines that were left on an event loop which has closed."""
        left = [run for run in self._running.copy().values() if run._handler._is_async]
        for run in left:
            del self._running[run._job.token]
        return [
            retry.interrupted(job) if job.token in self._tasks else retry.unstarted(job)
            for job in (run._job for run in left)
        ]

    def _restore_directory(self) -> None:
        """Undo a handler's `os.chdir`. Going by name also follows a directory that a deploy has replaced."""
        if self._directory and not self._running:
            with contextlib.suppress(OSError):
                os.chdir(self._directory)

    def _stop_loop(self) -> None:
        self._call_on_loop(lambda loop: loop.stop(), self._loop)

    def _call_on_loop(self, callback: Callable[[Any], None], argument: Any) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # The loop's owner has closed it.
                self._loop.call_soon_threadsafe(callback, argument, context=contextvars.Context())

    def _run_queued(self) -> None:
        while run := self._queue.get():
            self._execute(run)
            del run

    def _execute(self, run: HandlerRun) -> None:
        # Each task gets a new context, or its variables would reach the next.
        outcome = contextvars.Context().run(self._observed_outcome if observers else _outcome, run)
        self._on_threads.discard(outcome.token)
        self._finish(run, outcome)

    def _observed_outcome(self, run: HandlerRun) -> Outcome:
        job = run._job
        with observing.running(run):
            outcome = _outcome(run)
            if os.getpid() == self._pid:  # How a handler's fork ends is no failure of the task.
                observing.report_run(run, job, outcome)
        return outcome

    def _create_tasks(self, runs: list[HandlerRun]) -> None:
        loop = asyncio.get_running_loop()
        for run in runs:
            self._tasks[run._job.token] = loop.create_task(self._run_coroutine(run))
        loop.call_soon(self._give_back_cancelled, runs)

    def _give_back_cancelled(self, runs: list[HandlerRun]) -> None:
        """A task that is cancelled before its first step runs no line, and so would report nothing."""
        for run in runs:
            if (task := self._tasks.get(run._job.token)) and task.done():
                del self._tasks[run._job.token]
                if task.cancelled():
                    self._finish(run, retry.unstarted(run._job))

    async def _run_coroutine(self, run: HandlerRun) -> None:
        try:
            outcome = await (self._observed_coroutine(run) if observers else run._aexecute())
        except BaseException as error:
            outcome = _cut_short(run, error)
        self._tasks.pop(outcome.token, None)
        self._finish(run, outcome)

    async def _observed_coroutine(self, run: HandlerRun) -> Outcome:
        job = run._job
        with observing.running(run):
            try:
                outcome = await run._aexecute()
            except BaseException as error:
                outcome = _cut_short(run, error)
            if os.getpid() == self._pid:
                observing.report_run(run, job, outcome)
        return outcome

    def _finish(self, run: HandlerRun, outcome: Outcome) -> None:
        if os.getpid() != self._pid:
            _end_fork(outcome)
        if outcome.kind is _FAILED:
            advice.add(outcome)
        if self._running.pop(outcome.token, None):
            (self._report if run._stop is None else self._report_stopped)(outcome)

    def _schedule_timeout(self, at: float) -> None:
        if self._timeout_moved is None:
            if self._closed:
                return
            moved = threading.Condition()
            _start_thread("dibs-timeouts", self._enforce_timeouts, moved)
            self._timeout_moved = moved
        with self._timeout_moved:
            if at < self._next_timeout:
                self._next_timeout = at
                self._timeout_moved.notify()

    def _enforce_timeouts(self, moved: threading.Condition) -> None:
        with moved:
            while not self._closed:
                if (left := self._next_timeout - time.monotonic()) > 0:
                    moved.wait(min(left, 3600))
                    continue
                now = time.monotonic()
                timed = {t: a._deadline for t, a in self._running.copy().items() if a._deadline is not None}
                self.stop([token for token, at in timed.items() if at <= now], Stop.TIMEOUT)
                self._next_timeout = min((at for at in timed.values() if at > now), default=math.inf)

    def _call_hook(self, hook: Callable[[], Any]) -> None:
        if inspect.iscoroutine(result := hook()):
            loop = self._ensure_loop()
            future = asyncio.run_coroutine_threadsafe(result, loop)
            while not (wait([future], 0.1).done or future.cancelled() or loop.is_closed()):
                pass
            future.result(0)

    def _ensure_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            loop = self._new_loop()
            try:
                thread = _start_thread("dibs-loop", self._run_own_loop, loop)
            except (RuntimeError, ConfigError):
                loop.close()
                raise
            self._loop, self._own_loop = loop, thread
        return self._loop

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_TrackingExecutor(self._slots + 16, "dibs-to-thread"))
        return loop

    def _run_own_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        run_loop_until(loop, lambda: self._closed)
        close_loop(loop)


def _outcome(run: HandlerRun) -> Outcome:
    try:
        return run._execute()
    except BaseException as error:
        return _cut_short(run, error)


def _cut_short(run: HandlerRun, error: BaseException) -> Outcome:
    return retry.cut_short(run._job, codec.describe(error))


def run_loop_until(loop: asyncio.AbstractEventLoop, done: Callable[[], bool]) -> None:
    """Run the loop until it is stopped at a time when `done` returns true."""
    while not done():
        # asyncio lets these two out of any task, and a handler may have stopped the loop itself.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def close_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Give the tasks that are left a second to be cancelled, and close the loop."""

    async def finish() -> None:
        if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
            for leftover in leftovers:
                leftover.cancel()
            await asyncio.wait(leftovers, timeout=1)
        await loop.shutdown_asyncgens()

    task = loop.create_task(finish())
    task.add_done_callback(lambda _: loop.stop())
    run_loop_until(loop, task.done)
    loop.close()


def _start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    monkeypatching.refuse()  # A handler may have imported a module that patches.
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def _end_fork(outcome: Outcome) -> NoReturn:
    """A handler's fork has left the handler. It must not go on as a copy of the worker."""
    error = None if outcome.kind is Kind.COMPLETED else codec.decode_error(outcome.data)
    if error and error.type == "SystemExit" and (error.message or "0").isdecimal():
        os._exit(int(error.message or 0) % 256)
    os._exit(1 if error else 0)


def _cancel(run: HandlerRun) -> None:
    if run._task:
        run._task.cancel()


class _TrackingExecutor(ThreadPoolExecutor):
    """Notes each call on its run, so that a stopped coroutine can wait for its threads."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        if isinstance(run := handler_context.get(), HandlerRun):
            run._threads = (*(other for other in run._threads if not other.done()), future)
        return future
