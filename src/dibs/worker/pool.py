"""The executor that runs handlers in child processes, which it can kill.

This file gives jobs to the children and gathers their outcomes. `children.py` keeps the processes running,
and `assignments.py` has the record of each one's jobs.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from dibs.app.app import App
from dibs.app.observers import FailedAttempt
from dibs.core import retry
from dibs.core.exchange import Job, Outcome
from dibs.core.model import TaskError
from dibs.core.records import SECOND, Kind
from dibs.errors import ConfigError
from dibs.worker import monkeypatching, observing, wire
from dibs.worker.children import Children
from dibs.worker.failure_relay import FailureRelay
from dibs.worker.processes import Child
from dibs.worker.stops import Stop, stopped, timeout_of

log = logging.getLogger("dibs.worker")

_STOP_WAIT = 1.0  # Seconds that a handler gets to stop, before its child is replaced.
_ISOLATED_STOP_WAIT = 0.25
# A suspect is a task whose process died under it. It next runs alone, to show whether it was the cause.
_MAX_SUSPECTS = 16
_SUSPECTS_PER_SECOND = 50  # The rate at which suspects that found no process are tried again.
_MIN_START_LIMIT = 60.0


class Pool:
    """An `Executor`. The engine's thread and the watch thread share it under one lock."""

    def __init__(
        self,
        app: App,
        boot: wire.Boot,
        processes: int,
        max_tasks: float,
        max_memory: float,
        signals: Callable[[], int] = lambda: 0,
        directory: str | None = None,
    ) -> None:
        """`signals` counts the stop signals that the worker has had. Children start in `directory`."""
        monkeypatching.refuse(with_children=True)
        self.processes = processes
        self._options = {name: handler._options for name, handler in app.handlers.items()}
        self._isolated = {name for name, handler in app.handlers.items() if handler._isolate}
        self._has_timeouts = any(resolved.timeout for resolved in self._options.values())
        self._boot = boot
        self._max_tasks = max_tasks
        self._max_memory = max_memory
        self._signals = signals
        self._lock = threading.Lock()
        self._children = Children(boot, processes, directory)
        self._outcomes: list[Outcome] = []
        self._failures = FailureRelay()
        self._suspect_retry_at = 0.0
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)

    def open(self) -> None:
        began, children = time.monotonic(), self._children
        with self._lock:
            children.fill()
        while not (children.start_failed or self._signals() or all(child.ready for child in children.all)):
            self.collect(0.1)
            with self._lock:
                self._supervise_all()
        if children.start_failed:
            raise ConfigError("app: a child process could not start; its error is above")
        # Only the first start shows how long this app's hooks need.
        children.start_limit = max(_MIN_START_LIMIT, 10 * (time.monotonic() - began))

    def problem(self) -> str | None:
        """Why tasks cannot run as they should, if that is so."""
        return self._children.problem()

    def room(self) -> int:
        if self._children.watchdog.missing:
            return 0
        free = total = 0
        for child in self._children.all:
            free += self._room_in(child)
            total += len(child.assigned.jobs) - len(child.assigned.stuck)
        return max(min(free, self.processes * self._boot.slots - total), 0)

    def _room_in(self, child: Child) -> int:
        # A child with an urgent stop may soon be killed, and a new task would die with it.
        if child.retiring or child.hung_up or child.lease_lost or child.assigned.urgent or not child.ready:
            return 0
        return int(min(self._boot.slots - len(child.assigned.jobs), self._max_tasks - child.served))

    def submit(self, jobs: Sequence[Job], kill_deadline: float) -> None:
        children = self._children
        with self._lock:
            children.kill_deadline = kill_deadline
            # `tick` normally updates the watchdog. Do it here only if its deadline is too late, or near.
            if not time.monotonic() + self._boot.lease / 2 < children.watchdog.deadline <= kill_deadline:
                children.set_watchdog(kill_deadline)
            shared = []
            for job in jobs:
                if job.suspect or job.name in self._isolated:
                    self._isolate(job)
                else:
                    shared.append(job)
            for child, share in self._shares(len(shared)):
                self._assign(child, shared[:share])
                del shared[:share]
            if shared:
                self._give_back(shared)

    def _shares(self, count: int) -> list[tuple[Child, int]]:
        """How many of the jobs each child gets. They are spread evenly, to use every core."""
        children = self._children.all
        if len(children) == 1:
            return [(children[0], min(count, self._room_in(children[0])))]
        rooms = {child: self._room_in(child) for child in children}
        shares = dict.fromkeys(rooms, 0)
        for _ in range(min(count, sum(rooms.values()))):
            roomiest = max(rooms, key=rooms.__getitem__)
            rooms[roomiest] -= 1
            shares[roomiest] += 1
        return list(shares.items())

    def _isolate(self, job: Job) -> None:
        isolated = [child.assigned.jobs for child in self._children.all if child.isolated]
        suspects = sum(other.suspect for jobs in isolated for other in jobs.values())
        child = None if job.suspect and suspects >= _MAX_SUSPECTS else self._children.spawn(isolated=True)
        if child:
            self._assign(child, [job])
        else:
            # The delays are staggered, or the tasks of a large crash would be claimed again without pause.
            now = time.monotonic()
            self._suspect_retry_at = max(self._suspect_retry_at + 1 / _SUSPECTS_PER_SECOND, now + 0.25)
            self._give_back([job], round((math.ceil(2 * self._suspect_retry_at) / 2 - now) * SECOND))

    def _assign(self, child: Child, jobs: list[Job]) -> None:
        if not jobs:
            return
        child.send(wire.Start(jobs))
        child.assigned.add(jobs)
        child.served += len(jobs)
        if child.served >= self._max_tasks:
            self._children.retire(child, f"has had its {child.served:,} tasks")

    def _give_back(self, jobs: Sequence[Job], delay: int | None = None) -> None:
        self._outcomes += [retry.unstarted(job, delay) for job in jobs]

    def collect(self, timeout: float) -> list[Outcome]:
        poller = select.poll()
        with self._lock:
            poller.register(self._wake_read, select.POLLIN)
            for child in self._children.all:
                if not child.hung_up:
                    poller.register(child.channel, select.POLLIN | (select.POLLOUT if child.unsent else 0))
        woken = dict(poller.poll(0 if self._outcomes else math.ceil(timeout * 1000)))
        if self._wake_read in woken:
            os.read(self._wake_read, 4096)
        with self._lock:
            for child in self._children.all:
                if child.channel.fileno() in woken:
                    self._read_messages(child)
                    if child.hung_up:
                        child.kill()
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            child.process.wait(0.05)
                    if child.retiring or child.hung_up:
                        self._supervise(child, time.monotonic())
            outcomes, self._outcomes = self._outcomes, []
            failures = self._failures.deliver(self._children.all)
        for attempts in failures:
            observing.report(attempts)
        return outcomes

    def _read_messages(self, child: Child) -> None:
        assigned = child.assigned
        child.flush()
        for message in child.read():
            if isinstance(message, wire.Report):
                self._outcomes += assigned.remove(message.outcomes)
                if message.memory > self._max_memory:
                    self._children.retire(child, f"uses {message.memory >> 20:,} MB")
            elif isinstance(message, wire.Started):
                for job in assigned.unconfirmed.popleft():
                    if (self._has_timeouts or job.spec) and (
                        limit := timeout_of(job, self._options[job.name])
                    ):
                        assigned.deadlines[job.token] = time.monotonic() + limit
            elif isinstance(message, wire.Withheld):
                assigned.withheld[message.outcome.token] = message.outcome
                # If the code on disk has changed, the child may know of a timeout that the pool does not.
                self._stop_jobs(child, [message.outcome.token], Stop.TIMEOUT)
            elif isinstance(message, wire.Overdue):
                assigned.stacks[message.token] = message.stack
            elif isinstance(message, wire.Observed):
                child.unreported.popleft()
            elif isinstance(message, wire.Ready):
                self._failures.children_observe |= message.has_observers
                self._children.note_ready(child)

    def wake(self) -> None:
        if not self._children.closed:
            with contextlib.suppress(OSError):
                os.write(self._wake_write, b".")

    def drain(self) -> None:
        with self._lock:
            for child in self._children.all:
                if not child.draining:
                    child.draining = True
                    child.send(wire.Drain())

    def stop(self, tokens: Sequence[str], why: Stop) -> None:
        with self._lock:
            for child in self._children.all:
                self._stop_jobs(child, [token for token in tokens if token in child.assigned.jobs], why)

    def stop_members(self, call: str, tokens: Sequence[str], why: Stop) -> None:
        with self._lock:
            for child in self._children.all:
                if call in child.assigned.jobs:
                    child.send(wire.HaltMembers(call, list(tokens), why))

    def _stop_jobs(self, child: Child, tokens: list[str], why: Stop) -> None:
        wait = _ISOLATED_STOP_WAIT if child.isolated else _STOP_WAIT
        until = time.monotonic() + (max(self._boot.grace, wait) if why is Stop.CANCELLED else wait)
        if fresh := child.assigned.stop(tokens, why, until):
            child.send(wire.Halt(fresh, why))

    def tick(self, kill_deadline: float) -> None:
        children = self._children
        with self._lock:
            if children.closed:
                return
            children.kill_deadline = max(children.kill_deadline, kill_deadline)
            before = len(self._outcomes), self.room()
            children.update_watchdog()  # This comes first too, since starting children is slow.
            self._supervise_all()
            children.fill()
            children.update_watchdog()
            if before != (len(self._outcomes), self.room()) or any(child.unsent for child in children.all):
                self.wake()

    def _supervise_all(self) -> None:
        for child in self._children.all:
            self._read_messages(child)
            self._supervise(child, time.monotonic())

    def _supervise(self, child: Child, now: float) -> None:
        if child.has_ended():
            self._reap(child, now)
        elif child.hung_up:  # The process may live on without its channel, as after an exec.
            child.kill()
        else:
            self._stop_jobs(child, child.assigned.review(now), Stop.TIMEOUT)
            self._children.enforce_deadlines(child, now)

    def _reap(self, child: Child, now: float) -> None:
        """Remove a child that has exited, and give an outcome to each job that it had."""
        child.kill()  # Its subprocesses may still be running.
        self._read_messages(child)
        self._children.remove(child, now)
        assigned = child.assigned
        unstarted = assigned.unstarted()
        for token, job in assigned.jobs.items():
            if token in unstarted:
                self._give_back([job], None if child.ready or child.killed else SECOND)
            elif token in assigned.withheld:
                self._outcomes.append(assigned.withheld[token])
            else:
                self._outcomes.append(self._cut_off(child, job))
        self._failures.take_back(child)

    def _cut_off(self, child: Child, job: Job) -> Outcome:
        """Return the outcome of a job that was running when its child ended, and note it for observers."""
        declared, why = self._options[job.name], child.assigned.why_stopped(job)
        if why is None and (child.lease_lost or child.killed):
            why = Stop.LOST if child.lease_lost else Stop.SHUTDOWN
        if why:
            outcome = stopped(job, declared, why)
        else:
            error = TaskError("WorkerCrashed", f"the process that ran it {child.describe_exit()}")
            outcome = retry.cut_short(job, error, Kind.CRASHED)
        if self._failures.wanted and why is not Stop.CANCELLED:
            stack = child.assigned.stacks.get(job.token, ())
            self._failures.add(observing.failed_attempts(job, outcome, declared, stack))
        return outcome

    def is_observed(self) -> bool:
        return self._failures.wanted

    def report_failure(self, attempts: list[FailedAttempt]) -> None:
        with self._lock:
            self._failures.add(attempts)

    def close(self) -> None:
        children = self._children
        # The last task may have crashed the only child, and then its replacement has yet to hear of that.
        give_up_at = time.monotonic() + children.start_limit
        while self._failures.waiting and self._signals() < 2 and time.monotonic() < give_up_at:
            self.tick(children.kill_deadline)
            self.collect(0.02)
            if children.start_failed:
                break
        with self._lock:
            children.retire_all()
        while children.all:
            with self._lock:
                self._supervise_all()
                children.set_watchdog(math.inf)  # It must forget dead children, whose ids may be reused.
                if self._signals() > 1:
                    for child in children.all:
                        if child.quit_by < math.inf:
                            child.quit_by = min(child.quit_by, time.monotonic() + _STOP_WAIT)
            self.collect(0.02 if children.all else 0)
        observing.flush()
        children.watchdog.close()
        os.close(self._wake_read)
        os.close(self._wake_write)
