"""Converting the store's records to the values that users see."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from itertools import accumulate

from msgspec.structs import replace

from dibs.core import codec, lines, token_bucket
from dibs.core.model import LimitBounds, LimitInfo, Progress, Task
from dibs.core.queries import Lane, QueueCounts
from dibs.core.records import (
    DEFAULT_MAX_ATTEMPTS,
    RUN_BUCKETS,
    SECOND,
    InsertParams,
    LimitState,
    Record,
    Rule,
    Status,
)
from dibs.core.statistics import Durations, Figures, LaneFigures, Pause, Stats, Totals
from dibs.core.task_spec import spec_or_default
from dibs.core.validation import moment


def maybe_moment(micros: int | None) -> datetime | None:
    return None if micros is None else moment(micros)


def task(record: Record) -> Task:
    progress, spec = codec.decode_or_none(record.progress), spec_or_default(record.spec)
    return Task(
        id=record.id,
        name=record.name,
        queue=record.queue,
        payload=codec.decode_or_none(record.payload),
        status=record.status,
        priority=record.priority,
        attempts=record.attempts,
        max_attempts=record.max_attempts or DEFAULT_MAX_ATTEMPTS,
        run_at=moment(record.run_at),
        created_at=moment(record.created_at),
        started_at=maybe_moment(record.started_at),
        finished_at=maybe_moment(record.finished_at),
        worker=record.worker,
        lease_expires_at=maybe_moment(record.wake_at if record.status is Status.RUNNING else None),
        after=record.after,
        result=codec.decode_or_none(record.result),
        error=codec.decode_error(record.error),
        progress=Progress(*progress) if isinstance(progress, list) and len(progress) == 2 else None,
        key=spec.key,
        unique=record.unique,
        fair=record.fair,
        order=record.order,
        debounce=record.debounce,
        spawned_by=record.spawned_by,
        root_id=spec.root or record.id,
        on_failure=record.on_failure.name if record.on_failure else None,
        tags=spec.tags,
        headers=dict(spec.headers),  # Tasks with no spec share one, which a caller must not change.
    )


def new_tasks(inserts: Iterable[InsertParams], records: Iterable[Record | None], now: int) -> list[Task]:
    """Return the tasks of an enqueue. Those that were stored as given are built here, and not read back."""
    created_at, waiting, queued, decode = moment(now), Status.WAITING, Status.QUEUED, codec.decode
    tasks = []
    for params, record in zip(inserts, records, strict=True):
        if record:
            tasks.append(task(record))
            continue
        due = lines.first_due(params, now)
        # The arguments are positional because this runs for every task of a bulk enqueue.
        new = Task(
            params.id,
            params.name,
            params.queue,
            decode(params.payload),
            waiting if params.after else queued,
            params.priority,
            0,
            params.max_attempts or DEFAULT_MAX_ATTEMPTS,
            created_at if due == now else moment(due),
            created_at,
        )
        if params.after or params.unique:
            new = replace(new, after=params.after, unique=params.unique)
        if params.fair or params.order or params.debounce:
            new = replace(new, fair=params.fair, order=params.order, debounce=params.debounce)
        if params.spec and (params.digest or params.labels or b'"headers"' in params.spec):
            spec = spec_or_default(params.spec)
            new = replace(
                new,
                key=spec.key,
                spawned_by=params.spawned_by,
                root_id=spec.root or params.id,
                tags=spec.tags,
                headers=dict(spec.headers),
            )
        if params.on_failure:
            new = replace(new, on_failure=params.on_failure.name)
        tasks.append(new)
    return tasks


def limit(limit_state: LimitState, now: int) -> LimitInfo:
    rule = limit_state.rule
    return LimitInfo(
        key=rule.key,
        concurrency=rule.concurrency or None,
        running=limit_state.used,
        rate=rule.rate or None,
        per=rule.per / SECOND,
        available=max(0.0, token_bucket.level(limit_state, now)) if rule.rate else None,
        held_until=moment(limit_state.held_until) if limit_state.held_until > now else None,
        tasks=limit_state.users,
        burst=rule.burst or None,
        override=_bounds(limit_state.override),
        declared=_bounds(limit_state.declared),
    )


def _bounds(rule: Rule | None) -> LimitBounds | None:
    if rule is None or not (rule.concurrency or rule.rate):
        return None
    return LimitBounds(rule.concurrency or None, rule.rate or None, rule.per / SECOND, rule.burst or None)


def stats(queue_counts: QueueCounts) -> Stats:
    by_queue: dict[str, list[Lane]] = {}
    lanes = []
    for lane in sorted(queue_counts.lanes, key=lambda lane: (lane.queue, lane.name)):
        by_queue.setdefault(lane.queue, []).append(lane)
        paused = any(
            queue in ("", lane.queue) and name in ("", lane.name) for queue, name in queue_counts.pauses
        )
        lanes.append(LaneFigures(*_figures([lane], queue_counts.now), lane.queue, lane.name, paused))
    return Stats(
        *_figures(queue_counts.lanes, queue_counts.now),
        at=moment(queue_counts.now),
        queues={queue: Figures(*_figures(some, queue_counts.now)) for queue, some in by_queue.items()},
        lanes=lanes,
        pauses=[Pause(queue or None, name or None) for queue, name in sorted(queue_counts.pauses)],
    )


def _figures(
    lanes: list[Lane], now: int
) -> tuple[dict[Status, int], int, int, float | None, Totals, Durations]:
    counts = {status: sum(lane.counts.get(status, 0) for lane in lanes) for status in Status}
    delayed = sum(lane.delayed for lane in lanes)
    oldest = min((lane.oldest for lane in lanes if lane.oldest is not None), default=None)
    tallies: Counter[str] = Counter()
    for lane in lanes:
        tallies.update(lane.tallies)
    totals = Totals(*(tallies[field] for field in Totals.__struct_fields__))
    waited, ran = tallies["wait_time"] / SECOND, tallies["run_time"] / SECOND
    within = accumulate(tallies[f"run_le_{index}"] for index in range(len(RUN_BUCKETS)))
    durations = Durations(
        mean_wait=waited / totals.started if totals.started else None,
        mean_run=ran / totals.completed if totals.completed else None,
        total_wait=waited,
        total_run=ran,
        run_buckets=[(bound / SECOND, n) for bound, n in zip(RUN_BUCKETS, within, strict=True)],
    )
    ready = counts[Status.QUEUED] + counts[Status.RETRY_SCHEDULED] - delayed
    return (
        counts,
        ready,
        delayed,
        None if oldest is None else max(0, now - oldest) / SECOND,
        totals,
        durations,
    )
