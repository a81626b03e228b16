"""Reading and writing the stored history of the statistics. `core/samples.py` has its form."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from dibs.client import key_values
from dibs.client.session import StoreSession
from dibs.core import samples
from dibs.core.key_values import KeyValueWrite
from dibs.core.queries import QueueCounts
from dibs.core.records import SECOND
from dibs.core.samples import INTERVAL, MAX_QUEUES, NOTHING, PERIODS, Counts, History, Series
from dibs.core.validation import moment
from dibs.errors import InvalidTask, shown

KIND, NAME = "stats_history", "all"

Period = Literal["hour", "day", "week"]
"""How far back a history goes: in buckets of a minute, of 15 minutes and of an hour."""


class Activity(Struct, frozen=True):
    """What happened in one span of time."""

    start: datetime
    """When the span began."""
    seconds: float
    """Its length."""
    observed: float
    """How many of those seconds the counts cover. Divide by this for a rate. With 0, nothing is known."""
    started: int
    """How many times a task was claimed."""
    completed: int
    """How many times a task completed."""
    retried: int
    """How many attempts ended with a retry scheduled."""
    dead_letter: int
    """How many times a task became a dead letter."""
    mean_wait: float | None
    """The mean seconds from due to claimed, or None if no task was claimed."""
    mean_run: float | None
    """The mean seconds from claimed to completed, or None if no task completed."""


class ActivitySeries(Struct, frozen=True):
    """The activity of a namespace or of one queue, over a period."""

    buckets: list[Activity]
    """Spans of equal length, oldest first. The last is still going on."""
    gaps: list[Activity]
    """The latest spans in which no worker took samples. What happened in them is here, and in no bucket."""


class StatsHistory(ActivitySeries, frozen=True):
    """The activity of a whole namespace over a period, and that of its queues."""

    at: datetime
    """The store's time when it was read."""
    queues: dict[str, ActivitySeries]
    """The activity of up to 50 queues, by name."""
    has_every_queue: bool
    """False if the namespace has more queues. Their tasks still count in its own figures."""

    def of_queue(self, queue: str) -> ActivitySeries:
        """Return the activity of one queue. Raises `InvalidTask`, with the reason, if it is not kept."""
        if queue not in self.queues:
            reason = (
                "it has never had a task" if self.has_every_queue else f"only {MAX_QUEUES} queues have one"
            )
            raise InvalidTask(
                f"queue: {shown(queue)} has no history, since {reason}; try {shown([*self.queues])}"
            )
        return self.queues[queue]


def as_write(history: History, expect: int) -> KeyValueWrite:
    """Return the write that stores a history, due for its next sample as the next minute begins."""
    due_at = (history.at // INTERVAL + 1) * INTERVAL
    return key_values.change(KIND, NAME, msgspec.json.encode(history), expect=expect, due_at=due_at)


def stored(session: StoreSession) -> History | None:
    _, entry = session.call(lambda store: key_values.get(store, KIND, NAME))
    return samples.read(entry.value) if entry else None


def exported(session: StoreSession) -> bytes | None:
    """Return the history without the running totals, which an export leaves out."""
    history = stored(session)
    if history is None:
        return None
    has_every_queue = history.has_every_queue
    history.rebase(QueueCounts(history.at, [], [], 0))
    history.has_every_queue = has_every_queue
    return msgspec.json.encode(history)


def load(session: StoreSession, data: bytes) -> None:
    """Store an exported history, unless the namespace has one of its own."""
    if history := samples.read(data):
        history.rebase(session.call(lambda store: store.queue_counts()))
        key_values.send(session, [as_write(history, 0)])


def read_history(session: StoreSession, period: str) -> StatsHistory:
    if not isinstance(period, str) or period not in PERIODS:
        raise InvalidTask(f"period: expected one of {', '.join(PERIODS)}, got {shown(period)}")
    history = stored(session)
    counts = session.call(lambda store: store.queue_counts())
    # A sample that is not stored brings the figures up to this instant.
    history = history or samples.begin(counts)
    history.add(counts)
    whole = _series(history, history.namespace, period)
    return StatsHistory(
        whole.buckets,
        whole.gaps,
        at=moment(history.at),
        queues={queue: _series(history, series, period) for queue, series in history.queues.items()},
        has_every_queue=history.has_every_queue,
    )


def _series(history: History, series: Series, period: str) -> ActivitySeries:
    width, count = PERIODS[period]
    first = (history.at // width - count + 1) * width
    coverage, own = history.namespace.buckets.get(period, {}), series.buckets.get(period, {})
    buckets = []
    for start in range(first, history.at + 1, width):
        # A step back of the clock can cover the same time twice.
        observed = min(coverage.get(start, NOTHING).observed, start + width - max(start, series.since))
        buckets.append(_activity(start, width, max(observed, 0), own.get(start, NOTHING)))
    gaps = [
        _activity(
            start, gap.observed, gap.observed * (start >= series.since), series.gaps.get(start, NOTHING)
        )
        for start, gap in sorted(history.namespace.gaps.items())
        if start + gap.observed > first
    ]
    return ActivitySeries(buckets, gaps)


def _activity(start: int, length: int, observed: int, counts: Counts) -> Activity:
    return Activity(
        start=moment(start),
        seconds=length / SECOND,
        observed=observed / SECOND,
        started=counts.started,
        completed=counts.completed,
        retried=counts.retried,
        dead_letter=counts.dead_letter,
        mean_wait=counts.wait_time / counts.started / SECOND if counts.started else None,
        mean_run=counts.run_time / counts.completed / SECOND if counts.completed else None,
    )
