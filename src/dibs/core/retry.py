"""What becomes of a task when an attempt ends. Pure rules: a store applies them if the token holds."""

from __future__ import annotations

from typing import Protocol

from dibs.core.codec import encode_error
from dibs.core.model import TaskError
from dibs.core.options import Backoff
from dibs.core.records import SECOND, Kind, Outcome, Rule, Status

_SHUT_DOWN = TaskError("Interrupted", "its worker shut down before it finished")


class Held(Protocol):
    """The attempt that has ended."""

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


def dead_letter(held: Held, error: TaskError, kind: Kind = Kind.FAILED) -> Outcome:
    return Outcome(held.id, held.token, kind, Status.DEAD_LETTER, encode_error(error))


def failed(held: Held, error: TaskError, backoff: Backoff, delay: int | None = None) -> Outcome:
    """Schedule a retry after `delay` or the backoff, or make a dead letter if no attempt is left."""
    if held.attempt >= held.max_attempts:
        return dead_letter(held, error)
    if delay is None:
        delay = round(backoff.delay(held.attempt) * SECOND)
    return Outcome(held.id, held.token, Kind.FAILED, Status.RETRY_SCHEDULED, encode_error(error), delay)


def cut_short(held: Held, error: TaskError, kind: Kind = Kind.FAILED) -> Outcome:
    """End an attempt whose process died or whose lease expired. The task keeps its place in the queue."""
    if held.attempt >= held.max_attempts:
        return dead_letter(held, error, kind)
    return Outcome(held.id, held.token, kind, Status.RETRY_SCHEDULED, encode_error(error))


def interrupted(held: Held, error: TaskError = _SHUT_DOWN, delay: int | None = None) -> Outcome:
    """Give back a task that was stopped through no fault of its own, with no attempt used.

    With max_attempts=1, dead-letter it instead: the handler may already have had effects.
    """
    if held.max_attempts == 1:
        return dead_letter(held, error)
    return Outcome(held.id, held.token, Kind.RELEASED, Status.QUEUED, encode_error(error), delay)


def released(task_id: str, token: str, delay: int | None, hold: str | None = None) -> Outcome:
    return Outcome(task_id, token, Kind.RELEASED, Status.QUEUED, None, delay, hold=hold)


def unstarted(held: Held, delay: int | None = None, limits: tuple[Rule, ...] | None = None) -> Outcome:
    """Give back a task whose handler never started, with no attempt used."""
    status = Status.RETRY_SCHEDULED if held.attempt > 1 else Status.QUEUED
    return Outcome(held.id, held.token, Kind.UNSTARTED, status, None, delay, limits=limits)


def suspended(held: Held, status: Status, awaits: str, delay: int | None) -> Outcome:
    return Outcome(held.id, held.token, Kind.SUSPENDED, status, None, delay, awaits)
