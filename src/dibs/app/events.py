"""Finding the first of the events that a task waits for, and storing it for later runs.

"Waits" in docs/internals/runs.md lists the records.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from dibs.app.calls import Call
from dibs.app.control import Diverged, Suspend
from dibs.app.journal import Journal
from dibs.client import channels, history, reading, views
from dibs.client.session import StoreSession
from dibs.core import codec
from dibs.core.records import SIGNAL, Record, Status, Wait
from dibs.core.writes import LogId, LogQuery, NewStep, Write
from dibs.errors import TaskNotFound

_BEGAN = "own:began:"  # A wait that has suspended the task. Its value is its timeout, if it has one.
_POSITION = "own:position:"  # The task's position in a channel, after messages that it could not take.
_UNWATCHED_PER_WRITE = 1_000


class Event(Struct, omit_defaults=True):
    """What ended a wait, as it is stored."""

    kind: Literal["signal", "channel", "task", "tasks", "timeout"]
    source: str = ""  # the name of the signal or channel, or the id of the task
    value: Raw = Raw(b"null")  # For a task that failed, this is the whole `Task`.
    position: int = 0  # of a message
    handler: str = ""  # of a task that completed


class Wanted(NamedTuple):
    """The things that one read or select waits for."""

    signals: Collection[str]
    channels: dict[str, int]  # Each maps to a position that the caller wants to start after, or 0.
    tasks: Sequence[str]


class _Candidate(NamedTuple):
    order: tuple[int, int]  # the time of the event, and what breaks a tie between signals
    event: Event


TIMEOUT = Event("timeout")
_decode_event = msgspec.json.Decoder(Event).decode


class Events:
    """One run's reads, selects and gathers. Callers hold `lock`, so that no two reads take one message."""

    def __init__(self, session: StoreSession, journal: Journal, carried_over: dict[str, int]) -> None:
        self.lock = threading.Lock()
        self._session = session
        self._journal = journal
        self._carried_over = carried_over
        self._positions: dict[str, int] | None = None
        self._latest_taken: dict[str, tuple[Call, int]] = {}  # by channel, with the position before it
        self._edges: dict[str, Sequence[str]] = {}  # the tasks whose edges each wait needs, by its name
        self._ended_at: dict[str, int] = {}  # of the tasks that this run has seen as final

    @property
    def positions(self) -> dict[str, int]:
        """The position of the last message that the task has taken from each channel, in any run."""
        if self._positions is None:
            found = dict(self._carried_over)
            for step in self._journal.records("read:", "select:", _POSITION):
                event = _read_event(step.name, step.value)
                if event.kind == "channel":
                    found[event.source] = max(found.get(event.source, 0), event.position)
            self._positions = found
        return self._positions

    def stored(self, call: Call) -> Event | None:
        step = self._journal.find(call.name)
        return None if step is None else _read_event(step.name, step.value)

    def first(self, call: Call, wanted: Wanted, timeout: int | None) -> Event:
        """Return the earliest event or `TIMEOUT`, and store neither. Raises `Suspend` until then."""
        after = {name: max(least, self.positions.get(name, 0)) for name, least in wanted.channels.items()}
        deadline = self._deadline(call)
        now, found = self._look(wanted, after, needs_time=deadline is not None)
        if found and found.order[0] > now > 0:
            # It came during the look, and so may an earlier event have, in a place that had been passed.
            now, found = self._look(wanted, after, needs_time=deadline is not None)
        if found:
            is_late = deadline is not None and found.order[0] > deadline
            return (
                TIMEOUT if is_late else self._with_outcome(found.event) or self.first(call, wanted, timeout)
            )
        left = self._time_left(call, timeout, now, has_edges=bool(wanted.tasks))
        if left is not None and left <= 0:
            return TIMEOUT
        self._edges[call.name] = wanted.tasks
        self._journal.watch("select", wanted.tasks)
        # A signal whose `receive` has timed out can never come, and its record would wake the task at once.
        signals = tuple(SIGNAL + name for name in wanted.signals if not self._journal.signal(name))
        raise Suspend(Status.WAITING, call.name, left, Wait(signals, after, tuple(wanted.tasks)))

    def store(self, call: Call, event: Event, tasks: Sequence[str]) -> None:
        """Store what ended the wait, and drop its edges from these tasks."""
        self._journal.save(call.name, msgspec.json.encode(event), self._end(call, tasks))
        if event.kind == "channel":
            self._latest_taken[event.source] = call, self.positions.get(event.source, 0)
            self.positions[event.source] = event.position

    def skip(self, call: Call, channel: str, position: int, why: str, tasks: Sequence[str]) -> None:
        """Move past messages that the handler cannot be given, and say so in the task's history."""
        write, name = self._end(call, tasks), _POSITION + channel
        write.lines.append(history.encode_line(why, "warning", {"channel": channel, "cursor": str(position)}))
        write.forget.append(name)
        write.steps.append(NewStep(name, msgspec.json.encode(Event("channel", channel, position=position))))
        self._journal.write(write)
        self._latest_taken.pop(channel, None)
        self.positions[channel] = position

    def abandon(self, call: Call, tasks: Sequence[str], forget: Sequence[str] = ()) -> None:
        """End a wait that has no event to store, since its edges would hold up a later gather."""
        write = self._end(call, tasks)
        write.forget += forget
        self._journal.write(write)
        for name in forget:
            self._journal.release(name)

    def cancelled(self, call: Call) -> None:
        """Undo a wait that the handler has cancelled. A message that it took goes to the next read."""
        with self.lock:
            if tasks := self._edges.get(call.name):
                self.abandon(call, tasks)
            for channel, (taker, position) in list(self._latest_taken.items()):
                if taker is call:
                    self.abandon(call, (), [call.name])
                    self.positions[channel] = position
                    del self._latest_taken[channel]

    def gather(
        self, call: Call, ids: list[str], failed_before: Collection[str], timeout: int | None
    ) -> list[Record] | None:
        """Return the tasks' records, or None if the wait has timed out. Raises `Suspend` until then."""
        stored = self.stored(call)
        if stored == TIMEOUT:
            return None
        self._edges[call.name] = ids
        if timeout is None or stored or failed_before:
            return self._journal.gather(call.name, ids, failed_before)
        deadline = self._deadline(call)
        if deadline is not None:
            self._journal.read_signals()
        try:
            records = self._journal.gather(call.name, ids, (), timeout)
        except Suspend as suspension:
            suspension.delay = self._time_left(call, timeout, self._journal.now, has_edges=True)
            if suspension.delay and suspension.delay > 0:
                raise
        else:
            if deadline is None or all((record.finished_at or 0) <= deadline for record in records):
                write = self._end(call, (), keep_edges=True)
                # After a failure nothing is stored, so a gather that a replay revives has its whole timeout.
                if all(record.status is Status.COMPLETED for record in records):
                    write.steps.append(NewStep(call.name, msgspec.json.encode(Event("tasks"))))
                self._journal.write(write)
                return records
        self.store(call, TIMEOUT, ids)
        return None

    def _deadline(self, call: Call) -> int | None:
        began = self._journal.find(_BEGAN + call.name)
        return began.at + int(began.value) if began and began.value else None

    def _time_left(self, call: Call, timeout: int | None, now: int, *, has_edges: bool) -> int | None:
        """Return the microseconds left of a wait. The first run to suspend there fixed its deadline."""
        if (deadline := self._deadline(call)) is not None:
            return deadline - now
        if (timeout or (has_edges and timeout is None)) and not self._journal.find(_BEGAN + call.name):
            self._journal.save(_BEGAN + call.name, b"%d" % timeout if timeout else b"")
        return timeout

    def _end(self, call: Call, tasks: Sequence[str], *, keep_edges: bool = False) -> Write:
        """Return a write that deletes what the wait needed, apart from edges that other waits still need."""
        write, began = self._journal.new_write(), self._journal.find(_BEGAN + call.name)
        if began:
            write.forget.append(began.name)
            self._journal.release(began.name)
        watched = None if keep_edges else self._edges.pop(call.name, None)
        if watched or began:
            unneeded = sorted(set(tasks).difference(*self._edges.values()))
            for start in range(0, len(unneeded), _UNWATCHED_PER_WRITE):
                part = self._journal.new_write()
                part.unwatch = unneeded[start : start + _UNWATCHED_PER_WRITE]
                self._journal.post(part)
        return write

    def _look(
        self, wanted: Wanted, after: dict[str, int], *, needs_time: bool
    ) -> tuple[int, _Candidate | None]:
        """Return the store's time before the look, or 0 if that was not read, and the earliest event."""
        now, found = 0, []
        if wanted.signals or (needs_time and not after):
            self._journal.read_signals()
            now = self._journal.now
        for name in wanted.signals:
            if (signal := self._journal.signal(name)) and signal.value:
                found.append(
                    _Candidate((signal.at, signal.position), Event("signal", name, Raw(signal.value)))
                )
        if after:
            queries = [LogQuery(LogId("", name), position, 1) for name, position in after.items()]
            read_at, pages = self._journal.ask(lambda: reading.timed_logs(self._session, queries))
            now = now or read_at
            for query, page in zip(queries, pages, strict=True):
                if error := channels.overtaken(page, query.after):
                    raise error
                for item in page.items:
                    event = Event("channel", query.log.name, Raw(item.data), item.position)
                    found.append(_Candidate((item.at, item.at), event))
        if ended := self._first_ended(wanted.tasks):
            found.append(ended)
        return now, min(found, key=lambda candidate: candidate.order, default=None)

    def _first_ended(self, tasks: Sequence[str]) -> _Candidate | None:
        """Each task's end is read once in a run, so that a loop over many selects reads little."""
        ended_at, unknown = self._ended_at, [task_id for task_id in tasks if task_id not in self._ended_at]
        statuses = zip(
            unknown, self._journal.ask(lambda: reading.statuses(self._session, unknown)), strict=True
        )
        ended = [task_id for task_id, status in statuses if status is None or status.final]
        records = self._journal.ask(lambda: reading.fetch(self._session, ended, slim=True))
        for task_id, record in zip(ended, records, strict=True):
            if record is None:
                raise TaskNotFound(task_id)
            if record.status.final:
                ended_at[task_id] = record.finished_at or 0
        first = min(
            (task_id for task_id in tasks if task_id in ended_at), key=ended_at.__getitem__, default=None
        )
        return None if first is None else _Candidate((ended_at[first], ended_at[first]), Event("task", first))

    def _with_outcome(self, event: Event) -> Event | None:
        """Add the result or the failure to the end of a task. Returns None if it has been replayed since."""
        if event.kind != "task":
            return event
        (record,) = self._journal.ask(lambda: reading.outcomes(self._session, [event.source]))
        if record is None or not record.status.final:
            del self._ended_at[event.source]
            return None
        if record.status is Status.COMPLETED:
            return Event("task", record.id, Raw(record.result or b"null"), handler=record.name)
        return Event("task", record.id, Raw(msgspec.json.encode(views.task(record))))


def _read_event(name: str, data: bytes) -> Event:
    try:
        return _decode_event(data)
    except codec.UNREADABLE as error:
        raise Diverged(f"the record of {name!r} cannot be read: {error}; replay it with fresh=True") from None
