"""Running one task at a time on the main thread, since only there can code set signal handlers."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from dibs.core.exchange import Job, Outcome
from dibs.worker.handler_run import HandlerRun
from dibs.worker.runner import Runner, close_loop, run_loop_until


class MainThreadRunner(Runner):
    """A runner with one slot. The main thread calls `open`, `serve` and `close`; another calls the rest."""

    def open(self) -> None:
        self._threads = 1  # The main thread is that one, so `start` makes no other.
        self._serving = True
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        super().open()
        self._app_has_timer = any(signal.getitimer(signal.ITIMER_REAL))

    def serve(self) -> None:
        """Run the jobs that `start` is given, until `stop_serving`."""
        while self._serving:
            if not self._queue.empty() and (run := self._queue.get()):
                with self._loop_on_another_thread():
                    self._execute(run)
                del run
            elif self._loop:
                run_loop_until(self._loop, lambda: not (self._serving and self._queue.empty()))
            else:
                self._wakeups.get()

    def start(self, jobs: Sequence[Job]) -> None:
        super().start(jobs)
        if not self._queue.empty():
            self._wake()

    def stop_serving(self) -> None:
        self._serving = False
        self._wake()

    def discard(self) -> None:
        super().discard()
        if self._loop:
            close_loop(self._loop)

    def _wake(self) -> None:
        if self._loop:
            self._stop_loop()
        else:
            self._wakeups.put(None)

    def _finish(self, run: HandlerRun, outcome: Outcome) -> None:
        if not self._app_has_timer:
            signal.alarm(0)  # An alarm that this task left set would interrupt the next.
        super()._finish(run, outcome)

    def _ensure_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = self._new_loop()
            self._wakeups.put(None)
        return self._loop

    def _call_hook(self, hook: Callable[[], Any]) -> None:
        with (
            contextlib.nullcontext() if inspect.iscoroutinefunction(hook) else self._loop_on_another_thread()
        ):
            result = hook()
        if inspect.iscoroutine(result):
            task = self._ensure_loop().create_task(result)
            task.add_done_callback(lambda _: self._stop_loop())
            run_loop_until(task.get_loop(), task.done)
            task.result()

    @contextlib.contextmanager
    def _loop_on_another_thread(self) -> Iterator[None]:
        """Keep the event loop running while synchronous code, which may wait on it, has the main thread."""
        if self._loop is None:
            yield
            return
        done = threading.Event()
        thread = threading.Thread(
            target=run_loop_until, args=(self._loop, done.is_set), name="dibs-loop", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # With no thread to be had, the loop pauses instead.
            thread.start()
        try:
            yield
        finally:
            done.set()
            self._stop_loop()
            if thread.is_alive():
                thread.join()
