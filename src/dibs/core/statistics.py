"""The statistics that dibs returns to its users. Each is a frozen snapshot."""

from __future__ import annotations

from datetime import datetime

from msgspec import Struct

from dibs.core.records import Status


class Durations(Struct, frozen=True):
    """How long tasks have waited and run, in seconds, over the life of the namespace."""

    mean_wait: float | None
    """The mean time from due to claimed, or None before the first claim."""
    mean_run: float | None
    """The mean time from claimed to completed, or None before the first completion."""
    total_wait: float
    """The sum of the times from due to claimed."""
    total_run: float
    """The sum of the times from claimed to completed."""
    run_buckets: list[tuple[float, int]]
    """A cumulative histogram: each bound, with the number of completed runs that took no longer."""


class Totals(Struct, frozen=True):
    """Counts of events over the life of the namespace. Deleting tasks does not lower them."""

    started: int = 0
    """How many times a task was claimed."""
    completed: int = 0
    """How many times a task completed."""
    retried: int = 0
    """How many attempts ended with a retry scheduled."""
    dead_letter: int = 0
    """How many times a task became a dead letter."""
    recovered: int = 0
    """How many times a task was taken back because its lease expired."""
    stale: int = 0
    """How many writes were refused because their token was not the current one."""


class Figures(Struct, frozen=True):
    """The statistics of a set of tasks: a whole namespace, a queue or a lane."""

    counts: dict[Status, int]
    """How many stored tasks have each status."""
    ready: int
    """How many tasks are due and not running, including those that a pause, a limit or a line holds back."""
    delayed: int
    """How many tasks are due later."""
    oldest_age: float | None
    """For how many seconds the oldest task at the front of a lane has been due, or None if none is."""
    totals: Totals
    """The running totals of claims, completions and failures."""
    durations: Durations
    """How long tasks have waited and run."""


class LaneFigures(Figures, frozen=True):
    """The statistics of one lane: the tasks that have one name on one queue."""

    queue: str
    """The lane's queue."""
    name: str
    """The name of the lane's tasks."""
    paused: bool
    """Whether any pause covers the lane."""


class Pause(Struct, frozen=True):
    """A pause that `Client.pause` has set."""

    queue: str | None
    """The queue that it covers, or None for every queue."""
    name: str | None
    """The task name that it covers, or None for every name."""


class Stats(Figures, frozen=True):
    """The statistics of a whole namespace, and of each queue and lane in it."""

    at: datetime
    """The store's time when they were read."""
    queues: dict[str, Figures]
    """The statistics of each queue, by its name."""
    lanes: list[LaneFigures]
    """The statistics of each lane, sorted by queue and then by name."""
    pauses: list[Pause]
    """The pauses that are in force."""
