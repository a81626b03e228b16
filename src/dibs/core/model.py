"""The values that dibs returns to its users. Each is a frozen snapshot, and every datetime is in UTC."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr

from dibs.core.records import Status


class TaskError(Struct, frozen=True):
    """Why an attempt, or a task, ended without a result."""

    type: str
    """The name of the exception's class, or a cause such as "Cancelled" or "LeaseExpired"."""
    message: str
    """The exception's message. One over 4,000 characters is cut in the middle."""
    traceback: str | None = None
    """The formatted traceback, if an exception was raised."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Failure(Struct, frozen=True):
    """A task as it was when it became a dead letter. Its `on_failure` handler gets this as `failure`."""

    task_id: str
    """The id of the task."""
    name: str
    """The name of its handler."""
    payload: Any
    """Its keyword arguments as JSON values."""
    error: TaskError
    """Why its last attempt ended."""


class Progress(NamedTuple):
    """What a handler last reported through `Context.progress`."""

    done: float
    """How much is done, in the handler's own unit."""
    total: float | None
    """How much there is in all, if the handler said."""


class Task(Struct, frozen=True):
    """A stored task, as it was when it was read. It never holds the token of a claim."""

    id: str
    """The task's id, which is unique in its namespace."""
    name: str
    """The name of the handler that runs it."""
    queue: str
    """The queue that it is on."""
    payload: Any
    """The handler's keyword arguments as JSON values, or None if what is stored cannot be read."""
    status: Status
    """Where it is in its life."""
    priority: int
    """Among the tasks that are due, a higher priority runs first."""
    attempts: int
    """How many attempts it has used, including one that is running."""
    max_attempts: int
    """How many attempts it may use before it becomes a dead letter."""
    run_at: datetime
    """When it is due, or last became due."""
    created_at: datetime
    """When it was enqueued."""
    started_at: datetime | None = None
    """When it was last claimed."""
    finished_at: datetime | None = None
    """When it reached a final status."""
    worker: str | None = None
    """The name of the worker that last claimed it."""
    lease_expires_at: datetime | None = None
    """When its lease ends unless it is renewed. This is None unless it is running."""
    after: tuple[str, ...] = ()
    """The ids of the tasks that it runs after."""
    result: Any = None
    """The handler's result as JSON values, once it has completed."""
    error: TaskError | None = None
    """Why it, or its latest failed attempt, ended without a result."""
    progress: Progress | None = None
    """What its handler last reported through `Context.progress`."""
    key: str | None = None
    """The `key` option that it was enqueued with."""
    unique: str | None = None
    """The `unique` option that it was enqueued with."""
    fair: str | None = None
    """Its fair key, filled in or inherited."""
    order: str | None = None
    """Its order key, filled in."""
    debounce: str | None = None
    """Its debounce key, filled in."""
    spawned_by: str | None = None
    """The id of the task whose handler enqueued it, if one did."""
    root_id: str = ""
    """The id of the task at the top of its run, which is its own id if no handler enqueued it."""
    on_failure: str | None = None
    """The name of the handler that it was told to enqueue if it becomes a dead letter."""
    tags: tuple[str, ...] = ()
    """Its tags: those that it inherited, and then its own, filled in."""
    headers: dict[str, str] = {}
    """Its headers, with those that it inherited and those that enqueue hooks set."""

    def __post_init__(self) -> None:
        if not self.root_id:
            force_setattr(self, "root_id", self.id)


class Claim(Struct, frozen=True):
    """The right to run a task until its lease ends."""

    task: Task
    """The claimed task. Any `.output` in its payload has been replaced by that parent's result."""
    token: str
    """The secret that `renew`, `complete`, `fail` and `release` require."""
    fence: int
    """A number that grows with every claim in the namespace, so another system can refuse a lower one."""
    expires_at: datetime
    """When the lease ends unless it is renewed."""

    def __repr__(self) -> str:
        return f"Claim(task={self.task.id!r}, fence={self.fence}, expires_at={self.expires_at})"


class Page(Struct, frozen=True):
    """One page of `Client.list`. Iterating over it gives its tasks."""

    items: list[Task]
    """The tasks, newest first."""
    cursor: str | None
    """What to pass as `cursor` to get the next page, or None if this is the last."""

    def __iter__(self) -> Iterator[Task]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


class LogEntry(Struct, frozen=True):
    """One line of a task's history: an event, or a line that its handler wrote."""

    at: datetime
    """When it happened."""
    level: str
    """One of "debug", "info", "warning", "error" and "critical"."""
    message: str
    """The text of the line."""
    data: dict[str, Any] = {}
    """The keyword arguments of the `log` call, or the details of the event."""
    event: str | None = None
    """What happened, such as "claimed" or "failed". This is None for a line written by `log`."""


class Explanation(Struct, frozen=True):
    """What a task is doing, or why it is not running."""

    reason: str
    """A word for programs: a final status, or one of "running", "lease_expired", "forking", "signal",
    "channel", "select", "parents", "backoff", "sleeping", "delayed", "debounce", "order", "paused",
    "stopping", "limit", "no_worker", "worker_starting", "ahead" and "ready".
    """
    message: str
    """The same for people, with the remedy if there is one."""
    blocker: str | None = None
    """The id of the task that it waits behind, if they share an order key or a debounce key."""

    def __str__(self) -> str:
        return self.message


class Attempt(Struct, frozen=True):
    """One claim of a task, and how it ended."""

    number: int
    """The attempt's number, from 1. It repeats after a claim that used no attempt, and after a replay."""
    worker: str
    """The name of the worker that made the claim."""
    started_at: datetime
    """When the task was claimed."""
    ended_at: datetime | None
    """When the claim ended, or None while it is running."""
    outcome: str
    """One of "running", "completed", "failed", "crashed", "lost", "released", "suspended", "continued" and
    "cancelled".
    """
    error: TaskError | None = None
    """Why it ended without a result, if a reason was recorded."""


class StepInfo(Struct, frozen=True):
    """A stored step, signal or wait of a task."""

    name: str
    """The name that the handler, or the sender of the signal, gave it."""
    kind: str
    """One of "step", "signal", "sleep", "read", "select", "gather" (if it has a timeout), "wait" (a `receive`
    with a timeout began), "timeout" (that timeout passed), "trying" (a step is between its tries) and
    "failed" (a step or wait raised, or was cancelled).
    """
    at: datetime
    """When it was stored."""
    value: Any
    """The stored JSON value. For "failed", this is a dict of the exception's `type` and `message`."""
    started_at: datetime | None = None
    """When the first try of its function began. This is None for a signal or a wait."""
    duration: float | None = None
    """The seconds from then until it was stored."""
    tries: int = 1
    """How many times its function was tried."""
    error: TaskError | None = None
    """The error of its latest try that failed."""
    cursor: str = ""
    """What to pass as `after` to `Client.steps` to get the steps that follow it."""


class StepPage(Struct, frozen=True):
    """One page of `Client.steps`. Iterating over it, or indexing it, gives its steps."""

    items: list[StepInfo]
    """The steps, in the order that they ended."""
    cursor: str | None
    """What to pass as `after` to get the next page, or None if this is the last."""

    def __iter__(self) -> Iterator[StepInfo]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> StepInfo:
        return self.items[index]


class Relative(Struct, frozen=True):
    """A parent or a dependent of a task."""

    id: str
    """That task's id."""
    name: str
    """The name of its handler."""
    status: Status
    """Its status."""


class LimitBounds(Struct, frozen=True):
    """The bounds of a limit, as an operator set them or as the code declares them."""

    concurrency: int | None
    """How many tasks may run at once, or None if this is not given."""
    rate: float | None
    """The cost that may start in each period, or None if this is not given."""
    per: float
    """The length of that period, in seconds."""
    burst: float | None
    """The cost that may start at once, or None if there is no rate."""


class LimitInfo(Struct, frozen=True):
    """The state of a `Limit` that is in use."""

    key: str
    """The limit's key, with any arguments filled in."""
    concurrency: int | None
    """How many tasks may run at once, or None for any number."""
    running: int
    """How many tasks hold one of its slots."""
    rate: float | None
    """The cost that may start in each period, or None if there is no rate."""
    per: float
    """The length of that period, in seconds."""
    available: float | None
    """The cost that the rate would allow to start now, or None if there is no rate."""
    held_until: datetime | None
    """When a hold from `Snooze(hold=...)` ends, or None if there is no hold."""
    tasks: int
    """How many unfinished tasks have this limit."""
    burst: float | None = None
    """The cost that may start at once, or None if there is no rate."""
    override: LimitBounds | None = None
    """What `Client.set_limit` has set, or None. The fields above are the bounds that are in force."""
    declared: LimitBounds | None = None
    """While there is an override, what the code declares. This is None until a task has named the limit."""


class ShareInfo(Struct, frozen=True):
    """The weight that `Client.set_share` has given a fair key."""

    key: str
    """The fair key, with any arguments filled in."""
    weight: float
    """How many starts it gets in each round. A key with no share gets 1."""


class TenantInfo(Struct, frozen=True):
    """The tasks of one fair key that are ready, and wait only for a worker, a limit or a pause."""

    key: str | None
    """The fair key, or None for the tasks that have none."""
    ready: int
    """How many there are."""
    capped: bool
    """Whether there may be more, since a store counts only up to 1,000 for each queue, name and limit."""
    waited: float
    """The longest that one which is next in its queue and name has been due, in seconds."""
    names: list[str]
    """The names of their handlers, sorted."""
    limits: list[str]
    """The keys of the limits that have refused them, sorted."""


class TenantPage(Struct, frozen=True):
    """One page of `Client.tenants`. Iterating over it gives its items."""

    items: list[TenantInfo]
    """The fair keys, starting with the one that has waited longest."""
    cursor: str | None
    """What to pass as `cursor` to get the next page, or None if this is the last."""

    def __iter__(self) -> Iterator[TenantInfo]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


class Inspection(Struct, frozen=True):
    """Everything that is stored about one task."""

    task: Task
    """The task itself."""
    explanation: Explanation
    """What it is doing, or why it is not running."""
    attempts: list[Attempt]
    """Its claims, oldest first."""
    logs: list[LogEntry]
    """Its history, oldest first."""
    steps: list[StepInfo]
    """Its stored steps, signals and waits, oldest first."""
    parents: list[Relative]
    """Up to 100 of the tasks that it waits for: failed ones first, then unfinished, then completed."""
    dependents: list[Relative]
    """Up to 100 of the tasks that wait for it and have not completed."""
    limits: list[LimitInfo]
    """The state of each of its limits."""


class ScheduleInfo(Struct, frozen=True):
    """A schedule, whether it is stored or declared in code."""

    name: str
    """The schedule's name."""
    task: str
    """The name of the handler that it enqueues."""
    cron: str | None
    """Its cron expression, or None if it has an interval."""
    every: float | None
    """Its interval in seconds, or None if it has a cron expression."""
    tz: str
    """The time zone that `cron` is read in."""
    upcoming: list[datetime]
    """The times of its next ticks. There are none while it is paused."""
    last_tick: datetime | None = None
    """The latest tick that enqueued a task."""
    last_task: str | None = None
    """The id of the latest task that a tick stored. With `unique` or `debounce`, a tick may store none."""
    skipped: int = 0
    """How many ticks enqueued nothing, because of `catch_up` or `skip_if_running`."""
    stored: bool = False
    """Whether `Client.put_schedule` made it. Otherwise it is declared in code."""
    paused: bool = False
    """Whether `Client.pause_schedule` has stopped it."""
    payload: Any = None
    """The arguments of its tasks, as JSON values."""
    queue: str = "default"
    """The queue of its tasks."""
    catch_up: int = 1
    """How many of the latest missed ticks run after an outage."""
    skip_if_running: bool = False
    """Whether a tick is skipped while the previous task is unfinished."""
    error: str | None = None
    """Why it cannot fire, if that is so. Workers keep trying."""


class WorkerInfo(Struct, frozen=True):
    """What a live worker last announced about itself."""

    name: str
    """The worker's name, which `Task.worker` shows."""
    host: str
    """The name of its machine."""
    pid: int
    """The id of its main process."""
    names: list[str]
    """The names of the handlers that it runs."""
    queues: list[str] | None
    """The queues that it serves, or None for all."""
    concurrency: int
    """How many tasks it may run at once, over all of its processes."""
    processes: int
    """How many child processes it runs handlers in, or 0 if it runs them itself."""
    running: int
    """How many tasks it held."""
    started_at: datetime
    """When it started."""
    seen_at: datetime
    """When it made this announcement."""
    schedules: dict[str, str] = {}
    """The schedules that it declares: each name, with a digest of the definition."""
    starting: bool = False
    """Whether it is still waiting for its processes and startup hooks, and so claims nothing yet."""

    def serves(self, queue: str, name: str) -> bool:
        """Return whether this worker claims tasks of this name from this queue."""
        return name in self.names and (self.queues is None or queue in self.queues)
