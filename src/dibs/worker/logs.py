"""A worker's log: what it says of each outcome, and the two formats of `dibs worker`."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from dibs import codec
from dibs.client.results import handler_context
from dibs.records import SECOND, Job, Kind, Outcome, Status, Verdict

log = logging.getLogger("dibs.worker")

_FIELDS = ("task_id", "task_name", "queue", "attempt", "event")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def outcomes(jobs: Sequence[Job], ended: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
    chatty, ok, completed = log.isEnabledFor(logging.INFO), Verdict.OK, Kind.COMPLETED
    for job, outcome, verdict in zip(jobs, ended, verdicts, strict=True):
        if chatty or verdict is not ok or outcome.kind is not completed:
            level, event, words = _story(job, outcome, verdict)
            extra = dict(zip(_FIELDS, (job.id, job.name, job.queue, job.attempt, event), strict=True))
            log.log(level, "%s %s %s", job.name, job.id, words, extra=extra)


def _story(job: Job, outcome: Outcome, verdict: Verdict) -> tuple[int, str, str]:
    kind = outcome.kind
    if verdict is Verdict.CANCELLED:
        return logging.INFO, "cancelled", "was cancelled, and has stopped"
    if verdict is not Verdict.OK:
        return logging.WARNING, "refused", f"is no longer this worker's, so its outcome ({kind}) was refused"
    if kind is Kind.COMPLETED:
        return logging.INFO, kind, "completed"
    if kind is Kind.UNSTARTED:
        return logging.DEBUG, kind, "was given back unstarted"
    if kind is Kind.SUSPENDED:
        return logging.INFO, kind, f"waits for {outcome.awaits}"
    if kind is Kind.RELEASED:
        return logging.INFO, kind, "was given back, with no attempt used"
    error = codec.decode_error(outcome.data)
    trace = f"\n{error.traceback.rstrip()}" if error and error.traceback else ""
    words = f"{kind} on attempt {job.attempt} of {job.max_attempts}"
    if outcome.status is Status.DEAD_LETTER:
        return logging.ERROR, "dead_letter", f"{words}, and is a dead letter: {error}{trace}"
    delay = (outcome.delay or 0) / SECOND
    return logging.WARNING, kind, f"{words}, and runs again in {delay:.1f} s: {error}{trace}"


def configure(level: int, as_json: bool) -> None:
    """Log to standard error, unless the app has set up logging by itself and no format was asked for."""
    root = logging.getLogger()
    logging.getLogger("dibs").setLevel(level)
    if root.handlers and not as_json:
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if as_json else _Readable())
    logging.basicConfig(level=max(level, logging.INFO), handlers=[handler], force=True)


def _task_fields(record: logging.LogRecord) -> dict[str, object]:
    if running := handler_context.get():
        return dict(zip(_FIELDS, (running.id, running.name, running.queue, running.attempt), strict=False))
    return {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}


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
