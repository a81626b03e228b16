"""A logging filter that adds the running task's id and headers to records."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import dibs

__all__ = ["TaskFilter"]

_TAKEN = {*vars(logging.makeLogRecord({})), *dir(logging.LogRecord), "message", "asctime"}
_TAKEN |= {"task_id", "task_name", "task_headers"}


class TaskFilter(logging.Filter):
    """Gives every record `task_id`, `task_name` and `task_headers`, and drops none. Add it to a handler.

    Each of `headers` also becomes an attribute of its own, for a format such as `%(request_id)s`. Outside a
    task, `task_headers` is empty and the rest are None. An attribute that the record already has is kept.
    Raises `InvalidTask` for a header whose name records use for something else.
    """

    def __init__(self, headers: Iterable[str] = ()) -> None:
        super().__init__()
        self._headers = (headers,) if isinstance(headers, str) else tuple(headers)
        if taken := _TAKEN.intersection(self._headers):
            raise dibs.InvalidTask(
                f"headers: log records already have {min(taken)!r}; read that header from task_headers"
            )

    def filter(self, record: logging.LogRecord) -> bool:
        """Add the attributes, and return True."""
        ctx, fields = dibs.current(), vars(record)
        fields.setdefault("task_id", ctx.id if ctx else None)
        fields.setdefault("task_name", ctx.name if ctx else None)
        headers = fields.setdefault("task_headers", ctx.headers if ctx else {})
        for name in self._headers:
            fields.setdefault(name, headers.get(name))
        return True
