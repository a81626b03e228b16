"""Bounding the interpreter's own exit, which would wait for ever for a thread or an exit hook."""

from __future__ import annotations

import atexit
import contextlib
import logging
import signal
import sys
import threading
import time

log = logging.getLogger("dibs.worker")

_THREAD_SECONDS = 2.0


def time_to_quit(grace: float) -> float:
    """The seconds that a child gets for its shutdown hooks and its exit, before it is killed."""
    return max(grace, 5)


def limit_exit(grace: float) -> None:
    """Once this process exits, interrupt its wait for threads, and each exit hook that hangs.

    Python carries on with the rest of its exit after such an interruption, as it does after Ctrl-C.
    """
    exit_began, threads_joined = threading.Event(), threading.Event()
    main = threading.main_thread().ident or 0

    # A thread and not a timer, which would go on after Python has dropped its signal handlers, and kill it.
    def keep_time() -> None:
        exit_began.wait()
        while not threads_joined.wait(_THREAD_SECONDS):
            signal.pthread_kill(main, signal.SIGALRM)
        while True:
            time.sleep(time_to_quit(grace) / 2)
            signal.pthread_kill(main, signal.SIGALRM)

    def interrupt(*_: object) -> None:
        obstacle = "an exit hook" if threads_joined.is_set() else "a thread that is still running"
        log.warning("exiting without waiting any longer for %s", obstacle)
        raise _Overdue

    def before_threads() -> None:
        report = sys.unraisablehook
        sys.unraisablehook = lambda raised: None if raised.exc_type is _Overdue else report(raised)
        signal.signal(signal.SIGALRM, interrupt)
        atexit.register(threads_joined.set)  # The last to be registered runs first.
        exit_began.set()

    with contextlib.suppress(RuntimeError):  # With no thread to be had, the exit has no limit.
        threading.Thread(target=keep_time, name="dibs-exit", daemon=True).start()
    # `atexit` comes too late, after the threads have been joined. `concurrent.futures` uses this too.
    threading._register_atexit(before_threads)  # type: ignore[attr-defined]


class _Overdue(BaseException):
    pass
