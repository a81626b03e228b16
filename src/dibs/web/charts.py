"""The scales, ticks and totals of the charts of the stored history. charts.html draws them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dibs.client.admin import Activity

# For the length of a bucket: the seconds between ticks, and how a tick is written.
_TICKS = {60: (900, "%H:%M"), 900: (21_600, "%H:%M"), 3_600: (86_400, "%a")}
_UNITS = ((86_400, "days"), (3_600, "h"), (60, "min"), (1, "s"))
_EDGE = 4  # A label within this many percent of an edge would be cut off.


class Totals(NamedTuple):
    completed: int
    retried: int
    dead_letter: int
    mean_wait: float | None


def totals(spans: Sequence[Activity]) -> Totals:
    started = sum(span.started for span in spans)
    waited = sum((span.mean_wait or 0) * span.started for span in spans)
    return Totals(
        completed=sum(span.completed for span in spans),
        retried=sum(span.retried for span in spans),
        dead_letter=sum(span.dead_letter for span in spans),
        mean_wait=waited / started if started else None,
    )


class Chart(NamedTuple):
    bars: list[list[float]]  # for each bucket, the heights of its stacked parts, in percent
    labels: list[str]  # of the top, the middle and the bottom


def chart(buckets: Sequence[Activity], fields: Sequence[str]) -> Chart:
    """Return a chart that stacks these fields, which are either counts or the mean wait."""
    values = [[getattr(bucket, field) or 0 for field in fields] for bucket in buckets]
    peak = max(map(sum, values), default=0)
    size, unit = 1.0, ""
    if "mean_wait" in fields:
        size, unit = next(((size, unit) for size, unit in _UNITS if peak > size), (0.001, "ms"))
    half = _round_up(peak / size / 2)
    bars = [[round(value / size / half * 50, 1) for value in some] for some in values]
    return Chart(bars, [f"{2 * half:,} {unit}".strip(), f"{half:,} {unit}".strip(), "0"])


def _round_up(value: float) -> int:
    """Return the least round, whole number that is at least `value`."""
    if value <= 10:
        return max(math.ceil(value), 1)
    tenth: int = 10 ** (math.floor(math.log10(value)) - 1)
    return next(step * tenth for step in (10, 15, 20, 25, 30, 40, 50, 60, 80, 100) if step * tenth >= value)


def ticks(buckets: Sequence[Activity]) -> list[tuple[float, str]]:
    """Return the labels of the time axis, each with its place in percent."""
    every, form = _TICKS[int(buckets[0].seconds)]
    places = [(round(index / len(buckets) * 100, 2), bucket.start) for index, bucket in enumerate(buckets)]
    return [
        (place, at.strftime(form))
        for place, at in places
        if at.timestamp() % every == 0 and _EDGE <= place <= 100 - _EDGE
    ]
