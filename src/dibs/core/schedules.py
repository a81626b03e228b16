"""What is stored for a schedule, and the rules by which that moves on. It is the same for both kinds: those
that `Client.put_schedule` stores, and those that code declares.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from dibs.core import codec, validation
from dibs.core.cron import Times
from dibs.core.ids import derive, new_id
from dibs.core.records import SECOND, InsertParams
from dibs.core.validation import Duration
from dibs.errors import InvalidTask, shown

CLOCK_SLACK = SECOND  # A smaller step back of the store's clock is ignored.
_ON_TIME = 60 * SECOND  # With catch_up=0, a tick that is later than this is skipped.
_MAX_SKIPPED = 1_000  # The most skipped ticks that are counted at once.
_MOST_RUNS = 8
_NO_TEMPLATE = Raw(b"null")


class _Template(InsertParams, omit_defaults=True):
    """A task with no id, whose JSON leaves out the fields that are not set."""


class Advance(NamedTuple):
    """A schedule after its due ticks, with the tasks that must be stored in the same write."""

    schedule: Schedule
    inserts: list[InsertParams]
    has_rest: bool = False  # It has more ticks to catch up.


class Schedule(Struct, frozen=True, omit_defaults=True):
    """A schedule and its position. Format 1 wrote only the first seven fields."""

    fingerprint: str  # a digest of the definition, by which workers notice a change
    task: str
    times: Times
    position: int  # Every tick up to this instant has been fired or skipped.
    last_tick: int | None = None
    last_task: str | None = None
    skipped: int = 0
    # The first and last tick of the latest unbroken runs of ticks that were fired. If the clock steps back,
    # the position follows it, and these keep a tick from firing twice.
    fired: tuple[tuple[int, int], ...] = ()
    # The task of each tick, so that a worker or client without the handler can enqueue it. It stays encoded,
    # which keeps the fields that a later dibs may add.
    template: Raw = _NO_TEMPLATE
    catch_up: int = 1
    skip_if_running: bool = False
    stored: bool = False  # It came from `put_schedule`, and not from code.
    paused: bool = False
    triggered: str | None = None  # the latest task that `trigger_schedule` made, for `skip_if_running`
    error: str | None = None  # why its latest tick could not be fired

    @property
    def has_template(self) -> bool:
        return self.template != _NO_TEMPLATE

    def params(self, tick: int) -> InsertParams:
        """Return the task to enqueue for one tick."""
        params = InsertParams(*astuple(msgspec.json.decode(self.template, type=_Template)))
        spec = msgspec.json.decode(params.spec or b"{}", type=dict[str, Any])
        spec["meta"] = {**spec.get("meta", {}), "tick": str(tick)}
        params.id, params.run_at, params.spec = new_id(), tick + params.delay, msgspec.json.encode(spec)
        return params

    def next_tick(self) -> int | None:
        """Return the first tick that is neither fired nor skipped."""
        return next(iter(self.times.upcoming(self.position, 1)), None)

    def is_ahead_of(self, now: int) -> bool:
        """Whether the clock has stepped back since the position was set."""
        return self.position > now + CLOCK_SLACK

    def replacing(self, old: Schedule | None, now: int) -> Schedule:
        """Return this definition with the state of the one that had its name, so that no tick repeats."""
        if old is None:
            return replace(self, position=now)
        return replace(
            self,
            # The same times lose no tick. New times do not catch up.
            position=old.position if old.times == self.times else now,
            last_tick=old.last_tick,
            last_task=old.last_task,
            skipped=old.skipped,
            fired=old.fired,
            paused=old.paused,
            triggered=old.triggered,
        )

    def advance(self, now: int, is_running: bool, most: int) -> Advance:
        """Fire up to `most` of the ticks that are due, oldest first, and skip those that are not to run."""
        if self.paused:
            return Advance(self, [])
        if self.is_ahead_of(now):
            return Advance(replace(self, position=now), [])
        due = self.times.latest(self.position, now, self.catch_up + _MAX_SKIPPED)
        unfired = [tick for tick in due if not any(first <= tick <= last for first, last in self.fired)]
        wanted = unfired[: self.catch_up] or [tick for tick in unfired[:1] if now - tick <= _ON_TIME]
        if self.skip_if_running:
            wanted = [] if is_running else wanted[:1]
        ticks = wanted[::-1][:most]
        has_rest = len(ticks) < len(wanted)
        moved = replace(
            self,
            position=ticks[-1] if has_rest else max(due, default=self.position),
            skipped=self.skipped + len(unfired) - len(wanted),
            error=None,
        )
        if inserts := [self.params(tick) for tick in ticks]:
            fired = self._fired_with(ticks[0], ticks[-1])
            moved = replace(moved, last_tick=ticks[-1], last_task=inserts[-1].id, fired=fired)
        return Advance(moved, inserts, has_rest)

    def _fired_with(self, first: int, last: int) -> tuple[tuple[int, int], ...]:
        """Return `fired` with one more run of ticks added."""
        runs = list(self.fired)
        if runs and self.times.upcoming(runs[-1][1], 1) == [first]:
            first = runs.pop()[0]
        runs.append((first, last))
        if len(runs) > _MOST_RUNS:
            # The two earliest become one. That can suppress a tick, but never repeat one.
            one, two = sorted(runs[:-1])[:2]
            runs = [(one[0], max(one[1], two[1])), *(run for run in runs if run not in (one, two))]
        return tuple(runs)


def checked_times(cron: str | None, every: Duration | None, tz: str) -> Times:
    """Return the times that these arguments describe, or raise `InvalidTask`."""
    if (cron is None) == (every is None):
        raise InvalidTask("cron: give either cron or every")
    times = Times(
        None if cron is None else validation.text("cron", cron),
        None if every is None else validation.duration("every", every, positive=True),
        validation.text("tz", getattr(tz, "key", tz)),
    )
    times.check(time.time_ns() // 1_000)
    return times


def define(times: Times, task: InsertParams, catch_up: int, skip_if_running: bool, stored: bool) -> Schedule:
    """Return a schedule that enqueues copies of `task`. It has no position until `replacing` gives it one."""
    if skip_if_running not in (True, False):
        raise InvalidTask(f"skip_if_running: expected True or False, got {shown(skip_if_running)}")
    template = msgspec.json.encode(replace(_Template(*astuple(task)), id="", run_at=None))
    catch_up, skip_if_running = validation.integer("catch_up", catch_up, 0, 1_000), bool(skip_if_running)
    return Schedule(
        fingerprint=derive(repr((times, catch_up, skip_if_running)), template.decode()),
        task=task.name,
        times=times,
        position=0,
        template=Raw(template),
        catch_up=catch_up,
        skip_if_running=skip_if_running,
        stored=stored,
    )


def read(data: bytes) -> Schedule | None:
    """Decode a schedule, or return None if it is damaged."""
    try:
        schedule = msgspec.json.decode(data, type=Schedule)
    except codec.UNREADABLE:
        return None
    if schedule.last_tick is not None and not schedule.fired:
        # Format 1 does not say when it began, so every tick up to the last may have fired.
        return replace(schedule, fired=((0, schedule.last_tick),))
    return schedule
