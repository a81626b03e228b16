"""Recent rates, from how the store's running totals grew between samples."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from dibs import Stats

STEP = 3  # seconds to a bar
BARS = 60
_RECENT = 5 * STEP


class Rate(NamedTuple):
    """Attempts that ended, per second."""

    completed: float
    failed: float


class _Sample(NamedTuple):
    at: float
    totals: dict[str | None, tuple[int, int]]  # by queue; None is all of them


class Throughput:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=STEP * (BARS + 2))
        self._lock = threading.Lock()

    def record(self, stats: Stats) -> None:
        totals = {
            queue: (figures.totals.completed, figures.totals.retried + figures.totals.dead_letter)
            for queue, figures in [(None, stats), *stats.queues.items()]
        }
        sample = _Sample(stats.at.timestamp(), totals)
        with self._lock:
            gap = sample.at - self._samples[-1].at if self._samples else 1
            # After a long gap, or a clock set back, the old samples say nothing about now.
            if abs(gap) > STEP * BARS:
                self._samples.clear()
            if gap >= 1 or not self._samples:
                self._samples.append(sample)

    def now(self, queue: str | None = None) -> Rate | None:
        samples = self._copy()
        return _between(samples, queue, samples[-1].at - _RECENT, samples[-1].at) if samples else None

    def bars(self, queue: str | None = None) -> list[Rate | None]:
        """Return the chart's bars, oldest first, with None for a time before the first sample."""
        samples = self._copy()
        end = samples[-1].at // STEP * STEP if samples else 0
        return [_between(samples, queue, end - n * STEP, end - (n - 1) * STEP) for n in range(BARS, 0, -1)]

    def _copy(self) -> list[_Sample]:
        with self._lock:
            return list(self._samples)


def _between(samples: list[_Sample], queue: str | None, start: float, end: float) -> Rate | None:
    if len(samples) < 2 or end <= samples[0].at:
        return None
    start = max(start, samples[0].at)
    grown = zip(_totals_at(samples, queue, start), _totals_at(samples, queue, end), strict=True)
    return Rate(*(max(after - before, 0) / (end - start) for before, after in grown))


def _totals_at(samples: list[_Sample], queue: str | None, at: float) -> list[float]:
    index = max(bisect_left(samples, at, key=lambda sample: sample.at), 1)
    before, after = samples[index - 1], samples[index]
    share = (at - before.at) / (after.at - before.at)
    pairs = zip(before.totals.get(queue, (0, 0)), after.totals.get(queue, (0, 0)), strict=True)
    return [low + (high - low) * share for low, high in pairs]
