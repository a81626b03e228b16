"""Where the log of `dibs worker` goes: to the app's own handlers, and to standard error if it has none.

The app may set up logging at any time, even in a task. So dibs adds no handler to any logger, where it
would double lines, turn `basicConfig` off, or be removed by `dictConfig`. It decides for each record.
"""

from __future__ import annotations

import contextlib
import logging
import select
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from dibs.core.exchange import Job
from dibs.worker import log_formats, logs

# A longer write to a pipe may be mixed with another process's. POSIX promises at least 512 bytes.
_ATOMIC_WRITE = getattr(select, "PIPE_BUF", 512)
# These handlers write no log. The last is Django's.
_NOT_LOGS = {"NullHandler", "SMTPHandler", "AdminEmailHandler"}


def configure(level: int, as_json: bool) -> None:
    """Call this after importing the app. `level` is what the flags ask for, and INFO without any."""
    root, own = logging.getLogger(), logging.getLogger("dibs")
    if level != logging.INFO or not own.level:
        own.setLevel(level)
    if root.level == logging.WARNING and not _logs_among(root.handlers, as_json):
        root.setLevel(max(level, logging.INFO))
    if not isinstance(logging.lastResort, _LastResort):
        _install()
    last_resort = logging.lastResort = _LastResort(as_json)
    logs.WorkerLogger.errors_always = True
    logs.WorkerLogger.write_completions = last_resort.write_completions


def _install() -> None:
    call_handlers, basic_config = logging.Logger.callHandlers, logging.basicConfig

    def route(logger: logging.Logger, record: logging.LogRecord) -> None:
        if isinstance(last_resort := logging.lastResort, _LastResort):
            last_resort.cover(logger, record)
        call_handlers(logger, record)

    def configure_if_told_how(**settings: Any) -> None:
        # `logging.info()` calls this with no settings, which would replace the worker's format.
        if settings or not isinstance(logging.lastResort, _LastResort):
            basic_config(**settings)

    _LastResort.route = route if _is_standard(call_handlers) else None
    logging.Logger.callHandlers = route  # type: ignore[assignment, method-assign]
    logging.basicConfig = configure_if_told_how


class _LastResort(logging.NullHandler):
    """Takes the place of Python's own last resort, and writes what no handler of the app's will."""

    route: object = None  # dibs's wrapper of `Logger.callHandlers`, unless it wraps another library's

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._stderr = logging.StreamHandler(sys.stderr)
        self._format = log_formats.Json() if as_json else log_formats.Readable()
        self._stderr.setFormatter(self._format)

    def cover(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        handlers = list(logger.handlers)
        while logger.propagate and logger.parent:
            logger = logger.parent
            handlers += logger.handlers
        outputs = _logs_among(handlers, self._as_json)
        if self._as_json:
            for handler in outputs:
                handler.setFormatter(self._format)
        if record.name == logs.log.name and record.levelno >= logging.WARNING:
            needed = not any(record.levelno >= one.level and one.filter(record) for one in outputs)
        else:
            # A logger with handlers that does not propagate has been kept off the console on purpose.
            needed = not outputs and (logger is logging.root or not handlers)
        if needed:
            self._stderr.handle(record)

    def write_completions(self, jobs: Sequence[Job]) -> bool:
        """Write the tasks' lines and return True, unless they need records. One costs as much as a task."""
        if not (self._is_only_reader() and "".join([job.name + job.id for job in jobs]).isprintable()):
            return False
        stream = self._stderr.stream
        assert self._stderr.lock
        # As with a record, a stream that fails must not end the worker.
        with self._stderr.lock, contextlib.suppress(Exception):
            for lines in _atomic_writes(self._format.completions(jobs)):
                stream.write(lines)
                stream.flush()
        return True

    def _is_only_reader(self) -> bool:
        """Whether a record of the worker's would reach nothing else: no handler, filter, factory or patch."""
        logger, methods = logs.log, vars(logging.Logger)
        if logger.hasHandlers() or logger.filters or logging.getLogRecordFactory() is not logging.LogRecord:
            return False
        # Monitoring libraries, such as Sentry's, replace one of the methods that a record passes through.
        return (
            logging.lastResort is self
            and methods["callHandlers"] is _LastResort.route
            and all(_is_standard(methods[name]) for name in ("log", "_log", "makeRecord", "handle"))
        )


def _is_standard(method: object) -> bool:
    """Whether it is `logging`'s own. A wrapper may copy a function's name and module, but not its globals."""
    return type(method) is FunctionType and method.__globals__ is vars(logging)


def _atomic_writes(text: str) -> Iterator[str]:
    """Split whole lines into writes that no line of a child's can land in the middle of."""
    start, longest = 0, _ATOMIC_WRITE if text.isascii() else _ATOMIC_WRITE // 4
    while start < len(text):
        end = text.rfind("\n", start, start + longest) + 1 or text.index("\n", start) + 1
        yield text[start:end]
        start = end


def _logs_among(handlers: list[logging.Handler], as_json: bool) -> list[logging.Handler]:
    """The handlers that make a line on standard error needless. With --json, a file does not."""
    if as_json:
        return [handler for handler in handlers if _writes_to_console(handler)]
    return [handler for handler in handlers if type(handler).__name__ not in _NOT_LOGS]


def _writes_to_console(handler: logging.Handler) -> bool:
    try:
        return isinstance(handler, logging.StreamHandler) and handler.stream.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False
