"""The executor that runs handlers in child processes, which it can kill."""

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

from msgspec.structs import replace

from dibs.app.app import App
from dibs.app.observers import FailedAttempt
from dibs.core import retry
from dibs.core.exchange import Job, Outcome
from dibs.core.model import TaskError
from dibs.core.records import SECOND, Kind
from dibs.errors import ConfigError
from dibs.worker import exiting, monkeypatching, observing, wire
from dibs.worker.failure_relay import FailureRelay
from dibs.worker.processes import Child, RestartBackoff, Watchdog
from dibs.worker.stops import Stop, stopped, timeout_of

log = logging.getLogger("dibs.worker")

_STOP_WAIT = 1.0  # Seconds that a handler gets to stop, before its child is replaced.
_ISOLATED_STOP_WAIT = 0.25
# A suspect is a task whose process died under it. It next runs alone, to show whether it was the cause.
_MAX_SUSPECTS = 16
_SUSPECTS_PER_SECOND = 50  # The rate at which suspects that found no process are tried again.
_MIN_START_LIMIT = 60.0
_LONGEST_SUSPENSION = 2.0  # Seconds that a child may stay stopped by a signal, as for a profiler's sample.
_EARLY_EXIT = 10.0  # A child that dies within this many seconds of being ready is restarted with backoff.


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
        self._directory = directory
        self.processes = processes
        self._options = {name: handler._options for name, handler in app.handlers.items()}
        self._isolated = {name for name, handler in app.handlers.items() if handler._isolate}
        self._has_timeouts = any(resolved.timeout for resolved in self._options.values())
        self._boot = boot
        self._max_tasks = max_tasks
        self._max_memory = max_memory
        self._signals = signals
        self._lock = threading.Lock()
        self._children: list[Child] = []
        self._outcomes: list[Outcome] = []
        self._failures = FailureRelay()
        self._watchdog = Watchdog()
        self._kill_deadline = 0.0
        self._start_failed = False
        self._backoff = RestartBackoff()
        self._start_limit = math.inf
        self._suspect_retry_at = 0.0
        self._closed = False
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)

    def open(self) -> None:
        began = time.monotonic()
        with self._lock:
            self._fill_pool()
        while not (self._start_failed or self._signals() or all(child.ready for child in self._children)):
            self.collect(0.1)
            with self._lock:
                self._supervise_all()
        if self._start_failed:
            raise ConfigError("app: a child process could not start; its error is above")
        # Only the first start shows how long this app's hooks need.
        self._start_limit = max(_MIN_START_LIMIT, 10 * (time.monotonic() - began))

    def problem(self) -> str | None:
        """Why tasks cannot run as they should, if that is so."""
        children = self._children
        if any(child.suspended_at < math.inf for child in children):
            return "a child process is stopped"
        working = any(child.ready and not child.retiring for child in children)
        if self._watchdog.missing or (not working and (self._start_failed or self._backoff.waiting)):
            return "no child process can start; see the log"
        return None

    def room(self) -> int:
        if self._watchdog.missing:
            return 0
        free = total = 0
        for child in self._children:
            free += self._room_in(child)
            total += len(child.jobs) - child.stuck
        return max(min(free, self.processes * self._boot.slots - total), 0)

    def _room_in(self, child: Child) -> int:
        # A child with an urgent stop may soon be killed, and a new task would die with it.
        if child.retiring or child.hung_up or child.lease_lost or child.urgent or not child.ready:
            return 0
        return int(min(self._boot.slots - len(child.jobs), self._max_tasks - child.served))

    def submit(self, jobs: Sequence[Job], kill_deadline: float) -> None:
        with self._lock:
            self._kill_deadline = kill_deadline
            # `tick` normally updates the watchdog. Do it here only if its deadline is too late, or near.
            if not time.monotonic() + self._boot.lease / 2 < self._watchdog.deadline <= kill_deadline:
                self._set_watchdog(kill_deadline)
            shared = []
            for job in jobs:
                if job.suspect or job.name in self._isolated:
                    self._isolate(job)
                else:
                    shared.append(job)
            for child, share in self._shares(len(shared)):
                self._assign(child, shared[:share])
                del shared[:share]
            self._give_back(shared)

    def _shares(self, count: int) -> list[tuple[Child, int]]:
        """How many of the jobs each child gets. They are spread evenly, to use every core."""
        if len(self._children) == 1:
            return [(self._children[0], min(count, self._room_in(self._children[0])))]
        rooms = {child: self._room_in(child) for child in self._children}
        shares = dict.fromkeys(rooms, 0)
        for _ in range(min(count, sum(rooms.values()))):
            roomiest = max(rooms, key=rooms.__getitem__)
            rooms[roomiest] -= 1
            shares[roomiest] += 1
        return list(shares.items())

    def _isolate(self, job: Job) -> None:
        suspects = sum(other.suspect for c in self._children if c.isolated for other in c.jobs.values())
        child = None if job.suspect and suspects >= _MAX_SUSPECTS else self._spawn(isolated=True)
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
        child.jobs |= {job.token: job for job in jobs}
        child.unconfirmed.append(jobs)
        child.send(wire.Start(jobs))
        child.served += len(jobs)
        if child.served >= self._max_tasks:
            self._retire(child, f"has had its {child.served:,} tasks")

    def _give_back(self, jobs: Sequence[Job], delay: int | None = None) -> None:
        self._outcomes += [retry.unstarted(job, delay) for job in jobs]

    def collect(self, timeout: float) -> list[Outcome]:
        poller = select.poll()
        with self._lock:
            poller.register(self._wake_read, select.POLLIN)
            for child in self._children:
                if not child.hung_up:
                    poller.register(child.channel, select.POLLIN | (select.POLLOUT if child.unsent else 0))
        woken = dict(poller.poll(0 if self._outcomes else math.ceil(timeout * 1000)))
        if self._wake_read in woken:
            os.read(self._wake_read, 4096)
        with self._lock:
            for child in self._children:
                if child.channel.fileno() in woken:
                    self._read_messages(child)
                    if child.hung_up:
                        child.kill()
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            child.process.wait(0.05)
                    if child.retiring or child.hung_up:
                        self._supervise(child, time.monotonic())
            outcomes, self._outcomes = self._outcomes, []
            failures = self._failures.deliver(self._children)
        for attempts in failures:
            observing.report(attempts)
        return outcomes

    def _read_messages(self, child: Child) -> None:
        child.flush()
        for message in child.read():
            if isinstance(message, wire.Report):
                for outcome in message.outcomes:
                    if child.jobs.pop(outcome.token, None):
                        self._outcomes.append(outcome)
                if message.memory > self._max_memory:
                    self._retire(child, f"uses {message.memory >> 20:,} MB")
            elif isinstance(message, wire.Started):
                for job in child.unconfirmed.popleft():
                    if (self._has_timeouts or job.spec) and (
                        limit := timeout_of(job, self._options[job.name])
                    ):
                        child.deadlines[job.token] = time.monotonic() + limit
            elif isinstance(message, wire.Withheld):
                child.withheld[message.outcome.token] = message.outcome
                # If the code on disk has changed, the child may know of a timeout that the pool does not.
                self._stop_jobs(child, [message.outcome.token], Stop.TIMEOUT)
            elif isinstance(message, wire.Overdue):
                child.stacks[message.token] = message.stack
            elif isinstance(message, wire.Observed):
                child.unreported.popleft()
            elif isinstance(message, wire.Ready):
                self._failures.children_observe |= message.has_observers
                child.ready, child.ready_at = True, time.monotonic()
                # While the pool opens, one child's success must not hide another's failure.
                self._start_failed &= self._start_limit == math.inf

    def wake(self) -> None:
        if not self._closed:
            with contextlib.suppress(OSError):
                os.write(self._wake_write, b".")

    def drain(self) -> None:
        with self._lock:
            for child in self._children:
                if not child.draining:
                    child.draining = True
                    child.send(wire.Drain())

    def stop(self, tokens: Sequence[str], why: Stop) -> None:
        with self._lock:
            for child in self._children:
                self._stop_jobs(child, [token for token in tokens if token in child.jobs], why)

    def stop_members(self, call: str, tokens: Sequence[str], why: Stop) -> None:
        with self._lock:
            for child in self._children:
                if call in child.jobs:
                    child.send(wire.HaltMembers(call, list(tokens), why))

    def _stop_jobs(self, child: Child, tokens: list[str], why: Stop) -> None:
        wait = _ISOLATED_STOP_WAIT if child.isolated else _STOP_WAIT
        until = time.monotonic() + (max(self._boot.grace, wait) if why is Stop.CANCELLED else wait)
        if fresh := [token for token in tokens if token not in child.stops]:
            child.send(wire.Halt(fresh, why))
        for token in tokens:
            first, before = child.stops.get(token, (why, until))
            child.stops[token] = first, min(before, until)
        if tokens and why in (Stop.LOST, Stop.SHUTDOWN):
            child.urgent.update(tokens)

    def tick(self, kill_deadline: float) -> None:
        with self._lock:
            if self._closed:
                return
            self._kill_deadline = max(self._kill_deadline, kill_deadline)
            before = len(self._outcomes), self.room()
            self._update_watchdog()  # This comes first too, since starting children is slow.
            self._supervise_all()
            self._fill_pool()
            self._update_watchdog()
            if before != (len(self._outcomes), self.room()) or any(c.unsent for c in self._children):
                self.wake()

    def _supervise_all(self) -> None:
        for child in self._children:
            self._read_messages(child)
            self._supervise(child, time.monotonic())

    def _supervise(self, child: Child, now: float) -> None:
        """Enforce the child's deadlines: to start, to finish each task, to stop when told, and to quit."""
        if child.has_ended():
            self._reap(child, now)
            return
        if child.hung_up:  # The process may live on without its channel, as after an exec.
            child.kill()
            return
        if now >= child.suspended_at + _LONGEST_SUSPENSION:
            log.warning("child %d was stopped by a signal, and is resumed", child.process.pid)
            child.resume()
        if not (child.ready or child.killed) and now >= child.spawned_at + self._start_limit:
            log.error("child %d has not started in %.0f s", child.process.pid, self._start_limit)
            self._could_not_start()
            child.quit_by = now
        jobs = child.jobs
        child.deadlines = {token: at for token, at in child.deadlines.items() if token in jobs}
        child.stops = {token: stop for token, stop in child.stops.items() if token in jobs}
        child.stacks = {token: stack for token, stack in child.stacks.items() if token in jobs}
        child.urgent.intersection_update(jobs)
        self._stop_jobs(child, [token for token, at in child.deadlines.items() if at <= now], Stop.TIMEOUT)
        stuck = [token for token, (_, until) in child.stops.items() if until <= now]
        child.stuck = len(stuck)
        if stuck:
            self._retire(child, f"has a task that will not stop ({jobs[stuck[0]].name} {jobs[stuck[0]].id})")
        # Unless the stop is urgent, the child's other tasks may finish before it is killed.
        spared = stuck and child.urgent.isdisjoint(stuck) and jobs.keys() - stuck - child.unstarted()
        if now >= child.quit_by or (stuck and not spared):
            if child.ready and not (jobs or child.killed):
                log.warning("child %d is killed, since its hooks have not ended", child.process.pid)
            child.killed = True
            child.kill()
        elif child.retiring and not jobs and child.quit_by == math.inf:
            child.quit_by = now + exiting.time_to_quit(self._boot.grace)
            child.send(wire.Quit())

    def _retire(self, child: Child, cause: str) -> None:
        if not child.retiring:
            log.info("replacing child %d, which %s", child.process.pid, cause)
            child.retiring = True
            self._fill_pool()

    def _reap(self, child: Child, now: float) -> None:
        """Remove a child that has exited, and give an outcome to each job that it had."""
        child.kill()  # Its subprocesses may still be running.
        self._read_messages(child)
        child.channel.close()
        self._children = [other for other in self._children if other is not child]
        lease_lost = child.lease_lost or now >= self._watchdog.deadline
        if not (child.killed or lease_lost or child.quit_by < math.inf):
            event = "crashed" if child.jobs.keys() - child.unstarted() else "child_exited"
            log.error("child %d %s", child.process.pid, child.describe_exit(), extra={"event": event})
            if not child.ready:
                self._could_not_start()
            elif not child.isolated and now < child.ready_at + _EARLY_EXIT:
                # If a task may be the cause, the pause stays short, since other tasks wait for it.
                self._backoff.failed(longest=1 if child.jobs.keys() - child.unstarted() else 10)
        unstarted = child.unstarted()
        for token, job in child.jobs.items():
            if token in unstarted:
                self._give_back([job], None if child.ready or child.killed else SECOND)
            elif token in child.withheld:
                self._outcomes.append(child.withheld[token])
            else:
                self._outcomes.append(self._cut_off(child, job, lease_lost))
        self._failures.take_back(child)

    def _cut_off(self, child: Child, job: Job, lease_lost: bool) -> Outcome:
        """Return the outcome of a job that was running when its child ended, and note it for observers."""
        declared, why = self._options[job.name], None
        if job.token in child.stops:
            why = child.stops[job.token][0]
        elif lease_lost or child.killed:
            why = Stop.LOST if lease_lost else Stop.SHUTDOWN
        if why:
            outcome = stopped(job, declared, why)
        else:
            error = TaskError("WorkerCrashed", f"the process that ran it {child.describe_exit()}")
            outcome = retry.cut_short(job, error, Kind.CRASHED)
        if self._failures.wanted and why is not Stop.CANCELLED:
            stack = child.stacks.get(job.token, ())
            self._failures.add(observing.failed_attempts(job, outcome, declared, stack))
        return outcome

    def _could_not_start(self) -> None:
        self._start_failed = True
        self._backoff.failed()

    def _fill_pool(self) -> None:
        serving = sum(not child.retiring for child in self._children)
        if serving < self.processes and not (self._backoff.waiting or self._closed):
            for _ in range(self.processes - serving):
                self._spawn(isolated=False)

    def _spawn(self, isolated: bool) -> Child | None:
        try:
            child = Child(replace(self._boot, slots=1) if isolated else self._boot, isolated, self._directory)
        except OSError as error:
            cause = str(error)
            if self._directory and not os.path.isdir(self._directory):
                cause = f"the working directory {self._directory} is gone; restore it, or restart the worker"
            log.error("a child process could not be started: %s", cause)
            self._could_not_start()
            return None
        self._children = [*self._children, child]
        self._update_watchdog(busy=isolated)
        return child

    def _set_watchdog(self, deadline: float) -> None:
        if time.monotonic() >= self._watchdog.deadline:
            # The watchdog is killing these children. They are marked, so that no task is blamed for it.
            for child in self._children:
                if child.process.pid in self._watchdog.groups:
                    child.lease_lost = True
                    child.kill()
        self._watchdog.update(deadline, [child.process.pid for child in self._children])

    def _update_watchdog(self, busy: bool = False) -> None:
        busy = busy or any(child.jobs for child in self._children)
        self._set_watchdog(self._kill_deadline if busy else math.inf)

    def is_observed(self) -> bool:
        return self._failures.wanted

    def report_failure(self, attempts: list[FailedAttempt]) -> None:
        with self._lock:
            self._failures.add(attempts)

    def close(self) -> None:
        # The last task may have crashed the only child, and then its replacement has yet to hear of that.
        give_up_at = time.monotonic() + self._start_limit
        while self._failures.waiting and self._signals() < 2 and time.monotonic() < give_up_at:
            self.tick(self._kill_deadline)
            self.collect(0.02)
            if self._start_failed:
                break
        with self._lock:
            self._closed = True
            for child in self._children:
                child.retiring = True
                if child.jobs or not child.ready:
                    child.quit_by = 0
        while self._children:
            with self._lock:
                self._supervise_all()
                self._set_watchdog(math.inf)  # It must forget dead children, whose ids may be reused.
                if self._signals() > 1:
                    for child in self._children:
                        if child.quit_by < math.inf:
                            child.quit_by = min(child.quit_by, time.monotonic() + _STOP_WAIT)
            self.collect(0.02 if self._children else 0)
        observing.flush()
        self._watchdog.close()
        os.close(self._wake_read)
        os.close(self._wake_write)
