"""The two formats of `dibs worker`'s log: lines for people, and lines of JSON.

Each has `format` for any record, and `completions`, which gives the same lines for completed tasks without
making records. That one takes only tasks whose names and ids are printable.
"""

from __future__ import annotations

import json
import logging
import os
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from json.encoder import encode_basestring_ascii as quoted

from dibs.client.results import handler_context
from dibs.core.exchange import Job
from dibs.worker import logs

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")

_to_json = json.JSONEncoder(default=str).encode


class Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        running = handler_context.get()
        text = (f"{running.name} {running.id}: " if running else "") + super().format(record)
        # Further lines are indented, so that no task's text can pass for a line of the log.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n    ")
        return self._head(record.created, record.levelname) + text

    def completions(self, jobs: Sequence[Job]) -> str:
        head = self._head(time.time(), logging.getLevelName(logging.INFO))
        return "".join([f"{head}{job.name} {job.id} completed\n" for job in jobs])

    def _head(self, at: float, level: str) -> str:
        return f"{time.strftime('%H:%M:%S', self.converter(at))} {level.lower():<7} "


class Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message, _, detail = super().format(record).partition("\n")
        head = _json_head(record.created, record.levelname, record.name, record.process)
        line = {**head, "message": message, **_task_fields(record)}
        return _to_json({**line, "detail": detail} if detail else line)

    def completions(self, jobs: Sequence[Job]) -> str:
        shared = _json_head(time.time(), logging.getLevelName(logging.INFO), logs.log.name, os.getpid())
        head = _to_json(shared).removesuffix("}")
        return "".join(
            [
                f'{head}, "message": {quoted(f"{job.name} {job.id} completed")}, '
                f'"task_id": {quoted(job.id)}, "task_name": {quoted(job.name)}, '
                f'"queue": {quoted(job.queue)}, "attempt": {job.attempt}, "event": "completed"}}\n'
                for job in jobs
            ]
        )


def _json_head(at: float, level: str, logger: str, pid: int | None) -> dict[str, object]:
    when = datetime.fromtimestamp(at, UTC).isoformat()
    return {"at": when, "level": level.lower(), "logger": logger, "pid": pid}


def _task_fields(record: logging.LogRecord) -> dict[str, object]:
    if running := handler_context.get():
        return dict(
            zip(logs.FIELDS, (running.id, running.name, running.queue, running.attempt), strict=False)
        )
    return {name: getattr(record, name) for name in logs.FIELDS if getattr(record, name, None) is not None}
