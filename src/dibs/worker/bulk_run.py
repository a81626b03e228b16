"""One call of a bulk handler, from its packed job to an outcome for each of its tasks."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from dibs.app.definition import Definition
from dibs.client.writer import TaskWriter
from dibs.core import retry
from dibs.core.exchange import Job, Outcome
from dibs.core.model import TaskError
from dibs.core.records import Kind
from dibs.core.task_spec import spec_or_default
from dibs.errors import shown
from dibs.worker import advice, bulk_calls, shared_parents
from dibs.worker.handler_run import HandlerRun
from dibs.worker.stops import timeout_of


class _Member(HandlerRun):
    """One task of a call. It reads its own payload, and judges its own part of what the handler gave."""

    def __init__(self, call: BulkRun, job: Job, parents: shared_parents.SharedParents | None) -> None:
        super().__init__(call._handler, job, call._lease)
        self._shared_parents = parents
        self._described = call._described
        if timeout := timeout_of(job, call._handler._options):
            self._deadline = time.monotonic() + timeout

    @property
    def cancelled(self) -> bool:
        return self._why_stopped() is not None

    @property
    def stop_reason(self) -> str | None:
        self._why_stopped()
        return self._stop

    def _describe(self, error: BaseException) -> TaskError:
        # Formatting a traceback is slow, and all the members may fail with the same one.
        described = self._described
        if id(error) not in described:
            described[id(error)] = super()._describe(error)
        return described[id(error)]


def _shared_spec(members: Sequence[_Member]) -> bytes:
    """Return the first task's spec, with only the tags and headers that all the others have too."""
    first = members[0]._job.spec
    spec = spec_or_default(first)
    if not (spec.tags or spec.headers):
        return first
    others = [spec_or_default(member._job.spec) for member in members[1:]]
    tags = tuple(tag for tag in spec.tags if all(tag in other.tags for other in others))
    headers = dict(
        pair for pair in spec.headers.items() if all(pair in one.headers.items() for one in others)
    )
    return msgspec.json.encode(replace(spec, tags=tags, headers=headers))


class BulkRun(HandlerRun):
    """The context of a whole call. It speaks for its first task, and writes to all of them."""

    _members: list[_Member]  # the tasks whose items the handler is given, in order
    _call_stop: str | None = None

    def __init__(self, handler: Definition, job: Job, lease: float) -> None:
        super().__init__(handler, job, lease)
        self._described: dict[int, TaskError] = {}  # by the id of the exception
        jobs = bulk_calls.unpack_jobs(job)
        parents = shared_parents.share(handler._app._session, jobs)
        self._members = [_Member(self, member, parents.get(member.token)) for member in jobs]
        self._all_members = self._members  # These include the ones that are left out later.
        self._left_out: list[Outcome] = []  # of the tasks that could not start
        self._pid = os.getpid()

    @property
    def _stop(self) -> str | None:
        return self._call_stop

    @_stop.setter
    def _stop(self, why: str | None) -> None:
        for member in self._members:
            member._stop = member._stop or why
        self._call_stop = why

    @property
    def attempt(self) -> int:
        return self._members[0].attempt

    @property
    def max_attempts(self) -> int:
        return self._members[0].max_attempts

    @property
    def results(self) -> dict[str, Any]:
        return {parent: result for member in self._members for parent, result in member.results.items()}

    def _noted_tasks(self) -> Sequence[_Member]:
        return self._members

    def _unfinished_writers(self, outcome: Outcome) -> Sequence[TaskWriter]:
        return [writer for member in self._members for writer in member._unfinished_writers(outcome)]

    def _stop_members(self, tokens: Iterable[str], why: str) -> None:
        stopped = set(tokens)
        for member in self._members:
            if member._job.token in stopped:
                member._stop = member._stop or why

    def _prepare(self, prefetch: bool = False) -> dict[str, Any] | Outcome:
        members, items = [], []
        for member in self._members:
            arguments = member._prepare(prefetch)
            if isinstance(arguments, Outcome):
                self._left_out.append(arguments)
            else:
                members.append(member)
                items.append(arguments["item"])
        if self._stop is not None:
            return retry.unstarted(self._job)
        if not members:
            return self._packed([])
        first, self._members = members[0]._job, members
        # What the call enqueues is charged to a fair key only if the whole call is.
        fair = first.fair if all(member._job.fair == first.fair for member in members) else None
        self._job = replace(
            self._job,
            id=first.id,
            queue=first.queue,
            fence=first.fence,
            spec=_shared_spec(members),
            fair=fair,
        )
        return {"items": items}

    def _returned(self, value: Any) -> Outcome:
        members = self._members
        values = [None] * len(members) if value is None else value
        if not isinstance(values, list | tuple) or len(values) != len(members):
            return self._packed([self._misfit(member, value) for member in members])
        return self._packed(
            [
                member._raised(one) if isinstance(one, BaseException) else member._returned(one)
                for member, one in zip(members, values, strict=True)
            ]
        )

    def _misfit(self, member: _Member, value: Any) -> Outcome:
        """No result can be matched to its task. The call has had its effects, so there is no retry."""
        if member._why_stopped():  # A handler that was told to stop may return what it likes.
            return member._returned(None)
        got = f"a list of {len(value):,}" if isinstance(value, list | tuple) else shown(value)
        message = (
            f"{self._handler._result_label}: expected None, or a list with one result or exception for each "
            f"of the call's {len(self._members):,} items, but got {got}"
        )
        return retry.dead_letter(member._job, TaskError("InvalidTask", message))

    def _raised(self, raised: BaseException) -> Outcome:
        return self._packed([member._raised(raised) for member in self._members])

    def _packed(self, outcomes: list[Outcome]) -> Outcome:
        if os.getpid() != self._pid:  # The handler has forked, and this outcome only sets the exit code.
            return outcomes[0]
        for outcome in outcomes:
            if outcome.kind is Kind.FAILED:
                advice.add(outcome)
        return bulk_calls.pack_outcomes(self._job, outcomes + self._left_out)
