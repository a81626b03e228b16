"""Where the log of `dibs worker` goes: to the app's own handlers, and to standard error if it has none.

The app may set up logging at any time, even in a task. So dibs adds no handler to any logger, where it
would double lines, turn `basicConfig` off, or be removed by `dictConfig`. It decides for each record.
"""

from __future__ import annotations

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Any

from dibs.client.results import handler_context
from dibs.worker import logs

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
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
    logging.lastResort = _LastResort(as_json)
    logs.WorkerLogger.errors_always = True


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

    logging.Logger.callHandlers = route  # type: ignore[assignment, method-assign]
    logging.basicConfig = configure_if_told_how


class _LastResort(logging.NullHandler):
    """Takes the place of Python's own last resort, and writes what no handler of the app's will."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._stderr = logging.StreamHandler(sys.stderr)
        self._stderr.setFormatter(_Json() if as_json else _Readable())

    def cover(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        handlers = list(logger.handlers)
        while logger.propagate and logger.parent:
            logger = logger.parent
            handlers += logger.handlers
        outputs = _logs_among(handlers, self._as_json)
        if self._as_json:
            for handler in outputs:
                handler.setFormatter(self._stderr.formatter)
        if record.name == logs.log.name and record.levelno >= logging.WARNING:
            needed = not any(record.levelno >= one.level and one.filter(record) for one in outputs)
        else:
            # A logger with handlers that does not propagate has been kept off the console on purpose.
            needed = not outputs and (logger is logging.root or not handlers)
        if needed:
            self._stderr.handle(record)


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


def _task_fields(record: logging.LogRecord) -> dict[str, object]:
    if running := handler_context.get():
        return dict(
            zip(logs.FIELDS, (running.id, running.name, running.queue, running.attempt), strict=False)
        )
    return {name: getattr(record, name) for name in logs.FIELDS if getattr(record, name, None) is not None}


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        running = handler_context.get()
        text = (f"{running.name} {running.id}: " if running else "") + super().format(record)
        # Further lines are indented, so that no task's text can pass for a line of the log.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n    ")
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():<7} {text}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message, _, detail = super().format(record).partition("\n")
        line = {
            "at": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
            **_task_fields(record),
        }
        return json.dumps({**line, "detail": detail} if detail else line, default=str)
