"""Telling the process's observers of runs and failures. Nothing that they raise reaches the worker."""

from __future__ import annotations

import contextlib
import logging
import sys
import traceback
from collections.abc import Iterator, Sequence
from hashlib import sha256
from types import FrameType
from typing import Any

from dibs.app.context import Context
from dibs.app.observers import FailedAttempt, StackFrame, observers
from dibs.core import codec
from dibs.core.exchange import Job, Outcome
from dibs.core.model import TaskError
from dibs.core.options import ResolvedOptions
from dibs.core.records import DEFAULT_MAX_ATTEMPTS, LOST, Kind, Record, Status
from dibs.core.task_spec import spec_or_default
from dibs.errors import printable
from dibs.stores.contract import Store
from dibs.worker import bulk_calls
from dibs.worker.bulk_run import BulkRun
from dibs.worker.handler_run import HandlerRun
from dibs.worker.stops import Stop

log = logging.getLogger("dibs.worker")

_FAILURES = (Kind.FAILED, Kind.CRASHED)
_MAX_FRAMES = 100


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("an observer failed")


@contextlib.contextmanager
def running(ctx: Context) -> Iterator[None]:
    """Enclose a run in each observer's context manager. The block must not raise."""
    with _logging_errors(), contextlib.ExitStack() as stack:
        for observer in observers:
            with _logging_errors():
                stack.enter_context(observer.running(ctx))
        yield


def report(attempts: Sequence[FailedAttempt], exception: BaseException | None = None) -> None:
    for observer in observers:
        with _logging_errors():
            observer.failed(attempts, exception)


def flush() -> None:
    for observer in observers:
        with _logging_errors():
            observer.flush()


def report_run(run: HandlerRun, job: Job, outcome: Outcome) -> None:
    """Report the failures of a run of `job`. The tasks of a bulk call that share a cause are one failure."""
    runs = {one._job.token: one for one in (run._all_members if isinstance(run, BulkRun) else [run])}
    causes: dict[object, tuple[list[FailedAttempt], BaseException | None]] = {}
    for member, ended in _failed_members(job, outcome, run._handler._options):
        own = runs[member.token]
        exception, own._exception = own._exception, None
        # The store has refused its writes, or will refuse its outcome, so the task has not failed by this.
        if own._stop == Stop.CANCELLED or own._refused:
            continue
        attempt = failed_attempt(member, ended, run._stack if own._stop == Stop.TIMEOUT else ())
        cause = attempt.error if exception is None else id(exception)
        causes.setdefault(cause, ([], exception))[0].append(attempt)
    for attempts, exception in causes.values():
        report(attempts, exception)


def failed_attempts(
    job: Job, outcome: Outcome, declared: ResolvedOptions, stack: Sequence[StackFrame]
) -> list[FailedAttempt]:
    """Return the attempts that fail by an outcome which was given to `job` from outside its process."""
    return [failed_attempt(member, ended, stack) for member, ended in _failed_members(job, outcome, declared)]


def _failed_members(job: Job, outcome: Outcome, declared: ResolvedOptions) -> list[tuple[Job, Outcome]]:
    if not bulk_calls.is_call(job):
        return [(job, outcome)] if outcome.kind in _FAILURES else []
    members = {member.token: member for member in bulk_calls.unpack_jobs(job)}
    outcomes = bulk_calls.unpack_outcomes(outcome, list(members.values()), declared)
    return [(members[ended.token], ended) for ended in outcomes if ended.kind in _FAILURES]


def failed_attempt(job: Job, outcome: Outcome, stack: Sequence[StackFrame] = ()) -> FailedAttempt:
    spec, payload = spec_or_default(job.spec), None
    with contextlib.suppress(*codec.UNREADABLE):
        payload = codec.decode(job.payload)
    return FailedAttempt(
        id=_attempt_id(job.id, job.fence),
        task_id=job.id,
        name=job.name,
        queue=job.queue,
        attempt=job.attempt,
        max_attempts=job.max_attempts,
        is_dead_letter=outcome.status is Status.DEAD_LETTER,
        error=_error(outcome.data),
        payload=payload,
        headers=dict(spec.headers),
        metadata=dict(spec.meta),
        stack=tuple(stack),
    )


def expired_attempts(store: Store, ids: Sequence[str]) -> list[FailedAttempt]:
    """Return the attempts that failed as these tasks were recovered. Their own worker may be dead."""
    records: list[Record | None] = []
    try:
        while len(records) < len(ids):
            records += store.get(ids[len(records) :], slim=True)
    except Exception as error:
        log.warning("observers are not told of %d expired leases: %s", len(ids) - len(records), error)
    return [_expired_attempt(record) for record in records if record]


def _expired_attempt(record: Record) -> FailedAttempt:
    spec = spec_or_default(record.spec)
    is_latest = record.error == LOST and record.status is not Status.RUNNING  # or it has been claimed again
    return FailedAttempt(
        # A worker that was only cut off reports the same attempt, under the same id.
        id=_attempt_id(record.id, record.fence if is_latest else -record.fence),
        task_id=record.id,
        name=record.name,
        queue=record.queue,
        attempt=record.attempts if is_latest else max(record.attempts - 1, 1),
        max_attempts=record.max_attempts or DEFAULT_MAX_ATTEMPTS,
        is_dead_letter=is_latest and record.status is Status.DEAD_LETTER,
        error=_error(LOST),
        payload=None,
        headers=dict(spec.headers),
        metadata=dict(spec.meta),
    )


def _attempt_id(task_id: str, fence: int) -> str:
    return sha256(f"{task_id}:{fence}".encode()).hexdigest()[:32]


def _error(data: bytes | None) -> TaskError:
    error = codec.decode_error(data)
    assert error is not None  # Every failed outcome has one.
    return error


def stack_of(run: HandlerRun) -> tuple[StackFrame, ...]:
    """Return where a handler is now. Any thread may call this."""
    threads = {ident: _callers(frame) for ident, frame in sys._current_frames().items()}
    if run._task is None:
        frames = threads.get(run._thread or 0, [])
    else:
        frames = _awaited(run._task.get_coro())
        # A coroutine that blocks its event loop awaits nothing, and is on that loop's thread.
        frames = next((stack for stack in threads.values() if frames and frames[0] in stack), frames)
    # The frames before the handler's are the worker's own.
    own = [index for index, frame in enumerate(frames) if frame.f_code in _CALLERS_OF_HANDLERS]
    return tuple(
        StackFrame(
            str(frame.f_globals.get("__name__", "")),
            printable(frame.f_code.co_filename),
            frame.f_code.co_name,
            frame.f_lineno or 0,
        )
        for frame in frames[own[0] + 1 if own else len(frames) :][-_MAX_FRAMES:]
    )


_CALLERS_OF_HANDLERS = (HandlerRun._execute.__code__, HandlerRun._aexecute.__code__)


def _callers(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def _awaited(coroutine: Any) -> list[FrameType]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames
