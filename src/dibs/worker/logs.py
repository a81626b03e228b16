"""A worker's logger, and what it says of each outcome."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import ClassVar

from dibs.core import codec
from dibs.core.exchange import Job, Outcome
from dibs.core.records import SECOND, Kind, Status, Verdict
from dibs.core.task_spec import spec_or_default

log = logging.getLogger("dibs.worker")

FIELDS = ("task_id", "task_name", "queue", "attempt", "event")


class WorkerLogger(logging.Logger):
    """A logger that the app's set-up can neither turn off by accident nor make raise."""

    errors_always = False  # `dibs worker` sets this, so that no level hides a dead letter.
    # It also sets this, which logs that tasks have completed without making records, or else returns False.
    write_completions: ClassVar[Callable[[Sequence[Job]], bool] | None] = None

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, _: bool) -> None:
        """By default, `dictConfig` and `fileConfig` disable every logger that they do not name."""

    def isEnabledFor(self, level: int) -> bool:
        return (level >= logging.ERROR and self.errors_always) or super().isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        try:
            super().handle(record)
        except Exception:
            # A handler or a filter of the app's has raised, which must not end the worker.
            with contextlib.suppress(Exception):
                logging.Handler().handleError(record)


# The app may have made this logger already, by naming it in its configuration.
log.__class__ = WorkerLogger


def outcomes(jobs: Sequence[Job], ended: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
    """Log a line for each outcome, in order."""
    ok, completed = Verdict.OK, Kind.COMPLETED
    completions: list[Job] = []
    for job, outcome, verdict in zip(jobs, ended, verdicts, strict=True):
        if verdict is ok and outcome.kind is completed:
            completions.append(job)
        else:
            _log_completions(completions)
            completions = []
            _log(job, *_describe(job, outcome, verdict))
    _log_completions(completions)


def _log_completions(jobs: list[Job]) -> None:
    write = WorkerLogger.write_completions
    if jobs and log.isEnabledFor(logging.INFO) and not (write and write(jobs)):
        for job in jobs:
            _log(job, logging.INFO, Kind.COMPLETED, "completed")


def _log(job: Job, level: int, event: str, words: str) -> None:
    extra: dict[str, object] = {"task_headers": spec_or_default(job.spec).headers.copy()}
    extra.update(zip(FIELDS, (job.id, job.name, job.queue, job.attempt, event), strict=True))
    log.log(level, "%s %s %s", job.name, job.id, words, extra=extra)


def _describe(job: Job, outcome: Outcome, verdict: Verdict) -> tuple[int, str, str]:
    kind = outcome.kind
    if verdict is Verdict.CANCELLED:
        return logging.INFO, "cancelled", "was cancelled, and has stopped"
    if verdict is not Verdict.OK:
        return logging.WARNING, "refused", f"is no longer this worker's, so its outcome ({kind}) was refused"
    if kind is Kind.UNSTARTED:
        return logging.DEBUG, kind, "was given back unstarted"
    if kind is Kind.SUSPENDED:
        return logging.INFO, kind, f"waits for {outcome.awaits}"
    if kind is Kind.CONTINUED:
        return logging.INFO, kind, "continues afresh"
    if kind is Kind.RELEASED:
        return logging.INFO, kind, "was given back, with no attempt used"
    error = codec.decode_error(outcome.data)
    trace = f"\n{error.traceback.rstrip()}" if error and error.traceback else ""
    words = f"{kind} on attempt {job.attempt} of {job.max_attempts}"
    if outcome.status is Status.DEAD_LETTER:
        return logging.ERROR, "dead_letter", f"{words}, and is a dead letter: {error}{trace}"
    delay = (outcome.delay or 0) / SECOND
    return logging.WARNING, kind, f"{words}, and runs again in {delay:.1f} s: {error}{trace}"
