"""The values that dibs hands to its users. All are frozen snapshots."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct

from dibs.core.records import Status


class TaskError(Struct, frozen=True):
    """Why an attempt, or a task, ended without a result."""

    type: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Progress(NamedTuple):
    done: float
    total: float | None


class Task(Struct, frozen=True):
    """A stored task. It never holds a token."""

    id: str
    name: str
    queue: str
    payload: Any  # the handler's keyword arguments; None if what is stored cannot be read
    status: Status
    priority: int
    attempts: int
    max_attempts: int
    run_at: datetime
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    worker: str | None = None
    lease_expires_at: datetime | None = None
    after: tuple[str, ...] = ()
    result: Any = None
    error: TaskError | None = None
    progress: Progress | None = None
    key: str | None = None
    unique: str | None = None


class Claim(Struct, frozen=True):
    """The right to run a task, proven by `token`."""

    task: Task
    token: str
    fence: int
    expires_at: datetime

    def __repr__(self) -> str:
        return f"Claim(task={self.task.id!r}, fence={self.fence}, expires_at={self.expires_at})"


class Page(Struct, frozen=True):
    """Tasks, newest first. Pass `cursor` back for the next page; it is None on the last."""

    items: list[Task]
    cursor: str | None

    def __iter__(self) -> Iterator[Task]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


class LogEntry(Struct, frozen=True):
    at: datetime
    level: str
    message: str
    data: dict[str, Any] = {}
    event: str | None = None  # what happened to the task; None for a line that its handler wrote


class Explanation(Struct, frozen=True):
    """Why a task is not running: a word for programs, and a sentence for people."""

    reason: str
    message: str

    def __str__(self) -> str:
        return self.message


class Durations(Struct, frozen=True):
    """In seconds, over the namespace's life. A mean is None until there is something to average."""

    mean_wait: float | None  # from due to claimed
    mean_run: float | None  # from claimed to completed
    total_wait: float
    total_run: float
    run_buckets: list[tuple[float, int]]  # (bound, completions that took no longer)


class Totals(Struct, frozen=True):
    """Events over the namespace's life. Unlike counts, these never fall."""

    started: int = 0
    completed: int = 0
    retried: int = 0
    dead_letter: int = 0
    recovered: int = 0  # leases that ran out
    stale: int = 0  # writes refused for their token


class Figures(Struct, frozen=True):
    counts: dict[Status, int]
    ready: int  # due, though perhaps paused or behind a limit
    delayed: int
    oldest_age: float | None  # seconds that the longest-waiting task at the front of a lane has been due
    totals: Totals
    durations: Durations


class LaneFigures(Figures, frozen=True):
    queue: str
    name: str
    paused: bool


class Pause(Struct, frozen=True):
    queue: str | None
    name: str | None


class Stats(Figures, frozen=True):
    at: datetime
    queues: dict[str, Figures]
    lanes: list[LaneFigures]
    pauses: list[Pause]


class Attempt(Struct, frozen=True):
    number: int
    worker: str
    started_at: datetime
    ended_at: datetime | None
    outcome: str  # running, completed, failed, crashed, lost, released, suspended or cancelled
    error: TaskError | None = None


class StepInfo(Struct, frozen=True):
    name: str
    # step, signal, sleep, wait (a signal's timeout began), timeout, or failed (a step, wait or gather that
    # raised or was cancelled; the value has the exception's type and message)
    kind: str
    at: datetime
    value: Any


class Relative(Struct, frozen=True):
    id: str
    name: str
    status: Status


class LimitInfo(Struct, frozen=True):
    key: str
    concurrency: int | None
    running: int
    rate: float | None
    per: float
    available: float | None  # of the rate, now
    held_until: datetime | None
    tasks: int  # unfinished ones that name it


class Inspection(Struct, frozen=True):
    """All there is to know about one task."""

    task: Task
    explanation: Explanation
    attempts: list[Attempt]
    logs: list[LogEntry]
    steps: list[StepInfo]
    parents: list[Relative]  # up to 100, those in the way first
    dependents: list[Relative]  # up to 100 that have not completed
    limits: list[LimitInfo]


class ScheduleInfo(Struct, frozen=True):
    name: str
    task: str
    cron: str | None
    every: float | None
    tz: str
    upcoming: list[datetime]
    last_tick: datetime | None = None
    last_task: str | None = None
    skipped: int = 0  # ticks passed over, by catch_up or skip_if_running


class WorkerInfo(Struct, frozen=True):
    """What a worker last said about itself."""

    name: str
    host: str
    pid: int
    names: list[str]
    queues: list[str] | None
    concurrency: int
    processes: int
    running: int
    started_at: datetime
    seen_at: datetime
    schedules: dict[str, str] = {}  # name -> fingerprint of its definition
    starting: bool = False  # It claims nothing until its children and start-up hooks are ready.

    def serves(self, queue: str, name: str) -> bool:
        return name in self.names and (self.queues is None or queue in self.queues)
