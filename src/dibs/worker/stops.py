"""Why a worker tells a handler to stop, and what is then recorded."""

from __future__ import annotations

from enum import StrEnum

from dibs.core import retry
from dibs.core.exchange import Job, Outcome
from dibs.core.model import TaskError
from dibs.core.options import ResolvedOptions
from dibs.core.task_spec import spec_or_default


class Stop(StrEnum):
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    LOST = "lost"
    SHUTDOWN = "shutdown"


def timeout_of(job: Job, declared: ResolvedOptions) -> float | None:
    return (job.spec and spec_or_default(job.spec).timeout) or declared.timeout


def stopped(job: Job, declared: ResolvedOptions, why: str) -> Outcome:
    if why == Stop.TIMEOUT:
        error = TaskError("TimeoutError", f"it ran past its timeout of {timeout_of(job, declared) or 0:g} s")
        return retry.failed(job, error, spec_or_default(job.spec).backoff_or(declared.backoff))
    if why == Stop.LOST:
        return retry.cut_short(job, TaskError("LeaseLost", "its worker could not renew the lease in time"))
    # A cancelled task takes no outcome, but any tells the store that its code has stopped.
    return retry.interrupted(job)
