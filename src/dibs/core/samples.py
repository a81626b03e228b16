"""The stored history of a namespace's statistics, and how a sample of the running totals is added to it.

It is one value of a bounded size. For the namespace and for some of its queues, it has the totals at the last
sample, and how much they grew in each recent bucket of time.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from dibs.core import codec
from dibs.core.queries import QueueCounts
from dibs.core.records import DAY, SECOND, Status

INTERVAL = 60 * SECOND  # between samples
MAX_QUEUES = 50
MAX_GAPS = 50
# If two samples are further apart than this, then no worker was running.
LONGEST_INTERVAL = 90 * SECOND
# For each period: the length of a bucket, and how many there are.
PERIODS = {"hour": (INTERVAL, 60), "day": (15 * INTERVAL, 96), "week": (60 * INTERVAL, 168)}


class Counts(NamedTuple):
    """Running totals, or how much they grew. All but `observed` are named as in `Lane.tallies`."""

    observed: int = 0  # how much time the figures cover
    started: int = 0
    completed: int = 0
    retried: int = 0
    dead_letter: int = 0
    wait_time: int = 0
    run_time: int = 0

    def plus(self, other: Counts) -> Counts:
        return Counts(*map(sum, zip(self, other, strict=True)))

    def since(self, earlier: Counts) -> Counts:
        # Totals fall only if the store has lost writes.
        return Counts(*(max(mine - theirs, 0) for mine, theirs in zip(self, earlier, strict=True)))


NOTHING = Counts()


class Series(Struct):
    """The history of a namespace or of a queue. A queue has nothing for the times at which it was idle."""

    totals: Counts = NOTHING
    since: int = 0  # Nothing is known of the time before this.
    active_at: int = 0  # the last sample by which it had grown
    buckets: dict[str, dict[int, Counts]] = {}  # by period, and then by start
    gaps: dict[int, Counts] = {}  # by start; `observed` is the length

    def add(self, start: int, end: int, grown: Counts) -> None:
        """Spread the growth evenly over the buckets from `start` to `end`, keeping its sum exact."""
        for period, (width, count) in PERIODS.items():
            buckets, placed = self.buckets.setdefault(period, {}), NOTHING
            for bucket in range(max(start // width, end // width - count) * width, end + 1, width):
                stop = min(bucket + width, end)
                # A bucket gets the nearest whole share of all up to its end, less what earlier ones got.
                share = grown if stop == end else _scaled(grown, stop - start, end - start)
                if share != placed:
                    buckets[bucket] = buckets.get(bucket, NOTHING).plus(share.since(placed))
                placed = share
            _keep_latest(buckets, count)


class History(Struct):
    at: int  # of the last sample
    namespace: Series
    queues: dict[str, Series] = {}
    has_every_queue: bool = True

    def add(self, counts: QueueCounts, at_one_instant: bool = False) -> None:
        """Add a sample. With `at_one_instant`, all that has happened since the last one happened just now."""
        now, totals = counts.now, _totals_by_queue(counts)
        if now < self.at - INTERVAL:
            self._forget_after(now)
        start = min(self.at, now)
        is_gap = now - start > LONGEST_INTERVAL and not at_one_instant
        if self.has_every_queue:  # So any other queue is new, and has grown from nothing.
            self.queues |= {queue: Series() for queue in totals.keys() - self.queues.keys()}
        for series, total in self._with_totals(totals):
            grown, series.totals = total.since(series.totals), total
            if grown != NOTHING:
                series.active_at = now
            elif series is not self.namespace:
                continue
            if is_gap:
                series.gaps[start] = grown._replace(observed=now - start)
                _keep_latest(series.gaps, MAX_GAPS)
            else:
                series.add(now if at_one_instant else start, now, grown)
        if not is_gap:
            self.namespace.add(start, now, Counts(observed=now - start))
        self.at = now
        self._choose_queues(counts, totals)

    def rebase(self, counts: QueueCounts) -> None:
        """Count growth from these totals on, as when the history has moved to another namespace."""
        totals = _totals_by_queue(counts)
        for series, total in self._with_totals(totals):
            series.totals = total
        self._choose_queues(counts, totals)

    def _with_totals(self, totals: dict[str, Counts]) -> Iterable[tuple[Series, Counts]]:
        yield self.namespace, Counts(*map(sum, zip(*totals.values(), strict=True)))
        yield from ((series, totals.get(queue, NOTHING)) for queue, series in self.queues.items())

    def _choose_queues(self, counts: QueueCounts, totals: dict[str, Counts]) -> None:
        """Keep the queues that were active in the last day, and fill up with those most likely to be next."""
        unfinished = {
            lane.queue for lane in counts.lanes if any(lane.counts.get(s) for s in Status if not s.final)
        }

        def rank(queue: str) -> tuple[object, ...]:
            series = self.queues.get(queue)
            active_at = series.active_at if series else 0
            is_active = active_at > counts.now - DAY
            started = totals.get(queue, NOTHING).started
            return is_active, queue in unfinished, active_at, started, queue

        names = totals.keys() | self.queues.keys()
        self.has_every_queue = len(names) <= MAX_QUEUES
        self.queues = {
            queue: self.queues.get(queue) or Series(totals[queue], since=counts.now)
            for queue in sorted(sorted(names, key=rank)[-MAX_QUEUES:])
        }

    def _forget_after(self, now: int) -> None:
        """The clock has stepped back, so these buckets' times are going to come again."""
        for series in (self.namespace, *self.queues.values()):
            for period, buckets in series.buckets.items():
                series.buckets[period] = {start: grown for start, grown in buckets.items() if start <= now}
            series.gaps = {start: gap for start, gap in series.gaps.items() if start + gap.observed <= now}
            series.since = min(series.since, now)


def begin(counts: QueueCounts) -> History:
    """Return a history whose first sample this is."""
    history = History(counts.now, Series())
    history.rebase(counts)
    for series in history.queues.values():
        series.since = 0  # The namespace has no earlier figures either.
    return history


def read(data: bytes) -> History | None:
    """Decode a history, or return None if it is damaged."""
    try:
        return msgspec.json.decode(data, type=History)
    except codec.UNREADABLE:
        return None


def _totals_by_queue(counts: QueueCounts) -> dict[str, Counts]:
    totals: dict[str, Counts] = {}
    for lane in counts.lanes:
        total = Counts(*(lane.tallies.get(field, 0) for field in Counts._fields))
        totals[lane.queue] = totals.get(lane.queue, NOTHING).plus(total)
    return totals


def _scaled(counts: Counts, part: int, whole: int) -> Counts:
    return Counts(*((2 * value * part + whole) // (2 * whole) for value in counts))


def _keep_latest(by_start: dict[int, Counts], count: int) -> None:
    # This goes by number and not by age, so that a clock that is far ahead for a moment erases little.
    for start in sorted(by_start)[:-count]:
        del by_start[start]
