"""What becomes of a task when an attempt ends. Pure rules: a store applies them if the token holds.

A worker sends each `Outcome` in an exchange. For a retry with a delay, the store puts the task in
`Place.TIMER`. Maintenance makes it ready once it is due, and the next claim counts one more attempt.
"""

from __future__ import annotations

from typing import Protocol

from dibs.core.codec import encode_error
from dibs.core.exchange import Outcome
from dibs.core.model import TaskError
from dibs.core.options import Backoff
from dibs.core.records import SECOND, Kind, Rule, Status

_SHUT_DOWN = TaskError("Interrupted", "its worker shut down before it finished")


class Claimed(Protocol):
    """The claimed task whose run has ended."""

    @property
    def id(self) -> str: ...
    @property
    def token(self) -> str: ...
    @property
    def attempt(self) -> int: ...
    @property
    def max_attempts(self) -> int: ...


def completed(task_id: str, token: str, result: bytes) -> Outcome:
    return Outcome(task_id, token, Kind.COMPLETED, Status.COMPLETED, result)


def dead_letter(task: Claimed, error: TaskError, kind: Kind = Kind.FAILED) -> Outcome:
    return Outcome(task.id, task.token, kind, Status.DEAD_LETTER, encode_error(error))


def failed(task: Claimed, error: TaskError, backoff: Backoff, delay: int | None = None) -> Outcome:
    """Schedule a retry after `delay` or the backoff, or make a dead letter if no attempt is left."""
    if task.attempt >= task.max_attempts:
        return dead_letter(task, error)
    if delay is None:
        delay = round(backoff.delay(task.attempt) * SECOND)
    return Outcome(task.id, task.token, Kind.FAILED, Status.RETRY_SCHEDULED, encode_error(error), delay)


def cut_short(task: Claimed, error: TaskError, kind: Kind = Kind.FAILED) -> Outcome:
    """Fail an attempt that was ended from outside, as by a crash, a lost lease or an outage of the store.

    It uses an attempt, as `failed` does, but has no backoff: the task keeps its due time, so it runs again
    ahead of newer tasks.
    """
    if task.attempt >= task.max_attempts:
        return dead_letter(task, error, kind)
    return Outcome(task.id, task.token, kind, Status.RETRY_SCHEDULED, encode_error(error))


def interrupted(task: Claimed, error: TaskError = _SHUT_DOWN, delay: int | None = None) -> Outcome:
    """Give back a task that was stopped through no fault of its own, with no attempt used.

    With max_attempts=1, dead-letter it instead: the handler may already have had effects.
    """
    if task.max_attempts == 1:
        return dead_letter(task, error)
    return Outcome(task.id, task.token, Kind.RELEASED, Status.QUEUED, encode_error(error), delay)


def released(task_id: str, token: str, delay: int | None, hold: str | None = None) -> Outcome:
    return Outcome(task_id, token, Kind.RELEASED, Status.QUEUED, None, delay, hold=hold)


def unstarted(task: Claimed, delay: int | None = None, limits: tuple[Rule, ...] | None = None) -> Outcome:
    """Give back a task whose handler never started, with no attempt used."""
    status = Status.RETRY_SCHEDULED if task.attempt > 1 else Status.QUEUED
    return Outcome(task.id, task.token, Kind.UNSTARTED, status, None, delay, limits=limits)


def suspended(task: Claimed, status: Status, awaits: str, delay: int | None) -> Outcome:
    return Outcome(task.id, task.token, Kind.SUSPENDED, status, None, delay, awaits)
