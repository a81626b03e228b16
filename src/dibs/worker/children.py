"""Keeping a pool's child processes running: starting, replacing and ending them, under the watchdog."""

from __future__ import annotations

import logging
import math
import os
import time

from msgspec.structs import replace

from dibs.worker import exiting, wire
from dibs.worker.processes import Child, RestartBackoff, Watchdog

log = logging.getLogger("dibs.worker")

_LONGEST_SUSPENSION = 2.0  # Seconds that a child may stay stopped by a signal, as for a profiler's sample.
_EARLY_EXIT = 10.0  # A child that dies within this many seconds of being ready is restarted with backoff.


class Children:
    """The pool calls this under its lock. Instants are on the monotonic clock."""

    def __init__(self, boot: wire.Boot, wanted: int, directory: str | None) -> None:
        self._boot = boot
        self._wanted = wanted
        self._directory = directory
        self._backoff = RestartBackoff()
        self.all: list[Child] = []  # It is replaced and never changed, so reading it needs no lock.
        self.watchdog = Watchdog()
        self.kill_deadline = 0.0
        self.start_limit = math.inf  # the seconds that a child may take to start, once that is known
        self.start_failed = False
        self.closed = False

    def problem(self) -> str | None:
        """Why tasks cannot run as they should, if that is so."""
        children = self.all
        if any(child.suspended_at < math.inf for child in children):
            return "a child process is stopped"
        working = any(child.ready and not child.retiring for child in children)
        if self.watchdog.missing or (not working and (self.start_failed or self._backoff.waiting)):
            return "no child process can start; see the log"
        return None

    def fill(self) -> None:
        serving = sum(not child.retiring for child in self.all)
        if serving < self._wanted and not (self._backoff.waiting or self.closed):
            for _ in range(self._wanted - serving):
                self.spawn(isolated=False)

    def spawn(self, isolated: bool) -> Child | None:
        try:
            child = Child(replace(self._boot, slots=1) if isolated else self._boot, isolated, self._directory)
        except OSError as error:
            cause = str(error)
            if self._directory and not os.path.isdir(self._directory):
                cause = f"the working directory {self._directory} is gone; restore it, or restart the worker"
            log.error("a child process could not be started: %s", cause)
            self._could_not_start()
            return None
        self.all = [*self.all, child]
        self.update_watchdog(busy=isolated)
        return child

    def note_ready(self, child: Child) -> None:
        child.ready, child.ready_at = True, time.monotonic()
        # While the pool opens, one child's success must not hide another's failure.
        self.start_failed &= self.start_limit == math.inf

    def retire(self, child: Child, cause: str) -> None:
        if not child.retiring:
            log.info("replacing child %d, which %s", child.process.pid, cause)
            child.retiring = True
            self.fill()

    def retire_all(self) -> None:
        """Start no more children. Those that have jobs, or are not ready, are killed at once."""
        self.closed = True
        for child in self.all:
            child.retiring = True
            if child.assigned.jobs or not child.ready:
                child.quit_by = 0

    def enforce_deadlines(self, child: Child, now: float) -> None:
        """Make the child start in time, stay awake, stop the jobs that it is told to, and quit in time."""
        if now >= child.suspended_at + _LONGEST_SUSPENSION:
            log.warning("child %d was stopped by a signal, and is resumed", child.process.pid)
            child.resume()
        if not (child.ready or child.killed) and now >= child.spawned_at + self.start_limit:
            log.error("child %d has not started in %.0f s", child.process.pid, self.start_limit)
            self._could_not_start()
            child.quit_by = now
        assigned = child.assigned
        if assigned.stuck:
            job = assigned.jobs[assigned.stuck[0]]
            self.retire(child, f"has a task that will not stop ({job.name} {job.id})")
        if now >= child.quit_by or assigned.call_for_kill():
            if child.ready and not (assigned.jobs or child.killed):
                log.warning("child %d is killed, since its hooks have not ended", child.process.pid)
            child.killed = True
            child.kill()
        elif child.retiring and not assigned.jobs and child.quit_by == math.inf:
            child.quit_by = now + exiting.time_to_quit(self._boot.grace)
            child.send(wire.Quit())

    def remove(self, child: Child, now: float) -> None:
        """Forget a child that has exited. If nothing told it to, log that, and perhaps delay the next."""
        child.channel.close()
        self.all = [other for other in self.all if other is not child]
        child.lease_lost |= now >= self.watchdog.deadline
        if child.killed or child.lease_lost or child.quit_by < math.inf:
            return
        had_tasks = bool(child.assigned.started())
        event = "crashed" if had_tasks else "child_exited"
        log.error("child %d %s", child.process.pid, child.describe_exit(), extra={"event": event})
        if not child.ready:
            self._could_not_start()
        elif not child.isolated and now < child.ready_at + _EARLY_EXIT:
            # If a task may be the cause, the pause stays short, since other tasks wait for it.
            self._backoff.failed(longest=1 if had_tasks else 10)

    def _could_not_start(self) -> None:
        self.start_failed = True
        self._backoff.failed()

    def set_watchdog(self, deadline: float) -> None:
        if time.monotonic() >= self.watchdog.deadline:
            # The watchdog is killing these children. They are marked, so that no task is blamed for it.
            for child in self.all:
                if child.process.pid in self.watchdog.groups:
                    child.lease_lost = True
                    child.kill()
        self.watchdog.update(deadline, [child.process.pid for child in self.all])

    def update_watchdog(self, busy: bool = False) -> None:
        busy = busy or any(child.assigned.jobs for child in self.all)
        self.set_watchdog(self.kill_deadline if busy else math.inf)
