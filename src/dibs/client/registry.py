"""What workers and schedules have written down about themselves. Recovery depends on none of it."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from dibs.client.session import Link
from dibs.client.views import maybe_moment
from dibs.core import codec
from dibs.core.cron import Cursor
from dibs.core.model import ScheduleInfo, WorkerInfo
from dibs.core.records import DAY, Finding, Status
from dibs.core.validation import moment

WORKER, SCHEDULE = "worker", "schedule"
KEEP_CURSOR = 400 * DAY


def workers(link: Link) -> list[WorkerInfo]:
    found = []
    for cell in link.call(lambda store: store.cells(WORKER))[1]:
        try:
            found.append(replace(msgspec.json.decode(cell.value, type=WorkerInfo), seen_at=moment(cell.at)))
        except codec.UNREADABLE:
            continue
    return found


def read_cursor(data: bytes) -> Cursor | None:
    try:
        return msgspec.json.decode(data, type=Cursor)
    except codec.UNREADABLE:
        return None


def describe(name: str, cursor: Cursor, now: int, count: int) -> ScheduleInfo:
    times = cursor.times
    return ScheduleInfo(
        name=name,
        task=cursor.task,
        cron=times.cron,
        every=times.every and times.every / 1e6,
        tz=times.tz,
        upcoming=[moment(tick) for tick in times.upcoming(now, count)],
        last_tick=maybe_moment(cursor.last_tick),
        last_task=cursor.last_task,
        skipped=cursor.skipped,
    )


def schedules(link: Link, count: int) -> list[ScheduleInfo]:
    declared = {name for worker in workers(link) for name in worker.schedules}
    now, cells = link.call(lambda store: store.cells(SCHEDULE))
    cursors = {cell.name: read_cursor(cell.value) for cell in cells if cell.name in declared}
    return [describe(name, cursor, now, count) for name, cursor in cursors.items() if cursor]


def unserved(link: Link) -> list[Finding]:
    live = workers(link)
    findings = []
    for lane in link.call(lambda store: store.census()).lanes:
        waiting = sum(lane.counts.get(status, 0) for status in Status if not status.final)
        if waiting and not any(worker.serves(lane.queue, lane.name) for worker in live):
            message = (
                f"no live worker handles {lane.name!r} on the queue {lane.queue!r} ({waiting:,} unfinished)"
            )
            findings.append(Finding("warning", "workers", message))
    starting = sum(worker.starting for worker in live)
    count = f"{len(live)} live ({starting} still starting)" if starting else f"{len(live)} live"
    return findings or [Finding("ok", "workers", f"{count}, and every unfinished task has a handler")]
