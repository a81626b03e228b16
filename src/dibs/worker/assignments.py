"""The supervisor's record of the jobs that it has sent to one child."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from dibs.app.observers import StackFrame
from dibs.core.exchange import Job, Outcome
from dibs.worker.stops import Stop


class Assignments:
    """The jobs that a child has not reported on, with their timeouts and stops. Instants are monotonic."""

    def __init__(self) -> None:
        self.unconfirmed: deque[list[Job]] = deque()  # the batches that it has not answered with `Started`
        # These are keyed by token.
        self.jobs: dict[str, Job] = {}
        self.deadlines: dict[str, float] = {}  # when each job times out
        self.stops: dict[str, tuple[Stop, float]] = {}  # why each job must stop, and by when
        self.urgent: set[str] = set()  # the stops that cannot wait for its other jobs to finish
        self.stuck: list[str] = []  # the jobs that have not stopped in time
        self.withheld: dict[str, Outcome] = {}  # outcomes to report once its process group is dead
        self.stacks: dict[str, tuple[StackFrame, ...]] = {}  # where each job was when it timed out

    def add(self, jobs: list[Job]) -> None:
        self.jobs.update({job.token: job for job in jobs})
        self.unconfirmed.append(jobs)

    def remove(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Remove the jobs of these outcomes, and return the outcomes that had one."""
        jobs = self.jobs
        return [outcome for outcome in outcomes if jobs.pop(outcome.token, None)]

    def unstarted(self) -> set[str]:
        return {job.token for jobs in self.unconfirmed for job in jobs}

    def started(self) -> set[str]:
        return self.jobs.keys() - self.unstarted()

    def stop(self, tokens: list[str], why: Stop, until: float) -> list[str]:
        """Note that these jobs must have stopped by `until`. Return those that have yet to be told."""
        fresh = [token for token in tokens if token not in self.stops]
        for token in tokens:
            first, before = self.stops.get(token, (why, until))
            self.stops[token] = first, min(before, until)
        if why in (Stop.LOST, Stop.SHUTDOWN):
            self.urgent.update(tokens)
        return fresh

    def review(self, now: float) -> list[str]:
        """Forget the jobs that have ended, note which are stuck, and return those that have timed out."""
        jobs = self.jobs
        self.deadlines = {token: at for token, at in self.deadlines.items() if token in jobs}
        self.stops = {token: stop for token, stop in self.stops.items() if token in jobs}
        self.stacks = {token: stack for token, stack in self.stacks.items() if token in jobs}
        self.urgent.intersection_update(jobs)
        self.stuck = [token for token, (_, until) in self.stops.items() if until <= now]
        return [token for token, at in self.deadlines.items() if at <= now]

    def call_for_kill(self) -> bool:
        """Whether a job is stuck, and either its stop is urgent or no other job is left to finish first."""
        stuck = self.stuck
        return bool(stuck) and not (self.urgent.isdisjoint(stuck) and self.started().difference(stuck))

    def why_stopped(self, job: Job) -> Stop | None:
        return self.stops[job.token][0] if job.token in self.stops else None
