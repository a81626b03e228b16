"""Running the tasks of a bulk call as one job.

A call's tasks, its *members*, are packed into one `Job`, and their outcomes into one `Outcome`. So to the
pool and the runner a call is a task like any other, with one slot, one deadline and one process.
"""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from dibs.core import codec, retry
from dibs.core.exchange import Job, Outcome
from dibs.core.options import ResolvedOptions
from dibs.core.records import Kind
from dibs.core.task_spec import spec_or_default
from dibs.worker.stops import Stop, stopped, timeout_of

_PREFIX = "bulk:"  # A call's token is this, followed by the token of its first member.

_encode = msgspec.msgpack.Encoder().encode
_decode_jobs = msgspec.msgpack.Decoder(list[Job]).decode
_decode_outcomes = msgspec.msgpack.Decoder(list[Outcome]).decode


def is_call(job: Job) -> bool:
    return job.token.startswith(_PREFIX)


def pack_jobs(members: list[Job], declared: ResolvedOptions) -> Job:
    """Return the job of a call. It may run for as long as any of its members may."""
    first, timeouts = members[0], [timeout_of(job, declared) or 0 for job in members]
    spec = replace(spec_or_default(first.spec), timeout=max(timeouts) if all(timeouts) else None)
    return replace(
        first,
        token=_PREFIX + first.token,
        payload=_encode(members),
        spec=msgspec.json.encode(spec),
        # With an attempt to spare, the call's outcome is never a dead letter, and so shows how it ended.
        attempt=1,
        max_attempts=2,
        after=next((job.after for job in members if job.after), ()),
    )


def unpack_jobs(call: Job) -> list[Job]:
    return _decode_jobs(call.payload)


def pack_outcomes(call: Job, outcomes: list[Outcome]) -> Outcome:
    return retry.completed(call.id, call.token, _encode(outcomes))


def unpack_outcomes(outcome: Outcome, members: list[Job], declared: ResolvedOptions) -> list[Outcome]:
    """Return an outcome for each member. If the call was ended from outside, each follows its policy."""
    if outcome.kind is Kind.COMPLETED:
        return _decode_outcomes(outcome.data or b"")
    if outcome.kind is Kind.UNSTARTED:
        return [retry.unstarted(job, outcome.delay) for job in members]
    error = codec.decode_error(outcome.data)
    assert error is not None
    if outcome.kind is Kind.RELEASED:
        return [retry.interrupted(job, error, outcome.delay) for job in members]
    if outcome.delay is not None:  # Of these endings, only a timeout has a backoff.
        return [stopped(job, declared, Stop.TIMEOUT) for job in members]
    return [retry.cut_short(job, error, outcome.kind) for job in members]
