"""Bounding the interpreter's own exit, which would wait for ever for a thread or an exit hook."""

from __future__ import annotations

import atexit
import logging
import signal
import sys
import threading

log = logging.getLogger("dibs.worker")

_THREAD_SECONDS = 2.0


def time_to_quit(grace: float) -> float:
    """The seconds that a child gets for its shutdown hooks and its exit, before it is killed."""
    return max(grace, 5)


def limit_exit(grace: float) -> None:
    """Once this process exits, interrupt its wait for threads, and each exit hook that hangs.

    Python carries on with the rest of its exit after such an interruption, as it does after Ctrl-C.
    """
    hook_seconds = time_to_quit(grace) / 2
    obstacle = "a thread that is still running"

    def interrupt(*_: object) -> None:
        log.warning("exiting without waiting any longer for %s", obstacle)
        raise _Overdue

    def before_threads() -> None:
        report = sys.unraisablehook
        sys.unraisablehook = lambda raised: None if raised.exc_type is _Overdue else report(raised)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, _THREAD_SECONDS, _THREAD_SECONDS)
        atexit.register(before_hooks)  # The last to be registered runs first.

    def before_hooks() -> None:
        nonlocal obstacle
        obstacle = "an exit hook"
        signal.setitimer(signal.ITIMER_REAL, hook_seconds, hook_seconds)

    # `atexit` comes too late, after the threads have been joined. `concurrent.futures` uses this too.
    threading._register_atexit(before_threads)  # type: ignore[attr-defined]


class _Overdue(BaseException):
    pass
