"""What happens in the demo, in order."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from dibs import Client, NewTask, Status
from dibs.cli.demo.audit import Report, audit
from dibs.cli.demo.event_log import FREED, HELD, READY, RUN, Entry, EventLog
from dibs.cli.demo.processes import DemoFailed, WorkerProcesses, write_lock
from dibs.cli.demo.worker import HANDLER, LEASE
from dibs.cli.terminal import counted
from dibs.client import admin

WORKERS = 4
_KILLED, _STALLED = 1, 2


class Display(Protocol):
    def say(self, message: str) -> None: ...

    def progress(self, completed: int) -> None: ...


class OutOfTime(DemoFailed):
    pass


class Scenario:
    def __init__(
        self,
        client: Client,
        processes: WorkerProcesses,
        event_log: EventLog,
        display: Display,
        deadline: float,
    ):
        self._client = client
        self._processes = processes
        self._event_log = event_log
        self._display = display
        self._deadline = deadline
        self._ids: list[str] = []

    def run(self, tasks: int) -> Report:
        """Run the demo and return its audit. If time runs out, the report shows unfinished tasks."""
        held_from = {_KILLED: tasks // 5, _STALLED: tasks * 2 // 5}
        for worker in range(1, WORKERS + 1):
            self._processes.start(worker, held_from.get(worker))
        self._until("the workers to start", lambda: len(self._event_log.read(READY)) == WORKERS)
        # On a busy machine a healthy worker can lose so short a lease too.
        batch = [NewTask(HANDLER, {"number": number}, max_attempts=20) for number in range(tasks)]
        self._ids = [task.id for task in self._client.enqueue_many(batch)]
        self._kill()
        self._stall()
        with suppress(OutOfTime):
            self._until("the last tasks", self._all_ended)
        self._processes.close()
        return audit(self._client, self._ids, self._event_log.read(RUN))

    def _kill(self) -> None:
        self._until("a task to interrupt", lambda: self._event_log.read(HELD, _KILLED))
        self._processes.kill(_KILLED)
        self._display.say(f"Killed worker {_KILLED} (SIGKILL) in the middle of its tasks.")

    def _stall(self) -> None:
        self._until("a task to stall", lambda: self._event_log.read(HELD, _STALLED))
        path = admin.sqlite_path(self._client)
        with write_lock(path, self._deadline - time.monotonic()):
            if path:
                # The lock keeps the worker from storing these results, so it is frozen with them unsent.
                self._processes.resume_handlers(_STALLED)
                self._until("its handlers to end", self._handlers_ended)
            self._processes.freeze(_STALLED)
        self._processes.resume_handlers(_STALLED)
        held = self._event_log.read(HELD, _STALLED)
        self._display.say(f"Froze worker {_STALLED} (SIGSTOP) past its {LEASE:g} s lease.")
        self._until("others to take its tasks", lambda: self._completed(held))
        refused = self._client.stats().totals.stale
        self._processes.unfreeze(_STALLED)
        self._display.say(
            f"Woke worker {_STALLED}: others have finished {counted(len(held))} it was running."
        )
        self._until("its handlers to end", self._handlers_ended)
        with suppress(OutOfTime):
            self._until(
                "its late writes", lambda: self._client.stats().totals.stale >= refused + len(held), 2
            )

    def _handlers_ended(self) -> bool:
        return len(self._event_log.read(FREED, _STALLED)) == len(self._event_log.read(HELD, _STALLED))

    def _completed(self, runs: list[Entry]) -> bool:
        tasks = self._client.get_many(self._ids[run.number] for run in runs)
        return all(task is None or task.status.final for task in tasks)

    def _all_ended(self) -> bool:
        return not any(count for status, count in self._client.stats().counts.items() if not status.final)

    def _until(self, what: str, condition: Callable[[], object], timeout: float = float("inf")) -> None:
        deadline = min(self._deadline, time.monotonic() + timeout)
        while True:
            met = condition()
            self._display.progress(self._client.stats().counts[Status.COMPLETED])
            if met:
                return
            self._processes.check()
            if time.monotonic() > deadline:
                raise OutOfTime(f"ran out of time waiting for {what}; the machine or the store is too busy")
            time.sleep(0.05)
