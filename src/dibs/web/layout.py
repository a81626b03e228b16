"""Where things go in the timelines and the graph. The templates turn these into SVG."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Generic, Literal, NamedTuple, TypeVar

from dibs import Client, Inspection, Relative, Status, StepInfo, Task
from dibs.client import admin

K = TypeVar("K")

_ATTEMPTS = 20
_DEPTH, _COLUMN = 2, 6  # generations drawn on each side, and tasks drawn in each
_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 164, 46, 52, 10


class Bar(NamedTuple):
    seconds: float | None  # None if it is only a wait
    # These are percentages of the timeline: where the wait before it began, and its two ends.
    waited: float
    start: float
    end: float


class Timeline(NamedTuple, Generic[K]):
    bars: dict[K, Bar]
    seconds: float


class _Period(NamedTuple):
    waited: datetime
    start: datetime | None
    end: datetime


def _timeline(periods: dict[K, _Period]) -> Timeline[K]:
    if not periods:
        return Timeline({}, 0)
    first = min(at for period in periods.values() for at in period if at)
    length = max(1e-6, *((period.end - first).total_seconds() for period in periods.values()))

    def place(at: datetime) -> float:
        return round(min((at - first).total_seconds() / length, 1) * 100, 2)

    def bar(period: _Period) -> Bar:
        start = min(place(period.start or period.end), 99)
        seconds = (period.end - period.start).total_seconds() if period.start else None
        end = max(place(period.end), start + 1)  # wide enough to see
        return Bar(seconds, min(place(period.waited), start), start, end)

    return Timeline({key: bar(period) for key, period in periods.items()}, length)


def attempt_timeline(seen: Inspection, now: datetime) -> Timeline[int]:
    """Return the bars of the latest attempts, by their index among the task's attempts."""
    latest = list(enumerate(seen.attempts))[-_ATTEMPTS:]
    periods, waited = {}, latest[0][1].started_at if seen.attempts[_ATTEMPTS:] else seen.task.created_at
    for index, attempt in latest:
        periods[index] = _Period(waited, attempt.started_at, attempt.ended_at or now)
        waited = periods[index].end
    return _timeline(periods)


def step_timeline(steps: Sequence[StepInfo]) -> Timeline[str]:
    """Return the bars by cursor. A wait has no start of its own, so it is drawn from the step before it."""
    return _timeline(
        {
            step.cursor: _Period(step.started_at or before.at, step.started_at, step.at)
            for before, step in pairwise([*steps[:1], *steps])
        }
    )


def task_timeline(tasks: Iterable[Task], now: datetime) -> Timeline[str]:
    """Return the bars by id. Only a task that is running or has ended has an attempt to draw."""
    periods = {}
    for task in tasks:
        has_attempt = task.status.final or task.status is Status.RUNNING
        ended_at = task.finished_at if task.status.final else None
        periods[task.id] = _Period(task.created_at, task.started_at if has_attempt else None, ended_at or now)
    return _timeline(periods)


class Box(NamedTuple):
    task: Relative | None  # None stands for those left out
    x: float
    y: float


class Graph(NamedTuple):
    boxes: list[Box]
    curves: list[str]
    width: float
    height: float
    box_width: float = _WIDTH
    box_height: float = _HEIGHT


def graph(client: Client, seen: Inspection) -> Graph | None:
    """Lay out the task between its nearest relatives, with a bounded number of reads."""
    if not seen.parents and not seen.dependents:
        return None
    me = Relative(seen.task.id, seen.task.name, seen.task.status)
    drawn = {me.id}
    before, upward = _generations(client, seen, "parents", drawn)
    after, downward = _generations(client, seen, "dependents", drawn)
    columns: list[list[Relative | None]] = [*reversed(before), [me], *after]
    tallest, pitch = max(map(len, columns)), _HEIGHT + _GAP_Y
    boxes = [
        Box(task, across * (_WIDTH + _GAP_X), (down + (tallest - len(column)) / 2) * pitch)
        for across, column in enumerate(columns)
        for down, task in enumerate(column)
    ]
    by_id = {box.task.id: box for box in boxes if box.task}
    edges = [*((far, near) for near, far in upward), *downward]
    curves = [_curve(by_id[source], by_id[target]) for source, target in edges]
    return Graph(boxes, curves, len(columns) * (_WIDTH + _GAP_X) - _GAP_X, tallest * pitch - _GAP_Y)


def _generations(
    client: Client, seen: Inspection, side: Literal["parents", "dependents"], drawn: set[str]
) -> tuple[list[list[Relative | None]], list[tuple[str, str]]]:
    """Return the columns on one side, nearest first, and the edges as (nearer id, farther id)."""
    columns: list[list[Relative | None]] = []
    edges = []
    known: dict[str, list[Relative]] = {seen.task.id: getattr(seen, side)}
    for depth in range(1, _DEPTH + 1):
        new = list(
            {
                relative.id: relative
                for some in known.values()
                for relative in some
                if relative.id not in drawn
            }.values()
        )
        if not new:
            break
        chosen = {relative.id: relative for relative in new[:_COLUMN]}
        drawn.update(chosen)
        columns.append([*chosen.values(), *[None] * (len(new) > _COLUMN)])
        edges += [
            (near, relative.id) for near, some in known.items() for relative in some if relative.id in chosen
        ]
        known = {task_id: admin.relatives(client, task_id, side) for task_id in chosen if depth < _DEPTH}
    return columns, edges


def _curve(source: Box, target: Box) -> str:
    x1, y1, x2, y2 = source.x + _WIDTH, source.y + _HEIGHT / 2, target.x, target.y + _HEIGHT / 2
    bend = (x1 + x2) / 2
    return f"M{x1} {y1}C{bend} {y1} {bend} {y2} {x2 - 7} {y2}H{x2 - 1}m-5 -4l5 4l-5 4"
