"""Firing schedules. Any number of workers may try at once, and the version of an entry lets one succeed.

A worker finds its app's schedules by their names, and stored ones by when they are due. From there on the two
kinds take the same path. docs/internals/operating.md has the rules.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from dibs.client import key_values, reading, registry
from dibs.client.schedules import SCHEDULE, UNREADABLE, as_write, decoded
from dibs.client.session import StoreSession
from dibs.core import schedules
from dibs.core.key_values import KeyValue, KeyValueQuery, KeyValueWrite
from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, SECOND
from dibs.core.schedules import CLOCK_SLACK, Schedule
from dibs.errors import ConfigError, StoreUnavailable, printable

log = logging.getLogger("dibs.worker")

_RETRY = 30 * SECOND  # A stored schedule that cannot be fired is tried again after this long.
_GIVE_WAY = 1.0  # Seconds for which a worker leaves a backlog to another that is already firing it.
_BATCH_TIME = 0.25  # Seconds of computing after which a batch is sent, though it is not full.
# The entry whose time of writing shows a new worker that the clock has stepped back, and how often it is due.
_CLOCK_MARK = ("schedule_clock", "latest")
_MARK_INTERVAL = 60 * SECOND


class _Candidate(NamedTuple):
    """A schedule that may have something to write."""

    name: str
    entry: KeyValue | None
    schedule: Schedule | None  # what the entry holds, or is to hold; None if that cannot be read


class _Change(NamedTuple):
    candidate: _Candidate
    write: KeyValueWrite
    skipped: int = 0
    has_rest: bool = False


class _Fired(NamedTuple):
    """What one batch did."""

    handled: int  # how many candidates it covered
    made: list[_Change]
    lost: int  # how many of its writes came after someone else's
    next_due: float  # the earliest `due_at` that it wrote or tried to

    @property
    def has_rest(self) -> bool:
        """Whether a schedule has more ticks to catch up than fitted."""
        return any(change.has_rest for change in self.made)


class Scheduler:
    def __init__(self, session: StoreSession) -> None:
        self._session = session
        self._registered: set[str] = set()  # the declared schedules that have had this worker's definition
        self._outranked: set[str] = set()
        self._latest: int | None = None  # the store's time at the last look at stored schedules
        self._marked_at: int | None = None
        self._rewound_to: str | None = None  # After a step back of the clock: the last name that was checked.
        self._has_declared_due = self._has_stored_due = False

    @property
    def is_behind(self) -> bool:
        """Whether ticks were still due after the last batch."""
        return self._has_declared_due or self._has_stored_due

    def fire(self) -> float:
        """Fire all that is due, of both kinds. Returns the seconds until the next tick."""
        while not (wait := min(self.fire_declared(), self.fire_stored())):
            pass
        return wait

    def fire_declared(self) -> float:
        """Register and fire the schedules of this worker's app. Returns the seconds until their next tick."""
        declared = {name: build() for name, build in list(self._session.declared_schedules.items())}
        if not declared:
            return math.inf
        now, entries = key_values.named(self._session.store, SCHEDULE, list(declared))
        candidates, has_rest = self._mine(declared, entries, now), False
        while candidates:
            fired = self._fire_batch(candidates, now)
            self._registered.update(change.write.name for change in fired.made)
            candidates, has_rest = candidates[fired.handled :], has_rest or fired.has_rest
        self._has_declared_due = has_rest
        ticks = (tick for schedule in declared.values() for tick in schedule.times.upcoming(now, 1))
        return 0 if has_rest else (min(ticks, default=math.inf) - now) / SECOND

    def _mine(
        self, declared: dict[str, Schedule], entries: dict[str, KeyValue], now: int
    ) -> list[_Candidate]:
        """Return those of the declared schedules for which this worker's definition is the one in force."""
        workers = cache(lambda: registry.workers(self._session))
        candidates = []
        for name, mine in declared.items():
            entry = entries.get(name)
            found = decoded(entry)
            if found and found.stored:
                self._warn_outranked(name)
            elif found and found.fingerprint == mine.fingerprint:
                self._registered.add(name)
                candidates.append(_Candidate(name, entry, found))
            elif (
                found
                and name in self._registered
                and any(worker.schedules.get(name) == found.fingerprint for worker in workers())
            ):
                pass  # A worker that started later has another definition.
            else:
                candidates.append(_Candidate(name, entry, mine.replacing(found, now)))
        return candidates

    def fire_stored(self) -> float:
        """Fire one batch of the stored schedules that are due. Returns the seconds until the next."""
        page = self._session.store.read_key_values(KeyValueQuery(SCHEDULE, due=True))
        if page.entries or page.next_due is not None:
            self._watch_clock(page.now)
        self._latest = page.now
        fired = self._fire_batch(_stored(page.entries), page.now)
        self._has_stored_due = page.more or fired.has_rest or fired.handled < len(page.entries)
        if self._rewound_to is not None:
            self._rewind(self._rewound_to)
            return 0
        if self._has_stored_due:
            return _GIVE_WAY if 2 * fired.lost > fired.handled else 0
        return max(min(fired.next_due, page.next_due or math.inf) - page.now, 0) / SECOND

    def until_stored(self) -> float:
        """Return the seconds until a stored schedule is due."""
        page = self._session.store.read_key_values(KeyValueQuery(SCHEDULE, due=True, limit=1))
        return 0 if page.entries else ((page.next_due or math.inf) - page.now) / SECOND

    def _fire_batch(self, candidates: Sequence[_Candidate], now: int) -> _Fired:
        """Move on the first of these schedules, as many as fit in one bounded write."""
        candidates = candidates[:BATCH_SIZE]
        running = self._running(candidates)
        changes: list[_Change] = []
        handled, tasks, size, deadline = 0, BATCH_SIZE, EXCHANGE_BYTES, time.monotonic() + _BATCH_TIME
        for candidate in candidates:
            # Neither the entry nor any one task is larger than this.
            weight = len(candidate.schedule.template) + 1_000 if candidate.schedule else 0
            weight = max(weight, len(candidate.entry.value) if candidate.entry else 0, 1)
            room = min(tasks, size // weight - 1)
            if changes and (room < 1 or time.monotonic() > deadline):
                break
            handled += 1
            if change := self._advance(candidate, now, candidate.name in running, max(room, 1)):
                changes.append(change)
                count = len(change.write.inserts)
                tasks, size = tasks - count, size - (count + 1) * weight
        made = self._send(changes, now)
        self._correct_last_tasks(made)
        if skips := [change for change in made if change.skipped]:
            first, others = skips[0], f", and {len(skips) - 1} others some too" if skips[1:] else ""
            log.warning("the schedule %r skipped %d ticks%s", first.write.name, first.skipped, others)
        due = [change.write.due_at for change in changes if change.write.due_at is not None]
        return _Fired(handled, made, len(changes) - len(made), min(due, default=math.inf))

    def _advance(self, candidate: _Candidate, now: int, is_running: bool, most: int) -> _Change | None:
        name, entry, schedule = candidate
        if schedule is None:
            return _failed(candidate, now, UNREADABLE)
        try:
            moved, inserts, has_rest = schedule.advance(now, is_running, most)
            write = as_write(name, moved, entry.version if entry else 0, inserts)
        except Exception as error:
            return _failed(candidate, now, str(error))
        if entry and (entry.due_at, schedules.read(entry.value)) == (write.due_at, moved):
            return None
        if schedule.is_ahead_of(now) and not schedule.stored:
            log.warning("the store's clock has stepped back; %r repeats no tick that it has fired", name)
        return _Change(candidate, write, moved.skipped - schedule.skipped, has_rest)

    def _send(self, changes: list[_Change], now: int) -> list[_Change]:
        """Write the changes, and return those that were made. A refused one holds up no other."""
        if not changes:
            return []
        try:
            made = self._session.store.write_key_values([change.write for change in changes])
        except (StoreUnavailable, ConfigError):
            raise
        except Exception as error:
            if half := len(changes) // 2:
                return self._send(changes[:half], now) + self._send(changes[half:], now)
            if not changes[0].write.inserts:
                raise
            failed = _failed(changes[0].candidate, now, str(error))
            self._session.store.write_key_values([failed.write])
            return []
        return [change for change, was_made in zip(changes, made, strict=True) if was_made]

    def _correct_last_tasks(self, made: list[_Change]) -> None:
        """Take back a `last_task` that was never stored, since an existing task answered for its tick.

        The reply to a write does not say so, which is why this takes a read and a second write.
        """
        doubtful = [
            (write, [schedule.last_task, *(params.id for params in write.inserts)])
            for (_, _, schedule), write, _, _ in made
            if schedule and write.inserts and (write.inserts[0].unique or write.inserts[0].debounce)
        ]
        ids = [task_id for _, some in doubtful for task_id in some if task_id]
        statuses = zip(ids, reading.statuses(self._session, ids), strict=True)
        kept = {task_id for task_id, status in statuses if status}
        corrections = []
        for write, some in doubtful:
            if some[-1] not in kept and (written := schedules.read(write.value or b"")):
                latest = next((task_id for task_id in reversed(some) if task_id in kept), None)
                corrections.append(as_write(write.name, replace(written, last_task=latest), write.version))
        if corrections:
            self._session.store.write_key_values(corrections)

    def _running(self, candidates: Sequence[_Candidate]) -> set[str]:
        """Return the names of those with `skip_if_running` whose latest task is unfinished."""
        latest = [
            (name, task_id)
            for name, _, schedule in candidates
            if schedule and schedule.skip_if_running
            for task_id in (schedule.last_task, schedule.triggered)
            if task_id
        ]
        statuses = reading.statuses(self._session, [task_id for _, task_id in latest])
        return {
            name for (name, _), status in zip(latest, statuses, strict=True) if status and not status.final
        }

    def _warn_outranked(self, name: str) -> None:
        if name not in self._outranked:
            self._outranked.add(name)
            log.warning("the stored schedule %r outranks the one in the code, until it is deleted", name)

    def _watch_clock(self, now: int) -> None:
        """Notice a step back, which leaves stored schedules due at times that are now far ahead."""
        store, latest = self._session.store, self._latest or 0
        if self._marked_at is None:
            _, mark = key_values.get(store, *_CLOCK_MARK)
            self._marked_at = mark.at if mark else 0
            latest = max(latest, self._marked_at)
        if latest > now + CLOCK_SLACK:
            log.warning("the store's clock has stepped back; stored schedules repeat no tick that has fired")
            self._rewound_to, self._marked_at = "", 0
        # The mark stays ahead until every schedule has been checked, in case this worker dies first.
        if self._rewound_to is None and now >= self._marked_at + _MARK_INTERVAL:
            key_values.put(store, *_CLOCK_MARK, b"")
            self._marked_at = now

    def _rewind(self, after: str) -> None:
        """Move to the present the next page of those stored schedules whose position is ahead of it."""
        page = self._session.store.read_key_values(KeyValueQuery(SCHEDULE, after=after))
        ahead = [one for one in _stored(page.entries) if one.schedule and one.schedule.is_ahead_of(page.now)]
        while ahead:
            ahead = ahead[self._fire_batch(ahead, page.now).handled :]
        self._rewound_to = page.entries[-1].name if page.more else None


def _stored(entries: list[KeyValue]) -> list[_Candidate]:
    return [_Candidate(entry.name, entry, schedules.read(entry.value)) for entry in entries]


def _failed(candidate: _Candidate, now: int, reason: str) -> _Change:
    """Return the change that records why a schedule cannot fire, and gets it out of the others' way."""
    name, entry, schedule = candidate
    reason, expect = printable(reason, 500), entry.version if entry else 0
    if schedule is None or schedule.error != reason:
        log.error("the schedule %r could not be fired: %s", name, reason)
    if schedule is None:
        value = entry.value if entry else None
        return _Change(candidate, key_values.change(SCHEDULE, name, value, None, expect, now + _RETRY))
    return _Change(candidate, as_write(name, replace(schedule, error=reason), expect, retry_at=now + _RETRY))
