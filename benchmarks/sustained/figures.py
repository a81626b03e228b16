"""Turns the starts and samples of a run into its figures, and checks that the work was what it should be."""

import bisect
import math
import statistics
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from benchmarks.sustained import mix
from benchmarks.sustained.mix import ENQUEUED, STARTS, TASKS, Kind

# A figure has levelled off if the last third of a period is at most this many times the middle third.
STORAGE_GROWTH = 1.1  # by the largest sample
P99_GROWTH = 1.5  # by the median window

CPU = ("producers", "workers", "server")


class Sample(NamedTuple):
    """The state at the boundary of two windows."""

    at: float
    producers: float  # CPU seconds so far
    workers: float
    server: float
    storage: int  # bytes
    memory: int  # resident bytes of the workers
    retained: int  # finished tasks that the store still has


class Tally:
    """The starts of a run, sorted into the windows between its samples."""

    def __init__(self, records: Iterable[Sequence[float]], samples: list[Sample]) -> None:
        self._edges = edges = [sample.at for sample in samples]
        # Index 0 is the warm-up, and the last index is the time after the run.
        self.started = [0] * (len(edges) + 1)
        self.waits = [array("d") for _ in self.started]  # by when the task was due, so none is left out
        self.numbers = {kind: array("d") for kind in Kind}
        self.other_waits: dict[Kind, list[float]] = {Kind.RETRY: [], Kind.DEPENDENT: [], Kind.TICK: []}
        self._ticks: Counter[tuple[float, float]] = Counter()
        failed, retried = {}, {}
        for number, kind, due, at in records:
            self.numbers[kind].append(number)
            if kind in TASKS:
                self.started[bisect.bisect(edges, at)] += 1
            if kind in ENQUEUED:
                self.waits[bisect.bisect(edges, due)].append(at - due)
                if kind == Kind.FAILING:
                    failed[number] = at
            elif kind == Kind.RETRY:
                retried[number] = at
            elif kind != Kind.STEP and due >= edges[0]:
                self.other_waits[kind].append(at - due)
                if kind == Kind.TICK:
                    self._ticks[number, due] += 1
        self.other_waits[Kind.RETRY] = [
            at - failed[number] - mix.BACKOFF for number, at in retried.items() if number in failed
        ]

    def problems(self, part: str, sent: list[int], completed: int | None) -> list[str]:
        """How the run differs from `sent` arrivals of each kind, each of which ran just as it should."""
        found = []
        for arrival, count in zip(ENQUEUED, sent, strict=True):
            for kind, each in Counter(STARTS[arrival]).items():
                runs = Counter(self.numbers[kind])
                if len(runs) != count or set(runs.values()) - {each}:
                    seen = f"{runs.total():,} for {len(runs):,} arrivals"
                    found.append(f"{kind.name.lower()} starts: {seen}, not {count * each:,} for {count:,}")
        if completed is not None and completed != sum(self.started):
            found.append(f"the store completed {completed:,} of {sum(self.started):,} tasks")
        if part == "mix":
            # The schedules are deleted as the run ends, so the last ticks may not have fired.
            seconds = range(math.ceil(self._edges[0]), math.floor(self._edges[-1]) - 2)
            ticks = [
                (n, at) for at in seconds for n in range(at % mix.TICK_EVERY, mix.SCHEDULES, mix.TICK_EVERY)
            ]
            if wrong := sum(self._ticks[tick] != 1 for tick in ticks):
                found.append(f"{wrong:,} of {len(ticks):,} ticks did not run exactly once")
        return found


def percentiles(waits: Iterable[float]) -> dict[str, float | None]:
    """In milliseconds, by nearest rank."""
    ranked = sorted(waits)
    return {
        name: ranked[math.ceil(share * len(ranked)) - 1] * 1_000 if ranked else None
        for name, share in (("p50", 0.5), ("p99", 0.99), ("max", 1))
    }


def growth(windows: list[dict[str, Any]]) -> dict[str, float | None]:
    """The last third of these windows, as a multiple of the third before it."""
    third = len(windows) // 3
    middle, last = windows[-2 * third : -third], windows[-third:]
    if not third or any(window["p99"] is None for window in middle + last):
        return {"storage_growth": None, "p99_growth": None}
    return {
        f"{name}_growth": typical(w[name] for w in last) / typical(w[name] for w in middle)
        for name, typical in (("storage", max), ("p99", statistics.median))
    }


def period(tally: Tally, samples: list[Sample], first: int, end: int) -> dict[str, Any]:
    """The figures of the windows from `first` up to `end`. CPU is in microseconds for each task."""
    before, after = samples[first], samples[end]
    tasks = sum(tally.started[first + 1 : end + 1])
    cpu = {
        name: (getattr(after, name) - getattr(before, name)) / tasks * 1e6 if tasks else None for name in CPU
    }
    return {
        "from": before.at - samples[0].at,
        "to": after.at - samples[0].at,
        "throughput": tasks / (after.at - before.at),
        **percentiles(chain.from_iterable(tally.waits[first + 1 : end + 1])),
        **cpu,
        "storage": max(sample.storage for sample in samples[first + 1 : end + 1]),
        "memory": after.memory,
        "retained": after.retained,
    }


def of_run(tally: Tally, samples: list[Sample], held: tuple[int, int] | None) -> dict[str, Any]:
    """The figures of each window, and of the whole run or its periods around a long transaction."""
    count = len(samples) - 1
    windows = [period(tally, samples, n, n + 1) for n in range(count)]
    spans = {"before": (0, held[0]), "during": held, "after": (held[1], count)} if held else {"": (0, count)}
    return {
        "windows": windows,
        "periods": {
            name: period(tally, samples, first, end) | growth(windows[first:end])
            for name, (first, end) in spans.items()
            if first < end
        },
        "starts": {kind.name.lower(): len(numbers) for kind, numbers in tally.numbers.items()},
        "tasks": sum(tally.started),
        "other_waits": {kind.name.lower(): percentiles(waits) for kind, waits in tally.other_waits.items()},
        "samples": [sample._asdict() for sample in samples],
    }
