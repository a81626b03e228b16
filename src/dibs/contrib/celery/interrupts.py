"""Raising an exception in a running task: at its soft time limit, or when it is cancelled."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from types import FrameType

from celery.exceptions import SoftTimeLimitExceeded

import dibs

_POLL = 0.1  # Seconds between looks at whether the task has been cancelled.


class Terminated(BaseException):
    """Unwinds a task that was revoked with `terminate=True`. `except Exception` lets it through."""


class _Interrupter:
    """A thread that signals the main thread, since only a signal also ends a sleep or a blocking call."""

    def __init__(self) -> None:
        self._ctx: dibs.Context | None = None
        self._soft_limit_at = math.inf
        self._terminated = False
        self._changed = threading.Event()
        self._pid = 0

    @contextlib.contextmanager
    def watching(self, ctx: dibs.Context, soft_limit: float | None) -> Iterator[None]:
        """Interrupt the block when its time comes. Only the main thread can be interrupted."""
        if threading.current_thread() is not threading.main_thread():
            if soft_limit:
                warnings.warn(
                    f"the soft time limit of {ctx.name!r} cannot be raised on a thread; run `dibs worker` "
                    "with --concurrency 1 and at least one process",
                    RuntimeWarning,
                    stacklevel=1,
                )
            yield
            return
        if self._pid != os.getpid():
            self._pid = os.getpid()
            signal.signal(signal.SIGUSR1, self._on_signal)  # Celery's own pool uses the same signal.
            threading.Thread(target=self._watch, name="dibs-celery-limits", daemon=True).start()
        self._soft_limit_at = time.monotonic() + soft_limit if soft_limit else math.inf
        self._terminated = False
        try:
            self._ctx = ctx
            if soft_limit and soft_limit < _POLL:
                self._changed.set()
            yield
        finally:
            self._ctx = None

    def _is_cancelled(self) -> bool:
        ctx = self._ctx
        return ctx is not None and ctx.stop_reason == "cancelled" and not self._terminated

    def _is_late(self) -> bool:
        return self._ctx is not None and time.monotonic() >= self._soft_limit_at

    def _watch(self) -> None:
        while True:
            left = self._soft_limit_at - time.monotonic()
            self._changed.wait(min(max(left, 0.005), _POLL) if self._ctx else _POLL)
            self._changed.clear()
            if self._is_cancelled() or self._is_late():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if _is_calling_the_store(frame):
            return  # An exception could leave a reply unread on a connection. The signal comes again soon.
        # The tests are repeated here, because the task that the signal was meant for may have ended.
        if self._is_cancelled():
            self._terminated = True
            raise Terminated
        if self._is_late():
            self._soft_limit_at = math.inf
            raise SoftTimeLimitExceeded


def _is_calling_the_store(frame: FrameType | None) -> bool:
    while frame and not frame.f_globals.get("__name__", "").startswith(("dibs.stores.", "dibs.client.write")):
        frame = frame.f_back
    return frame is not None


watching = _Interrupter().watching
