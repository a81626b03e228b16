"""Firing schedules. Every worker that declares one tries, and the stored cursor lets one succeed."""

from __future__ import annotations

import logging
import math

import msgspec
from msgspec.structs import replace

from dibs.app.app import App
from dibs.app.schedules import Schedule
from dibs.client import registry
from dibs.core.cron import Cursor
from dibs.core.records import SECOND, InsertParams, KeyValue
from dibs.errors import DibsError, StoreUnavailable

log = logging.getLogger("dibs.worker")

_ON_TIME = 60 * SECOND  # With catch_up=0, a tick that is later than this is skipped.
_CLOCK_SLACK = SECOND
_MAX_SKIPPED = 1_000  # The most skipped ticks that are counted at once.


class Scheduler:
    def __init__(self, app: App) -> None:
        self._session = app._session
        self._schedules = app._schedules
        self._registered: set[str] = set()

    def fire(self) -> float:
        """Enqueue the ticks that are due. Returns the seconds until the next."""
        if not self._schedules:
            return math.inf
        now, entries = self._session.store.key_values(registry.SCHEDULE)
        found = {entry.name: entry for entry in entries}
        soonest = math.inf
        for schedule in list(self._schedules.values()):
            try:
                self._advance(schedule, found.get(schedule.name), now)
            except StoreUnavailable:
                raise
            except DibsError as error:
                log.error("the schedule %r could not be fired: %s", schedule.name, error)
            for tick in schedule.times.upcoming(now, 1):
                soonest = min(soonest, (tick - now) / SECOND)
        return soonest

    def _advance(self, schedule: Schedule, entry: KeyValue | None, now: int) -> None:
        cursor = registry.read_cursor(entry.value) if entry else None
        version = entry.version if entry else 0
        if cursor is None or cursor.fingerprint != schedule.fingerprint:
            if cursor and schedule.name in self._registered and self._is_declared(schedule.name, cursor):
                return  # A worker that started later has another definition.
            mine = Cursor(schedule.fingerprint, schedule.handler.name, schedule.times, now)
            if cursor:
                # A changed timetable does not catch up. The last task is kept, as it may still be running.
                position = cursor.position if cursor.times == mine.times else now
                mine = replace(mine, position=position, skipped=cursor.skipped)
                mine = replace(mine, fired=cursor.fired if cursor.times == mine.times else ())
                mine = replace(mine, last_tick=cursor.last_tick, last_task=cursor.last_task)
            if not self._write(schedule, mine, version, []):
                return
            cursor, version = mine, version + 1
        self._registered.add(schedule.name)
        if cursor.last_tick is not None and not cursor.fired:
            # Nothing says when it began, so every tick up to the last may have fired.
            cursor = replace(cursor, fired=((0, cursor.last_tick),))
        # Another worker may have written the cursor just after `now` was read.
        if cursor.position > now + _CLOCK_SLACK:
            if self._write(schedule, replace(cursor, position=now), version, []):
                log.warning(
                    "the store's clock has stepped back; %r repeats no tick that it has fired", schedule.name
                )
            return
        due = schedule.times.latest(cursor.position, now, schedule.catch_up + _MAX_SKIPPED)
        due = [tick for tick in due if not cursor.has_fired(tick)]
        if not due:
            return
        ticks = due[: schedule.catch_up] or [tick for tick in due[:1] if now - tick <= _ON_TIME]
        if schedule.skip_if_running:
            ticks = [] if self._is_unfinished(cursor.last_task) else ticks[:1]
        inserts = [schedule.params(tick) for tick in reversed(ticks)]
        cursor = replace(cursor, position=due[0], skipped=cursor.skipped + len(due) - len(ticks))
        if inserts:
            cursor = replace(cursor, last_tick=ticks[0], last_task=inserts[-1].id)
            cursor = replace(cursor, fired=cursor.fired_with(ticks[-1], ticks[0]))
        if self._write(schedule, cursor, version, inserts) and len(due) > len(ticks):
            log.warning("the schedule %r skipped %d ticks", schedule.name, len(due) - len(ticks))

    def _write(self, schedule: Schedule, cursor: Cursor, version: int, inserts: list[InsertParams]) -> bool:
        value = msgspec.json.encode(cursor)
        return self._session.store.put_key_value(
            registry.SCHEDULE, schedule.name, value, registry.KEEP_CURSOR, version, inserts
        )

    def _is_declared(self, name: str, cursor: Cursor) -> bool:
        return any(w.schedules.get(name) == cursor.fingerprint for w in registry.workers(self._session))

    def _is_unfinished(self, task_id: str | None) -> bool:
        (record,) = self._session.store.get([task_id], slim=True) if task_id else (None,)
        return record is not None and not record.status.final
