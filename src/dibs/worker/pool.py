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
from dibs.core import retry
from dibs.core.model import TaskError
from dibs.core.records import SECOND, Job, Kind, Outcome
from dibs.errors import ConfigError
from dibs.worker import exiting, monkeypatching, wire
from dibs.worker.processes import Child, RestartBackoff, Watchdog
from dibs.worker.stops import Stop, stopped, timeout_of

log = logging.getLogger("dibs.worker")

_PATIENCE = 1.0  # with a handler that was told to stop
_PATIENCE_ALONE = 0.25
_MOST_SUSPECTS = 16  # at once, since each takes a process
_SUSPECTS_PER_SECOND = 50  # that come back to ask for one
_LEAST_START_LIMIT = 60.0
_LONGEST_SUSPENSION = 2.0  # Seconds that a child may stay stopped by a signal, as for a profiler's sample.
_EARLY_DEATH = 10.0  # A child that dies within this many seconds of being ready is restarted with backoff.


class Pool:
    def __init__(
        self,
        app: App,
        boot: wire.Boot,
        processes: int,
        grace: float,
        max_tasks: float,
        max_memory: float,
        signals: Callable[[], int] = lambda: 0,
        directory: str | None = None,
    ) -> None:
        """`signals` is how often the worker has been told to stop. Children start in `directory`."""
        monkeypatching.refuse(with_children=True)
        self._directory = directory
        self.processes = processes
        self._declared_options = {name: handler._options for name, handler in app.handlers.items()}
        self._isolated = {name for name, handler in app.handlers.items() if handler._isolate}
        self._timed = any(resolved.timeout for resolved in self._declared_options.values())
        self._boot = boot
        self._grace = grace
        self._max_tasks = max_tasks
        self._max_memory = max_memory
        self._signals = signals
        self._lock = threading.Lock()
        self._children: list[Child] = []
        self._outcomes: list[Outcome] = []
        self._watchdog = Watchdog()
        self._kill_deadline = 0.0
        self._start_failed = False
        self._backoff = RestartBackoff()
        self._start_limit = math.inf
        self._last_turn = 0.0
        self._closed = False
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)

    def open(self) -> None:
        began = time.monotonic()
        with self._lock:
            self._replenish()
        while not (self._start_failed or self._signals() or all(child.ready for child in self._children)):
            self.collect(0.1)
            with self._lock:
                self._inspect()
        if self._start_failed:
            raise ConfigError("app: a child process could not start; its error is above")
        # Only the first start shows how long this app's hooks need.
        self._start_limit = max(_LEAST_START_LIMIT, 10 * (time.monotonic() - began))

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
        # One that must stop a task at once may be killed for it, with all that it runs.
        if child.retiring or child.hung_up or child.fenced or child.urgent or not child.ready:
            return 0
        return int(min(self._boot.slots - len(child.jobs), self._max_tasks - child.served))

    def submit(self, jobs: Sequence[Job], kill_deadline: float) -> None:
        with self._lock:
            self._kill_deadline = kill_deadline
            # Ticks keep the warden up to date; here it only must not be lax, or about to strike.
            if not time.monotonic() + self._boot.lease / 2 < self._watchdog.deadline <= kill_deadline:
                self._tell_watchdog(kill_deadline)
            shared = []
            for job in jobs:
                if job.suspect or job.name in self._isolated:
                    self._isolate(job)
                else:
                    shared.append(job)
            for child, share in self._shares(len(shared)):
                self._hand(child, shared[:share])
                del shared[:share]
            self._give_back(shared)

    def _shares(self, count: int) -> list[tuple[Child, int]]:
        """Level the children's loads, so that a few tasks that need a core each get one."""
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
        child = None if job.suspect and suspects >= _MOST_SUSPECTS else self._spawn(isolated=True)
        if child:
            self._hand(child, [job])
        else:
            # In batches, spread out, or a large crash's tasks would be claimed and given back without rest.
            now = time.monotonic()
            self._last_turn = max(self._last_turn + 1 / _SUSPECTS_PER_SECOND, now + 0.25)
            self._give_back([job], round((math.ceil(2 * self._last_turn) / 2 - now) * SECOND))

    def _hand(self, child: Child, jobs: list[Job]) -> None:
        if not jobs:
            return
        for job in jobs:
            child.jobs[job.token] = job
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
                    self._hear(child)
                    if child.hung_up:
                        child.kill()
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            child.process.wait(0.05)
                    if child.retiring or child.hung_up:
                        self._judge(child, time.monotonic())
            outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _hear(self, child: Child) -> None:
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
                    if (self._timed or job.spec) and (
                        limit := timeout_of(job, self._declared_options[job.name])
                    ):
                        child.deadlines[job.token] = time.monotonic() + limit
            elif isinstance(message, wire.Withheld):
                child.withheld[message.outcome.token] = message.outcome
                # The child's timeout may be news here, if the code on disk has changed.
                self._halt(child, [message.outcome.token], Stop.TIMEOUT)
            else:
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
                self._halt(child, [token for token in tokens if token in child.jobs], why)

    def _halt(self, child: Child, tokens: list[str], why: Stop) -> None:
        patience = _PATIENCE_ALONE if child.isolated else _PATIENCE
        until = time.monotonic() + (max(self._grace, patience) if why is Stop.CANCELLED else patience)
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
            self._guard()  # First as well as last, since the work between them may take a while.
            self._inspect()
            self._replenish()
            self._guard()
            if before != (len(self._outcomes), self.room()) or any(c.unsent for c in self._children):
                self.wake()

    def _inspect(self) -> None:
        for child in self._children:
            self._hear(child)
            self._judge(child, time.monotonic())

    def _judge(self, child: Child, now: float) -> None:
        if child.has_ended():
            self._bury(child, now)
            return
        if child.hung_up:  # it may live on, as after an exec
            child.kill()
            return
        if now >= child.suspended_at + _LONGEST_SUSPENSION:
            log.warning("child %d was stopped by a signal, and is resumed", child.process.pid)
            child.resume()
        if not (child.ready or child.killed) and now >= child.born + self._start_limit:
            log.error("child %d has not started in %.0f s", child.process.pid, self._start_limit)
            self._could_not_start()
            child.quit_by = now
        jobs = child.jobs
        child.deadlines = {token: at for token, at in child.deadlines.items() if token in jobs}
        child.stops = {token: stop for token, stop in child.stops.items() if token in jobs}
        child.urgent.intersection_update(jobs)
        self._halt(child, [token for token, at in child.deadlines.items() if at <= now], Stop.TIMEOUT)
        stuck = [token for token, (_, until) in child.stops.items() if until <= now]
        child.stuck = len(stuck)
        if stuck:
            self._retire(child, f"has a task that will not stop ({jobs[stuck[0]].name} {jobs[stuck[0]].id})")
        waited_for = stuck and child.urgent.isdisjoint(stuck) and jobs.keys() - stuck - child.unstarted()
        if now >= child.quit_by or (stuck and not waited_for):
            if child.ready and not (jobs or child.killed):
                log.warning("child %d is killed, since its hooks have not ended", child.process.pid)
            child.killed = True
            child.kill()
        elif child.retiring and not jobs and child.quit_by == math.inf:
            child.quit_by = now + exiting.time_to_quit(self._grace)
            child.send(wire.Quit())

    def _retire(self, child: Child, cause: str) -> None:
        if not child.retiring:
            log.info("replacing child %d, which %s", child.process.pid, cause)
            child.retiring = True
            self._replenish()

    def _bury(self, child: Child, now: float) -> None:
        child.kill()  # what it had started
        self._hear(child)
        child.channel.close()
        self._children = [other for other in self._children if other is not child]
        fenced = child.fenced or now >= self._watchdog.deadline
        if not (child.killed or fenced or child.quit_by < math.inf):
            log.error("child %d %s", child.process.pid, child.ending())
            if not child.ready:
                self._could_not_start()
            elif not child.isolated and now < child.ready_at + _EARLY_DEATH:
                # If a task may be the cause, the pause stays short, since other tasks wait for it.
                self._backoff.failed(longest=1 if child.jobs.keys() - child.unstarted() else 10)
        unstarted = child.unstarted()
        for token, job in child.jobs.items():
            if token in unstarted:
                self._give_back([job], None if child.ready or child.killed else SECOND)
            elif token in child.withheld:
                self._outcomes.append(child.withheld[token])
            elif token in child.stops or fenced or child.killed:
                why = (
                    child.stops[token][0] if token in child.stops else Stop.LOST if fenced else Stop.SHUTDOWN
                )
                self._outcomes.append(stopped(job, self._declared_options[job.name], why))
            else:
                error = TaskError("WorkerCrashed", f"the process that ran it {child.ending()}")
                self._outcomes.append(retry.cut_short(job, error, Kind.CRASHED))

    def _could_not_start(self) -> None:
        self._start_failed = True
        self._backoff.failed()

    def _replenish(self) -> None:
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
        self._guard(busy=isolated)
        return child

    def _tell_watchdog(self, deadline: float) -> None:
        if time.monotonic() >= self._watchdog.deadline:
            # It has struck, or is about to. Those deaths may be seen only later, and are no task's fault.
            for child in self._children:
                if child.process.pid in self._watchdog.groups:
                    child.fenced = True
                    child.kill()
        self._watchdog.tell(deadline, [child.process.pid for child in self._children])

    def _guard(self, busy: bool = False) -> None:
        busy = busy or any(child.jobs for child in self._children)
        self._tell_watchdog(self._kill_deadline if busy else math.inf)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children:
                child.retiring = True
                if child.jobs or not child.ready:
                    child.quit_by = 0
        while self._children:
            with self._lock:
                self._inspect()
                self._tell_watchdog(math.inf)  # so that it forgets the dead, whose ids may be reused
                if self._signals() > 1:
                    for child in self._children:
                        if child.quit_by < math.inf:
                            child.quit_by = min(child.quit_by, time.monotonic() + _PATIENCE)
            self.collect(0.02 if self._children else 0)
        self._watchdog.close()
        os.close(self._wake_read)
        os.close(self._wake_write)
