"""Cancelling, replaying, deleting or signalling the tasks that a search finds, a batch at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from dibs.client import changes, key_values
from dibs.client.claims import as_id, finish_cascades
from dibs.client.search import PENDING, Search, Selection, as_of_now, next_seq
from dibs.client.session import StoreSession
from dibs.core.ids import derive, new_id
from dibs.core.records import (
    BATCH_SIZE,
    FORKING,
    RESEND_WINDOW,
    SIGNAL,
    Action,
    Change,
    Record,
    Status,
    Verdict,
)
from dibs.errors import InvalidState, InvalidTask, TaskNotFound, shown

Verb = Literal["cancel", "replay", "purge"]

# A change goes through the statuses in these orders. Dependents come first, which frees their parents, and
# keeps the cancellation of a parent from stopping them instead.
_UNFINISHED = [Status.WAITING, *PENDING, Status.RUNNING]
_FINAL = [Status.UPSTREAM_FAILED, Status.CANCELLED, Status.DEAD_LETTER, Status.COMPLETED]
_VERBS = {"cancel": ("cancelled", _UNFINISHED), "replay": ("replayed", _FINAL), "purge": ("purged", _FINAL)}
_MOVED_ON = "it had changed or gone by the time that it was reached"


class BulkProgress(Struct, frozen=True):
    """How far a change to many tasks has got."""

    changed: int = 0
    """How many tasks it has changed."""
    refused: dict[str, int] = {}
    """How many matching tasks it could not change, by the reason."""


class SelectionCount(Struct, frozen=True):
    """How many tasks a selection had at one moment."""

    count: int
    """The number of tasks."""
    as_of: str
    """That moment. A change whose selection has this as its `as_of` acts on no newer task."""


def _statuses(verb: Verb, status: Status | None) -> list[Status]:
    if verb not in _VERBS:
        raise InvalidTask(f"action: must be one of {', '.join(_VERBS)}, got {shown(verb)}")
    done, allowed = _VERBS[verb]
    if status is None:
        return [Status.DEAD_LETTER] if verb == "replay" else allowed
    if status not in allowed:
        raise InvalidTask(f"status: {status} tasks cannot be {done}; choose from {', '.join(allowed)}")
    return [status]


def count(session: StoreSession, wanted: Selection, verb: Verb | None) -> SelectionCount:
    search = Search(session, wanted)
    statuses = verb and _statuses(verb, search.status)
    # The `as_of` comes first, so that every task which it covers is there to be counted.
    as_of = wanted.as_of or as_of_now(session)
    if not search.has_maintained_count:
        search = Search(session, replace(wanted, as_of=as_of))
    return SelectionCount(search.count(statuses), as_of)


def _search(session: StoreSession, wanted: Selection) -> Search:
    search = Search(session, wanted)
    # Tasks enqueued from here on are not among those that the caller meant.
    search.before = min(search.before, next_seq(session))
    return search


def _batches(search: Search, status: Status) -> Iterator[list[Record]]:
    """Yield the matches among each `BATCH_SIZE` tasks, even if there are none, so that progress shows."""
    records = search.candidates(status, BATCH_SIZE)
    while some := list(islice(records, BATCH_SIZE)):
        yield [record for record in some if record.status is status and search.matches(record)]


def change(
    session: StoreSession, verb: Verb, wanted: Selection, *, reason: str | None = None, fresh: bool = False
) -> Iterator[BulkProgress]:
    """Check the request now, and return an iterator that makes the change and gives the totals so far."""
    error = changes.cancellation(reason) if verb == "cancel" else None
    search = _search(session, wanted)
    statuses = _statuses(verb, search.status)
    replay = Action.REPLAY_FRESH if fresh else Action.REPLAY
    action = {"cancel": Action.CANCEL, "replay": replay, "purge": Action.DELETE}[verb]
    verdicts: Counter[Verdict] = Counter()
    matched = 0

    def batches(status: Status) -> Iterator[list[Record]]:
        nonlocal matched
        for batch in _batches(search, status):
            matched += len(batch)
            yield batch

    def progress(superseded: int = 0) -> BulkProgress:
        refused = Counter({"a newer task with its debounce key took its place": superseded})
        for verdict, tasks in verdicts.items():
            if verdict is not Verdict.OK:
                refused[changes.REFUSALS.get(verdict, _MOVED_ON)] += tasks
        return BulkProgress(verdicts[Verdict.OK], dict(+refused))

    def one_pass() -> Iterator[BulkProgress]:
        for status in statuses:
            # A task that goes from one unfinished status to another is still to be cancelled.
            guard = search.status if verb == "cancel" else status
            # A batch is newest first, which cancels or deletes dependents before their parents.
            newest_first = ([record.id for record in batch] for batch in batches(status))
            for ids in replay_order(batches(status)) if verb == "replay" else newest_first:
                for start in range(0, len(ids) or 1, BATCH_SIZE):
                    some = ids[start : start + BATCH_SIZE]
                    request = Change(new_id(), action, some, error, guard, search.older_than)
                    verdicts.update(changes.send(session, request))
                    yield progress()

    def run() -> Iterator[BulkProgress]:
        changed = 0
        yield from one_pass()
        # Deleting a dependent frees its parents, which the pass may have reached first.
        while verb == "purge" and verdicts[Verdict.OK] > changed and verdicts[Verdict.NEEDED]:
            changed, verdicts[Verdict.NEEDED] = verdicts[Verdict.OK], 0
            yield from one_pass()
        # A task that was running may have gone back to a status that the pass had already been through.
        while verb == "cancel" and len(statuses) > 1:
            changed = verdicts[Verdict.OK]
            yield from one_pass()
            if verdicts[Verdict.OK] == changed:
                break
        finish_cascades(session)
        yield progress(superseded=matched - verdicts.total() if verb == "replay" else 0)

    return run()


def change_all(
    session: StoreSession,
    verb: Verb,
    wanted: Selection,
    request_id: str | None,
    *,
    reason: str | None = None,
    fresh: bool = False,
) -> int:
    """Run a change to its end, and return how many tasks it changed."""

    def run(as_of: str | None) -> int:
        progress = change(session, verb, replace(wanted, as_of=as_of), reason=reason, fresh=fresh)
        return max(totals.changed for totals in progress)

    if request_id is None:
        return run(None)
    filters = astuple(replace(wanted, root_id=wanted.root_id and as_id(wanted.root_id)))
    kind = f"request:{derive(verb, request_id, *map(str, filters))}"

    def first_value(name: str, make: Callable[[], str]) -> str:
        """Return what the first call of this request stored under `name`. If this is that call, store it."""
        while True:
            if entry := session.call(lambda store: key_values.get(store, kind, name))[1]:
                return entry.value.decode()
            write = key_values.change(kind, name, make().encode(), RESEND_WINDOW, expect=0)
            key_values.send(session, [write])

    # The `as_of` is stored before any change, so a repeat of a call that was cut off does only the rest.
    return int(first_value("changed", lambda: str(run(first_value("as_of", lambda: as_of_now(session))))))


def replay_order(newest_first: Iterable[Iterable[Record]]) -> Iterator[list[str]]:
    """Yield the ids in these pages as they are to be replayed: in lists, each with its oldest task first.

    Of the tasks that share a debounce key it gives only the newest, since that has the latest arguments.
    """
    ids: list[str] = []
    debounced: set[tuple[str, str | None]] = set()
    ordered = False
    for page in newest_first:
        for record in page:
            if (record.name, record.debounce) not in debounced:
                ids.append(record.id)
            if record.debounce:
                debounced.add((record.name, record.debounce))
            ordered = ordered or record.order is not None
        # A replayed task joins the back of its line, so it has to wait for the older ones on later pages.
        if not ordered:
            yield ids[::-1]
            ids = []
    yield ids[::-1]


def awaited_signals(record: Record) -> list[str]:
    """Return the names of the signals that would wake the task now."""
    if record.status is not Status.WAITING:
        return []
    names = record.wait.signals if record.wait else [record.awaits or ""]
    return [name.removeprefix(SIGNAL) for name in names if name.startswith(SIGNAL) and name != FORKING]


def signal(session: StoreSession, wanted: Selection, name: str, value: bytes) -> Iterator[BulkProgress]:
    search = _search(session, wanted)

    def run() -> Iterator[BulkProgress]:
        sent = 0
        refused: Counter[str] = Counter()
        for batch in _batches(search, Status.WAITING):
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
