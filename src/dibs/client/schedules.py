"""Storing, changing and reading schedules. `worker/scheduler.py` fires them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from dibs.client import key_values, producing, registry, views
from dibs.client.session import StoreSession
from dibs.core import building, codec, schedules, validation
from dibs.core.cron import Times
from dibs.core.ids import derive
from dibs.core.key_values import KeyValue, KeyValueWrite
from dibs.core.model import ScheduleInfo, Task
from dibs.core.options import HasNewTask, NewTask, Options
from dibs.core.records import BATCH_SIZE, DAY, SECOND, InsertParams
from dibs.core.schedules import Schedule
from dibs.errors import InvalidState, InvalidTask, ScheduleNotFound, StoreUnavailable, printable, shown

SCHEDULE = "schedule"  # the kind of their key-value entries
UPCOMING = 3
UNREADABLE = "what is stored for it cannot be read; put it again, or delete it"
# A declared schedule's entry is deleted when nothing has written it for this long.
_KEEP_DECLARED = 400 * DAY
# What a damaged definition, or a time zone that this machine lacks, can raise.
_FAULTS = (*codec.UNREADABLE, ValueError, TypeError, OverflowError)
_NOT_FOR_TICKS = {
    "key": "every tick is a task of its own; for one unfinished task at a time, use skip_if_running",
    "run_at": "each task is due at its tick; for a later start, use delay",
    "after": "the schedule would outlive the tasks that it waits for",
    "connection": "the workers enqueue its tasks",
}


def as_write(
    name: str,
    schedule: Schedule,
    expect: int,
    inserts: Sequence[InsertParams] = (),
    retry_at: int | None = None,
) -> KeyValueWrite:
    """Return the write that stores a schedule. Only stored ones are indexed by when they are due."""
    due_at = None
    if schedule.stored and not schedule.paused:
        try:
            due_at = retry_at or schedule.next_tick()
        except _FAULTS:
            due_at = 0  # A worker may be able to work it out, and otherwise records why it cannot.
    ttl = None if schedule.stored or schedule.paused else _KEEP_DECLARED
    return key_values.change(SCHEDULE, name, msgspec.json.encode(schedule), ttl, expect, due_at, inserts)


def decoded(entry: KeyValue | None) -> Schedule | None:
    """Return the schedule in an entry, or None if there is no entry or it is damaged."""
    return schedules.read(entry.value) if entry else None


def imported(name: str, data: bytes) -> KeyValueWrite:
    """Return the write that stores an exported schedule exactly as it was, unless its name is taken."""
    if schedule := schedules.read(data):
        return replace(as_write(name, schedule, 0), value=data)
    return key_values.change(SCHEDULE, name, data, _KEEP_DECLARED, expect=0)


def define(
    session: StoreSession,
    task: str | HasNewTask,
    times: Times,
    payload: Mapping[str, Any] | None,
    catch_up: int,
    skip_if_running: bool,
    options: Options,
) -> Schedule:
    """Check the arguments of `Client.put_schedule`, and return the schedule that they describe."""
    times.zone()  # An interval does not use its zone, but a misspelt one is still a mistake.
    if isinstance(task, str):
        new = NewTask(validation.text("task", task), payload, **options)
    elif hasattr(task, "new_task"):
        new = task.new_task(payload, **options)
    else:
        raise InvalidTask(f"task: expected a function marked @app.task, or its name, got {shown(task)}")
    for option, reason in _NOT_FOR_TICKS.items():
        if getattr(new._options, option) not in (None, ()):
            raise InvalidTask(f"{option}: a stored schedule cannot have this option, since {reason}")
    data, outputs = building.encode_payload(new.name, new.payload, session.max_payload)
    if outputs:
        raise InvalidTask("payload: a schedule cannot take another task's .output")
    params = building.insert_params(new.name, data, new._options, defaults=new._defaults)
    return schedules.define(times, params, catch_up, skip_if_running, stored=True)


def put(
    session: StoreSession, name: str, new: Schedule, may_replace: bool, request_id: str | None
) -> ScheduleInfo:
    def edit(old: Schedule | None, now: int) -> Schedule:
        # The same definition is let through, since a resend of this very call finds that.
        if old and not may_replace and old.fingerprint != new.fingerprint and _is_in_use(session, name, old):
            raise InvalidState(f"there is already a schedule {shown(name)}; choose another name")
        return new.replacing(old, now)

    return _change(session, "put", name, edit, request_id)


def set_paused(session: StoreSession, name: str, paused: bool, request_id: str | None) -> ScheduleInfo:
    def edit(old: Schedule | None, now: int) -> Schedule:
        schedule = _required(session, name, old, now)
        if schedule.paused == paused:
            return schedule
        # The ticks that passed during the pause are not caught up.
        return replace(schedule, paused=paused, position=schedule.position if paused else now)

    return _change(session, "pause" if paused else "resume", name, edit, request_id)


def delete(session: StoreSession, name: str, request_id: str | None) -> None:
    def write() -> bytes:
        _, entry = _entry(session, name)
        schedule = decoded(entry)
        is_only_declared = entry is None or (schedule is not None and not schedule.stored)
        if is_only_declared and (name in session.declared_schedules or name in _declared(session)):
            raise InvalidState(
                f"the schedule {shown(name)} is declared in code, so a worker would bring it back; pause it, "
                "or remove it from the code"
            )
        if entry is None:
            raise ScheduleNotFound(name)
        key_values.send(session, [key_values.change(SCHEDULE, name, None)])
        return b""

    _once(session, "delete", name, write, request_id)


def trigger(session: StoreSession, name: str, request_id: str | None) -> Task:
    now, entry = _entry(session, validation.text("name", name))
    schedule = _required(session, name, decoded(entry), now)
    if not schedule.has_template:
        raise InvalidState(
            f"the schedule {shown(name)} was last declared by an older dibs, which did not store its task; "
            "start a worker that declares it"
        )
    try:
        params = schedule.params(now)
    except _FAULTS:
        raise _unreadable(name) from None
    params.run_at, params.delay = None, 0
    if request_id is not None:
        params.id = params.digest = derive("trigger", name, validation.text("request_id", request_id))

    def note(task_id: str) -> None:
        if schedule.skip_if_running:
            _update(
                session, name, lambda old, now: replace(_required(session, name, old, now), triggered=task_id)
            )

    note(params.id)
    (task,) = producing.submit(session, producing.Submission([params], None))
    if task.id != params.id:  # An existing task has answered for it, through `unique` or `debounce`.
        with contextlib.suppress(ScheduleNotFound):
            note(task.id)
    return task


def get(session: StoreSession, name: str, upcoming: int) -> ScheduleInfo:
    upcoming = validation.integer("upcoming", upcoming, 1, 1_000)
    now, entry = _entry(session, validation.text("name", name))
    schedule = schedules.read(entry.value) if entry else _required(session, name, None, now)
    return _describe(name, schedule, now, upcoming if schedule and _is_in_use(session, name, schedule) else 0)


def page(session: StoreSession, upcoming: int, limit: int | None, after: str | None) -> list[ScheduleInfo]:
    upcoming = validation.integer("upcoming", upcoming, 1, 1_000)
    limit = None if limit is None else validation.integer("limit", limit, 1)
    start = "" if after is None else validation.text("after", after)
    declared = cache(lambda: _declared(session))

    def found() -> Iterator[ScheduleInfo]:
        for some in key_values.pages(session, SCHEDULE, start, min(limit or BATCH_SIZE, BATCH_SIZE)):
            for entry in some.entries:
                schedule = schedules.read(entry.value)
                if schedule is None or schedule.stored or entry.name in declared():
                    yield _describe(entry.name, schedule, some.now, upcoming)

    return list(islice(found(), limit))


def _describe(name: str, schedule: Schedule | None, now: int, upcoming: int) -> ScheduleInfo:
    if schedule is None:
        return ScheduleInfo(name, "", None, None, "UTC", [], stored=True, error=UNREADABLE)
    times = schedule.times
    info = ScheduleInfo(
        name=name,
        task=schedule.task,
        cron=times.cron,
        every=times.every and times.every / SECOND,
        tz=times.tz,
        upcoming=[],
        last_task=schedule.last_task,
        skipped=schedule.skipped,
        catch_up=schedule.catch_up,
        skip_if_running=schedule.skip_if_running,
        stored=schedule.stored,
        paused=schedule.paused,
        error=schedule.error,
    )
    try:
        info = replace(info, last_tick=views.maybe_moment(schedule.last_tick))
        if schedule.has_template:
            params = schedule.params(now)
            info = replace(info, payload=codec.decode(params.payload), queue=params.queue)
        ticks = times.upcoming(now, 0 if schedule.paused else upcoming)
        with contextlib.suppress(OverflowError):  # A very long interval soon passes the year 9999.
            info.upcoming.extend(map(validation.moment, ticks))
    except _FAULTS as error:
        return replace(info, error=info.error or printable(str(error)))
    return info


def _change(
    session: StoreSession,
    verb: str,
    name: str,
    edit: Callable[[Schedule | None, int], Schedule],
    request_id: str | None,
) -> ScheduleInfo:
    def write() -> bytes:
        schedule, now = _update(session, name, edit)
        upcoming = UPCOMING if _is_in_use(session, name, schedule) else 0
        return msgspec.json.encode(_describe(name, schedule, now, upcoming))

    return msgspec.json.decode(_once(session, verb, name, write, request_id), type=ScheduleInfo)


def _update(
    session: StoreSession, name: str, edit: Callable[[Schedule | None, int], Schedule]
) -> tuple[Schedule, int]:
    """Read, edit and write the schedule, again if a worker or another client has changed it meanwhile."""
    deadline = time.monotonic() + session.timeout
    while time.monotonic() < deadline:
        now, entry = _entry(session, name)
        old = decoded(entry)
        new = edit(old, now)
        if new.is_ahead_of(now):
            new = replace(new, position=now)
        write = as_write(name, new, entry.version if entry else 0)
        if new == old or key_values.send(session, [write])[0]:
            return new, now
    raise StoreUnavailable(
        f"the schedule {shown(name)} kept changing for {session.timeout:g} s, as it does if it ticks faster "
        "than the store answers this client; try again from nearer the store, or delete it"
    )


def _once(
    session: StoreSession, verb: str, name: str, write: Callable[[], bytes], request_id: str | None
) -> bytes:
    validation.text("name", name)
    if request_id is None:
        return write()
    request = derive(f"{verb}_schedule", name, validation.text("request_id", request_id))
    return key_values.once(session, request, write)


def _entry(session: StoreSession, name: str) -> tuple[int, KeyValue | None]:
    return session.call(lambda store: key_values.get(store, SCHEDULE, name))


def _required(session: StoreSession, name: str, found: Schedule | None, now: int) -> Schedule:
    """Return the schedule. The client of an app also knows those that no worker has registered yet."""
    if (found is None or not found.has_template) and (declared := session.declared_schedules.get(name)):
        return declared().replacing(found, now)
    if found is None:
        _, entry = _entry(session, name)
        raise _unreadable(name) if entry and not schedules.read(entry.value) else ScheduleNotFound(name)
    return found


def _unreadable(name: str) -> InvalidState:
    return InvalidState(f"the schedule {shown(name)} is damaged: {UNREADABLE}")


def _declared(session: StoreSession) -> set[str]:
    return {name for worker in registry.workers(session) for name in worker.schedules}


def _is_in_use(session: StoreSession, name: str, schedule: Schedule) -> bool:
    return schedule.stored or name in session.declared_schedules or name in _declared(session)
