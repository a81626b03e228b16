"""The executor of a worker with bulk handlers. It gives another executor one job for each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec import Struct

from dibs.app.definition import Definition
from dibs.core import retry
from dibs.core.exchange import Job, Outcome
from dibs.core.options import ResolvedOptions
from dibs.worker import bulk_calls
from dibs.worker.executor import Executor
from dibs.worker.stops import Stop


class _Call(Struct):
    token: str
    members: list[Job]
    declared: ResolvedOptions
    stopped: set[str] = set()  # the tokens of the members that have been told to stop


class BulkExecutor:
    """An `Executor` that takes the members of calls, and gives an outcome for each of them."""

    def __init__(self, inner: Executor, handlers: Mapping[str, Definition]) -> None:
        self._inner = inner
        self.handlers = handlers
        self._calls: dict[str, _Call] = {}  # by the call's token
        self._call_of: dict[str, _Call] = {}  # by a member's token
        self._given_back: list[Outcome] = []
        self.processes = inner.processes
        self.open, self.close, self.room = inner.open, inner.close, inner.room
        self.wake, self.drain, self.tick = inner.wake, inner.drain, inner.tick
        self.stop_members = inner.stop_members
        self.is_observed, self.report_failure = inner.is_observed, inner.report_failure

    def submit(self, jobs: Sequence[Job], kill_deadline: float) -> None:
        ordinary, calls, suspects = [], [], []
        filling: dict[str, list[Job]] = {}
        for job in jobs:
            bulk = self.handlers[job.name]._bulk
            if bulk is None:
                ordinary.append(job)
            elif job.suspect:  # It runs alone, to show whether it was the cause of a crash.
                suspects.append([job])
            elif job.name in filling and len(filling[job.name]) < bulk.size:
                filling[job.name].append(job)
            else:
                filling[job.name] = [job]
                calls.append(filling[job.name])
        # A claim for the rest of a call may bring suspects, for which no slots were set aside.
        calls, room = calls + suspects, max(self._inner.room() - len(ordinary), 0)
        self._given_back += [retry.unstarted(job) for members in calls[room:] for job in members]
        self._inner.submit([*ordinary, *map(self._pack, calls[:room])], kill_deadline)

    def _pack(self, members: list[Job]) -> Job:
        declared = self.handlers[members[0].name]._options
        job = bulk_calls.pack_jobs(members, declared)
        call = self._calls[job.token] = _Call(job.token, members, declared)
        self._call_of.update((member.token, call) for member in members)
        return job

    def collect(self, timeout: float) -> list[Outcome]:
        outcomes, self._given_back = self._given_back, []
        for outcome in self._inner.collect(0 if outcomes else timeout):
            if call := self._calls.pop(outcome.token, None):
                outcomes += bulk_calls.unpack_outcomes(outcome, call.members, call.declared)
                for member in call.members:
                    del self._call_of[member.token]
            else:
                outcomes.append(outcome)
        return outcomes

    def stop(self, tokens: Sequence[str], why: Stop) -> None:
        """A call is stopped only once all of its members have been, so that one cannot harm the others."""
        whole = []
        named: dict[str, tuple[_Call, list[str]]] = {}
        for token in tokens:
            if call := self._call_of.get(token):
                named.setdefault(call.token, (call, []))[1].append(token)
            else:
                whole.append(token)
        for call, members in named.values():
            if fresh := [token for token in members if token not in call.stopped]:
                call.stopped.update(fresh)
                self._inner.stop_members(call.token, fresh, why)
            if len(call.stopped) == len(call.members):
                whole.append(call.token)
        self._inner.stop(whole, why)
