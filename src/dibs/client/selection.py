"""Finding and changing tasks by conditions that no store indexes, a bounded number of tasks at a time."""

from __future__ import annotations

import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dibs.client import changes, reading, views
from dibs.client.claims import finish_cascades
from dibs.client.session import StoreSession
from dibs.core.codec import decode_error
from dibs.core.ids import new_id
from dibs.core.model import Task, TaskError
from dibs.core.records import (
    BATCH_SIZE,
    FORKING,
    SIGNAL,
    Action,
    Change,
    Lane,
    Query,
    Record,
    Status,
    Verdict,
)
from dibs.errors import InvalidState, InvalidTask, TaskNotFound, shown

_PENDING = [Status.QUEUED, Status.RETRY_SCHEDULED]
# Dependents come first, so that cancelling their parents does not stop them instead.
_UNFINISHED = [Status.WAITING, *_PENDING, Status.RUNNING]
_MAX_LANE_QUERIES = 10
_MOVED_ON = "it had changed or gone by the time that it was reached"


class Selection(Struct, frozen=True):
    """The tasks that match every field that is given."""

    status: Status | str | None = None
    """Their status."""
    queue: str | None = None
    """Their queue."""
    name: str | None = None
    """The name of their handler."""
    key: str | None = None
    """The `key` that they were enqueued with."""
    root_id: str | None = None
    """The task at the top of their run."""
    due: bool | None = None
    """True for the tasks that `Stats.ready` counts, and False for those that `Stats.delayed` counts."""
    error: Callable[[TaskError | None], bool] | None = None
    """A test of their latest error."""
    as_of: str | None = None
    """A value from `checkpoint`. Tasks that were enqueued after it, or that ended after it, are left out."""


class Scan(Struct, frozen=True):
    """What `scan` found."""

    tasks: list[Task]
    """The matching tasks, newest first."""
    examined: int
    """How many tasks it looked at."""
    cursor: str | None
    """What to pass as `cursor` to go on, or None if no task is left to look at."""


class BulkProgress(Struct, frozen=True):
    """How far a change to many tasks has got."""

    changed: int = 0
    """How many tasks it has changed."""
    refused: dict[str, int] = {}
    """How many matching tasks it could not change, by the reason."""


def checkpoint(session: StoreSession) -> str:
    newest = changes.find(session, Query(limit=1, slim=True), None)
    return f"{newest[0].seq + 1 if newest else 0}-{_now(session)}"


def _now(session: StoreSession) -> int:
    # No entry has the empty kind, so this call only reads the store's time.
    return session.call(lambda store: store.key_values(""))[0]


def _ready(lane: Lane) -> int:
    return sum(lane.counts.get(status, 0) for status in _PENDING) - lane.delayed


class _Search:
    """A selection, as the queries that a store can answer and a test of each task that they return."""

    def __init__(self, session: StoreSession, selection: Selection, cursor: str | None = None) -> None:
        self._session, self._selection = session, selection
        self._ended_by: int | None = None
        bounds = [] if cursor is None else [changes.read_cursor(cursor) or 0]
        if selection.as_of is not None:
            if not (found := re.fullmatch("([0-9]{1,15})-([0-9]{1,18})", selection.as_of)):
                raise InvalidTask(f"as_of: {shown(selection.as_of)} is not a checkpoint; count again")
            bounds.append(int(found[1]))
            self._ended_by = int(found[2])
        wanted = changes.query(selection.status, selection.queue, selection.name, selection.root_id)
        self.query = replace(wanted, before=min(bounds, default=None), slim=True)
        self._due_by = 0 if selection.due is None else self._ended_by or _now(session)

    def queries(self, statuses: list[Status] | None = None) -> list[Query]:
        query, due = self.query, self._selection.due
        if query.label and self._selection.key is None:
            # A store searches by a label alone. The other filters are left to `matches`, which is counted.
            return [Query(before=query.before, slim=True, label=query.label)]
        if due is None:
            return [replace(query, status=status) for status in statuses] if statuses else [query]
        pending = [status for status in _PENDING if query.status in (None, status)]
        # No index tells due tasks from the others, but the counts tell which lanes have any.
        by_lane = [
            replace(query, status=status, queue=lane.queue, name=lane.name)
            for lane in self._session.call(lambda store: store.queue_counts()).lanes
            if query.queue in (None, lane.queue) and query.name in (None, lane.name)
            if (_ready(lane) if due else lane.delayed)
            for status in pending
            if lane.counts.get(status)
        ]
        few = len(by_lane) <= _MAX_LANE_QUERIES
        return by_lane if few else [replace(query, status=status) for status in pending]

    def records(self, query: Query, page: int = BATCH_SIZE) -> Iterator[Record]:
        key, query = self._selection.key, replace(query, limit=page)
        while found := changes.find(self._session, query, key):
            yield from found
            if key is not None:  # A search by key finds all of its matches at once.
                return
            query = replace(query, before=found[-1].seq, limit=BATCH_SIZE)

    def matches(self, record: Record) -> bool:
        query, due, error = self.query, self._selection.due, self._selection.error
        return (
            query.status in (None, record.status)
            and query.queue in (None, record.queue)
            and query.name in (None, record.name)
            and (due is None or (record.status in _PENDING and (record.run_at <= self._due_by) == due))
            and not (self._ended_by and record.status.final and (record.finished_at or 0) > self._ended_by)
            and (error is None or error(decode_error(record.error)))
        )

    def batches(self, statuses: list[Status]) -> Iterator[list[Record]]:
        """Yield the matches among each `BATCH_SIZE` tasks, even if there are none, so that progress shows."""
        for query in self.queries(statuses):
            records = self.records(query)
            while some := list(islice(records, BATCH_SIZE)):
                yield [record for record in some if record.status in statuses and self.matches(record)]


def scan(
    session: StoreSession, selection: Selection, limit: int, examine: int, cursor: str | None, slim: bool
) -> Scan:
    search = _Search(session, selection, cursor)
    streams = [search.records(query, min(limit + 1, BATCH_SIZE)) for query in search.queries()]
    found: list[Record] = []
    examined, last, following = 0, 0, None
    for record in heapq.merge(*streams, key=lambda record: -record.seq):
        if record.seq == last:  # Its status changed between two queries, so both returned it.
            continue
        matches = search.matches(record)
        if examined == examine or (matches and len(found) == limit):
            following = str(last)
            break
        examined, last = examined + 1, record.seq
        if matches:
            found.append(record)
    if not slim:
        whole = reading.fetch(session, [record.id for record in found])
        found = [record for record in whole if record and search.matches(record)]
    return Scan([views.task(record) for record in found], examined, following)


def change(
    session: StoreSession, verb: Literal["cancel", "replay"], selection: Selection, reason: str | None
) -> Iterator[BulkProgress]:
    search = _Search(session, replace(selection, as_of=selection.as_of or checkpoint(session)))
    status, replays = search.query.status, verb == "replay"
    if replays:
        status = status or Status.DEAD_LETTER
    if status and status.final != replays:
        raise InvalidTask(f"status: cannot {verb} tasks that are {status}")
    verdicts: Counter[Verdict] = Counter()
    matched = 0

    def batches() -> Iterator[list[Record]]:
        nonlocal matched
        for batch in search.batches([status] if status else _UNFINISHED):
            matched += len(batch)
            yield batch

    def progress(superseded: int = 0) -> BulkProgress:
        refused = Counter({"a newer task with its debounce key took its place": superseded})
        for verdict, count in verdicts.items():
            if verdict is not Verdict.OK:
                refused[changes.REFUSALS.get(verdict, _MOVED_ON)] += count
        return BulkProgress(verdicts[Verdict.OK], dict(+refused))

    def run() -> Iterator[BulkProgress]:
        lists = changes.replay_order(batches()) if replays else ([r.id for r in some] for some in batches())
        for ids in lists:
            for start in range(0, len(ids) or 1, BATCH_SIZE):
                request = Change(new_id(), action, ids[start : start + BATCH_SIZE], error, status=status)
                verdicts.update(changes.send(session, request))
                yield progress()
        finish_cascades(session)
        yield progress(superseded=matched - verdicts.total())

    action, error = (Action.REPLAY, None) if replays else (Action.CANCEL, changes.cancellation(reason))
    return run()


def awaited_signals(record: Record) -> list[str]:
    """Return the names of the signals that would wake the task now."""
    if record.status is not Status.WAITING:
        return []
    names = record.wait.signals if record.wait else [record.awaits or ""]
    return [name.removeprefix(SIGNAL) for name in names if name.startswith(SIGNAL) and name != FORKING]


def signal(session: StoreSession, selection: Selection, name: str, value: bytes) -> Iterator[BulkProgress]:
    search = _Search(session, replace(selection, as_of=selection.as_of or checkpoint(session)))

    def run() -> Iterator[BulkProgress]:
        sent = 0
        refused: Counter[str] = Counter()
        for batch in search.batches([Status.WAITING]):
            for record in batch:
                # Any other task would keep the signal, and so be approved in advance.
                if name not in awaited_signals(record):
                    continue
                try:
                    changes.signal(session, record.id, name, value)
                    sent += 1
                except (InvalidState, TaskNotFound):
                    refused[_MOVED_ON] += 1
                yield BulkProgress(sent, dict(refused))
            yield BulkProgress(sent, dict(refused))

    return run()
