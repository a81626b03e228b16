"""Why a worker tells a handler to stop, and what is then recorded."""

from __future__ import annotations

from enum import StrEnum

from dibs import drafts, policy
from dibs.model import TaskError
from dibs.options import Plan
from dibs.records import Job, Outcome


class Stop(StrEnum):
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    LOST = "lost"
    SHUTDOWN = "shutdown"


def timeout_of(job: Job, declared: Plan) -> float | None:
    return (job.spec and drafts.spec_or_default(job.spec).timeout) or declared.timeout


def stopped(job: Job, declared: Plan, why: str) -> Outcome:
    if why == Stop.TIMEOUT:
        error = TaskError("TimeoutError", f"it ran past its timeout of {timeout_of(job, declared) or 0:g} s")
        return policy.failed(job, error, drafts.spec_or_default(job.spec).backoff_or(declared.backoff))
    if why == Stop.LOST:
        return policy.cut_short(job, TaskError("LeaseLost", "its worker could not renew the lease in time"))
    # A cancelled task takes no outcome, but any tells the store that its code has stopped.
    return policy.interrupted(job)
