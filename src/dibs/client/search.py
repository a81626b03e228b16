"""Searching for tasks. Lists, counts and bulk changes all find theirs here, so they agree."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import islice
from operator import methodcaller
from typing import Any, TypedDict

from msgspec import Struct
from msgspec.structs import replace

from dibs.client import indexes, key_values, views
from dibs.client.reading import fetch
from dibs.client.session import StoreSession
from dibs.core import validation
from dibs.core.codec import decode_error
from dibs.core.ids import keyed_id
from dibs.core.model import Page, Task, TaskError
from dibs.core.options import TaskLike, given_id, is_id
from dibs.core.queries import Lane, Query
from dibs.core.records import BATCH_SIZE, BLOCKING, ROOT, TAG, Kind, Record, Status
from dibs.core.validation import MAX_KEY, Duration
from dibs.errors import InvalidTask, shown

PENDING = [Status.QUEUED, Status.RETRY_SCHEDULED]
_MAX_LANE_QUERIES = 10
_ID_LENGTH = 32
_SHORT_ID_CALLS = 20


class Filters(TypedDict, total=False):
    """The keywords that `Client.list`, `count`, `cancel_many`, `replay_many` and `purge` share.

    Each may be left out, or be None.
    """

    tag: str | None
    """One of their tags, filled in."""
    root_id: TaskLike | None
    """The task at the top of their run. It counts itself."""
    since: datetime | None
    """They were enqueued at this time or later."""
    until: datetime | None
    """They were enqueued before this time."""
    error: str | None
    """Text to find in their latest error's type or message, in upper or lower case."""
    short_id: str | None
    """The last 4 or more characters of their id. To find it, the store looks through every id."""
    blocking: bool
    """If true, only the dead letters that block their order keys."""


class Selection(Struct, frozen=True):
    """The tasks that match every field that is given. `Filters` says more of the fields that it shares."""

    status: Status | str | None = None
    """Their status."""
    queue: str | None = None
    """Their queue."""
    name: str | None = None
    """The name of their handler."""
    key: str | None = None
    """The `key` that they were enqueued with."""
    root_id: TaskLike | None = None
    """The task at the top of their run."""
    due: bool | None = None
    """True for the tasks that `Stats.ready` counts, and False for those that `Stats.delayed` counts."""
    error: str | Callable[[TaskError | None], bool] | None = None
    """Text to find in their latest error, or a test of that error."""
    as_of: str | None = None
    """A value from `as_of_now`. Tasks that were enqueued, were replayed or ended after it are left out."""
    tag: str | None = None
    """One of their tags."""
    since: datetime | None = None
    """They were enqueued at this time or later."""
    until: datetime | None = None
    """They were enqueued before this time."""
    short_id: str | None = None
    """The end of their id."""
    blocking: bool = False
    """If true, only the dead letters that block their order keys. `Task.order` is that key."""
    older_than: Duration | None = None
    """They ended at least this long before `as_of`, or before now."""


class Scan(Struct, frozen=True):
    """What `scan` found."""

    tasks: list[Task]
    """The matching tasks, newest first."""
    examined: int
    """How many tasks it looked at."""
    cursor: str | None
    """What to pass as `cursor` to go on, or None if no task is left to look at."""


def selection(
    status: Status | str | None, queue: str | None, name: str | None, key: str | None, more: Mapping[str, Any]
) -> Selection:
    """Return the selection that a method of `Client` was given, or raise for a keyword that is no filter."""
    for unknown in more.keys() - Filters.__optional_keys__:
        known = ", ".join(["status", "queue", "name", "key", *Filters.__annotations__])
        raise InvalidTask(f"{unknown}: unknown filter; the filters are {known}")
    return Selection(status, queue, name, key, **more)


def lane_query(status: object, queue: str | None, name: str | None) -> Query:
    return Query(
        None if status is None else validation.status(status),
        None if queue is None else validation.text("queue", queue),
        None if name is None else validation.text("name", name),
    )


def next_seq(session: StoreSession) -> int:
    """Return a seq above that of every stored task, which no later task is below."""
    newest = session.call(lambda store: store.find(Query(limit=1, slim=True)))
    return newest[0].seq + 1 if newest else 0


def as_of_now(session: StoreSession) -> str:
    return f"{next_seq(session)}-{session.call(key_values.now)}"


class Search:
    """A selection that has been checked: the indexes that list its tasks, and a test of each task."""

    def __init__(self, session: StoreSession, wanted: Selection, cursor: str | None = None) -> None:
        self._session, self._wanted = session, wanted
        self._lane = lane_query(wanted.status, wanted.queue, wanted.name)
        self.status = self._lane.status
        self._key = None if wanted.key is None else validation.text("key", wanted.key, MAX_KEY)
        self._tag = None if wanted.tag is None else TAG + validation.text("tag", wanted.tag)
        self._root = None if wanted.root_id is None else _read_root(wanted.root_id)
        self._since = _bound("since", wanted.since)
        self._until = _bound("until", wanted.until)
        self._suffix = None if wanted.short_id is None else _read_short_id(wanted.short_id)
        self._error = _error_test(wanted.error)
        if wanted.blocking not in (None, True, False):
            raise InvalidTask(f"blocking: expected True or False, got {shown(wanted.blocking)}")
        age = wanted.older_than
        self.older_than = None if age is None else validation.duration("older_than", age)
        before, self._as_of = _read_as_of(wanted.as_of)
        self.before = min(before, _read_cursor(cursor))  # Only tasks with a lower seq count.

    def matches(self, record: Record) -> bool:
        lane, due = self._lane, self._wanted.due
        return (
            lane.status in (None, record.status)
            and lane.queue in (None, record.queue)
            and lane.name in (None, record.name)
            and (self._tag is None or self._tag in record.labels)
            and (self._root is None or _is_in_run(record, self._root))
            and (self._since is None or record.created_at >= self._since)
            and (self._until is None or record.created_at < self._until)
            and (not self._wanted.blocking or _blocks_its_line(record))
            and (due is None or (record.status in PENDING and (record.run_at <= self._time) == due))
            and self._ended_in_time(record)
            and (self._error is None or self._error(decode_error(record.error)))
            and not self._was_replayed_since(record)
        )

    def _was_replayed_since(self, record: Record) -> bool:
        """Whether an unfinished task was still final at `as_of`, so that a count did not include it."""
        if self._as_of is None or record.status.final or not record.replayed:
            return False
        # A replay makes a task due at that moment, so most need no look at their history. Only the revival of
        # a dependent leaves its due time as it was.
        if record.run_at <= self._as_of and not (record.after or record.open_edges or record.awaits):
            return False
        start: str | None = ""
        while start is not None:
            entries, start = self._session.call(methodcaller("history", record.id, start))
            if any(
                entry.kind in (Kind.REPLAYED, Kind.REVIVED) and entry.at > self._as_of for entry in entries
            ):
                return True
        return False

    def _ended_in_time(self, record: Record) -> bool:
        if not record.status.final:
            return self.older_than is None
        unbounded = self.older_than is None and self._as_of is None
        return unbounded or (record.finished_at or 0) <= self._time - (self.older_than or 0)

    @cached_property
    def _time(self) -> int:
        return self._session.call(key_values.now) if self._as_of is None else self._as_of

    def candidates(self, status: Status | None, page: int, slim: bool = True) -> Iterator[Record]:
        """Yield, newest first, all the tasks with this status that match, among as few others as it can."""
        session, walk = self._session, indexes.Walk(self._session, self.before, page, slim)
        if self._ids is not None:
            named = walk.index([], fetch(session, self._ids, slim))
            return (record for record in named if status in (None, record.status))
        found = [
            walk.index([Query(label=label)])
            for label in (self._wanted.blocking and BLOCKING, self._tag)
            if label
        ]
        if self._root:  # A root has no label for its own run.
            found.append(walk.index([Query(label=ROOT + self._root)], fetch(session, [self._root], slim)))
        if (queries := self._lane_queries(status)) != [Query()] or not found:
            found.append(walk.index(queries))
        return walk.records(found, self._since, self._until)

    @cached_property
    def _ids(self) -> list[str] | None:
        """The only ids that can match, if a key or a short id is given."""
        suffix = self._suffix or ""
        if self._key is not None:
            # An id derives from name and key, so no index is needed: try the key under each name.
            names = {self._lane.name} if self._lane.name else {lane.name for lane in self._lanes()}
            return [found for name in names if (found := keyed_id(name, self._key)).endswith(suffix)]
        if len(suffix) in (0, _ID_LENGTH):
            return [suffix] if suffix else None
        return [found for ids, _ in indexes.ids_ending(self._session, suffix) for found in ids]

    def _lanes(self) -> list[Lane]:
        lanes, wanted = self._session.call(lambda store: store.queue_counts()).lanes, self._lane
        return [one for one in lanes if wanted.queue in (None, one.queue) and wanted.name in (None, one.name)]

    def _lane_queries(self, status: Status | None) -> list[Query]:
        query, due = replace(self._lane, status=status), self._wanted.due
        if due is None:
            if status is None and isinstance(self._wanted.error, str):
                # Most tasks are completed ones, and those have no error.
                return [replace(query, status=other) for other in Status if other is not Status.COMPLETED]
            return [query]
        pending = [one for one in PENDING if status in (None, one)]
        # No index tells due tasks from the others, but the counts tell which lanes have any.
        by_lane = [
            Query(one, lane.queue, lane.name)
            for lane in self._lanes()
            if (sum(lane.counts.get(one, 0) for one in PENDING) - lane.delayed if due else lane.delayed)
            for one in pending
            if lane.counts.get(one)
        ]
        few = len(by_lane) <= _MAX_LANE_QUERIES
        return by_lane if few else [replace(query, status=one) for one in pending]

    def _has_only(self, *fields: str) -> bool:
        return replace(self._wanted, **dict.fromkeys(fields)) == Selection()

    def scan(self, limit: int, examine: int | None = None, slim: bool = False) -> Scan:
        """Return up to `limit` of the tasks, having looked at no more than `examine`."""
        # Where one index lists just the wanted tasks, they are read whole at once.
        exact = any(self._has_only(*some) for some in (("status", "queue", "name"), ["tag"], ["root_id"]))
        found: list[Record] = []
        examined, last, following = 0, 0, None
        for record in self.candidates(self.status, limit + 1, slim or not exact):
            matches = self.matches(record)
            if examined == examine or (matches and len(found) == limit):
                following = str(last)
                break
            examined, last = examined + 1, record.seq
            if matches:
                found.append(record)
        if not (slim or exact):
            whole = fetch(self._session, [record.id for record in found])
            found = [record for record in whole if record and self.matches(record)]
        return Scan([views.task(record) for record in found], examined, following)

    def count(self, statuses: Sequence[Status] | None = None) -> int:
        """Return how many of the tasks there are, or how many have one of these statuses."""
        if self.has_maintained_count:
            counted = statuses or ([self.status] if self.status else Status)
            return sum(lane.counts.get(status, 0) for lane in self._lanes() for status in counted)
        passes: Sequence[Status | None] = statuses or (self.status,)
        return sum(
            status in (None, record.status) and self.matches(record)
            for status in passes
            for record in self.candidates(status, BATCH_SIZE)
        )

    @property
    def has_maintained_count(self) -> bool:
        """Whether the store's counts of each lane and status answer `count`."""
        return self._has_only("status", "queue", "name")


def by_short_id(session: StoreSession, short_id: str, cursor: str | None) -> Page:
    """Search a bounded part of the ids, where `Search` would go through them all."""
    calls = indexes.ids_ending(session, _read_short_id(short_id), indexes.as_start(cursor))
    some = list(islice(calls, _SHORT_ID_CALLS))
    found = filter(None, fetch(session, list({one for ids, _ in some for one in ids}), slim=True))
    tasks = [views.task(record) for record in sorted(found, key=lambda record: -record.seq)]
    return Page(tasks, indexes.as_cursor(some[-1][1]))


def _is_in_run(record: Record, root: str) -> bool:
    return ROOT + root in record.labels if record.spawned_by else record.id == root


def _blocks_its_line(record: Record) -> bool:
    return record.status is Status.DEAD_LETTER and record.order_position is not None


def _bound(field: str, given: datetime | None) -> int | None:
    return None if given is None else validation.instant(field, given, clamp=True)


def _error_test(error: object) -> Callable[[TaskError | None], bool] | None:
    if isinstance(error, type):  # A class is callable too, and as a test it would match every task.
        raise InvalidTask(f"error: expected text to find, got a class; pass {error.__name__!r}")
    if error is None or callable(error):
        return error
    text = validation.text("error", error, 5_000).casefold()
    return lambda found: found is not None and text in str(found).casefold()


def _read_root(given: object) -> str:
    root_id = given_id(given)
    if not (isinstance(root_id, str) and is_id(root_id)):
        raise InvalidTask(f"root_id: expected a task, a ref or a whole id, got {shown(given)}")
    return root_id


def _read_short_id(given: object) -> str:
    # The dashboard writes a short id after an ellipsis, which may have been copied with it.
    suffix = validation.text("short_id", given).strip().lstrip("….").lower()
    if not re.fullmatch(f"[0-9a-f]{{4,{_ID_LENGTH}}}", suffix):
        raise InvalidTask(
            f"short_id: expected the last 4 to {_ID_LENGTH} hex digits of an id, got {shown(given)}"
        )
    return suffix


def _read_cursor(cursor: str | None) -> int:
    if cursor is None:
        return indexes.NO_BOUND
    if not (isinstance(cursor, str) and re.fullmatch("[0-9]{1,15}", cursor)):
        raise indexes.bad_cursor(cursor)
    return int(cursor)


def _read_as_of(as_of: str | None) -> tuple[int, int | None]:
    if as_of is None:
        return indexes.NO_BOUND, None
    if not (isinstance(as_of, str) and (found := re.fullmatch("([0-9]{1,15})-([0-9]{1,18})", as_of))):
        raise InvalidTask(f"as_of: {shown(as_of)} is not from a count; count again")
    return int(found[1]), int(found[2])
