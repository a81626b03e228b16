"""Finding tasks, and cancelling, replaying or deleting what was found."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import methodcaller

from msgspec.structs import replace

from dibs.client.claims import as_id, finish_cascades, require
from dibs.client.reading import fetch
from dibs.client.session import StoreSession
from dibs.core import codec, validation
from dibs.core.ids import derive, keyed_id, new_id
from dibs.core.model import TaskError
from dibs.core.options import TaskLike
from dibs.core.records import BATCH_SIZE, ROOT, SIGNAL, Action, Change, Query, Record, Status, Verdict
from dibs.errors import InvalidState, InvalidTask, TaskNotFound, shown

REFUSALS = {
    Verdict.UNIQUE_TAKEN: "another unfinished task holds its unique string; wait for that one, or cancel it",
    Verdict.SUCCESSOR_PENDING: "a task with its debounce key is pending; let that one run, or cancel it",
    Verdict.NEEDED: "an unfinished task needs its present result; wait for that one, or cancel it",
    Verdict.PARENT_GONE: "a task that it runs after is no longer kept; enqueue the work again",
    Verdict.PARENT_FAILED: "a task that it runs after has failed; replay that one, and this one is revived",
}
_REPLAYS = (Action.REPLAY, Action.REPLAY_FRESH)


def query(status: object, queue: str | None, name: str | None, root: TaskLike | None = None) -> Query:
    return Query(
        None if status is None else validation.status(status),
        None if queue is None else validation.text("queue", queue),
        None if name is None else validation.text("name", name),
        label=None if root is None else ROOT + as_id(root),
    )


def read_cursor(cursor: str | None) -> int | None:
    if cursor is None:
        return None
    if not (isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise InvalidTask(f"cursor: {shown(cursor)} is not from a page; pass page.cursor as it is")
    return int(cursor)


def find(session: StoreSession, wanted: Query, key: str | None) -> list[Record]:
    """Return a page of the matching tasks, newest first. Only an empty page shows that there are no more."""
    if key is None:
        return _find_in_run(session, wanted) if wanted.label else session.call(lambda s: s.find(wanted))
    # An id derives from name and key, so no index is needed: try the key under each name.
    validation.text("key", key, validation.MAX_KEY)
    names = (
        {wanted.name}
        if wanted.name
        else {lane.name for lane in session.call(lambda store: store.queue_counts()).lanes}
    )
    found = _matching(fetch(session, [keyed_id(name, key) for name in names], wanted.slim), wanted)
    return sorted(found, key=lambda record: -record.seq)


def _matching(records: Iterable[Record | None], wanted: Query) -> list[Record]:
    return [
        record
        for record in records
        if record
        and wanted.status in (None, record.status)
        and wanted.queue in (None, record.queue)
        and wanted.name in (None, record.name)
        and wanted.label in (None, *(record.labels if record.spawned_by else [ROOT + record.id]))
        and (wanted.before is None or record.seq < wanted.before)
    ]


def _find_in_run(session: StoreSession, wanted: Query) -> list[Record]:
    """A store searches by a label alone, so the other filters are applied here."""
    assert wanted.label
    filtered = bool(wanted.status or wanted.queue or wanted.name)
    size = BATCH_SIZE if filtered else wanted.limit
    by_label = Query(before=wanted.before, limit=size, slim=wanted.slim or filtered, label=wanted.label)
    found: list[Record] = []
    while not found and (page := session.call(lambda store: store.find(by_label))):
        found = _matching(page, wanted)[: wanted.limit]
        if filtered and not wanted.slim:
            found = _matching(fetch(session, [record.id for record in found]), wanted)
        by_label.before = page[-1].seq
    # The root has no label, and is older than all that it spawned.
    return found or _matching(fetch(session, [wanted.label.removeprefix(ROOT)], wanted.slim), wanted)


def pages(
    session: StoreSession, wanted: Query, key: str | None, most: int = sys.maxsize
) -> Iterator[list[Record]]:
    """Yield pages of the matching tasks, newest first and up to `most` in all."""
    while most > 0 and (page := find(session, replace(wanted, limit=min(most, BATCH_SIZE)), key)[:most]):
        yield page
        if key is not None:  # A search by key finds all of its matches at once.
            return
        wanted, most = replace(wanted, before=page[-1].seq), most - len(page)


def find_up_to(session: StoreSession, wanted: Query, key: str | None, most: int) -> list[Record]:
    return [record for page in pages(session, wanted, key, most) for record in page]


def cancellation(reason: str | None) -> bytes:
    if reason is not None and not isinstance(reason, str):
        raise InvalidTask(f"reason: expected a string, got {shown(reason)}")
    return codec.encode_error(TaskError("Cancelled", reason or "no reason was given"))


def send(session: StoreSession, change: Change) -> list[Verdict]:
    """Return the verdict on each task. A store may answer only some, so the rest go in further calls."""
    verdicts: list[Verdict] = []
    request = change.request
    while ids := change.ids[len(verdicts) : len(verdicts) + BATCH_SIZE]:
        verdicts += session.call(methodcaller("change", replace(change, request=request, ids=ids)))
        request = new_id()
    return verdicts


def change_one(
    session: StoreSession, action: Action, task_id: str, error: bytes | None, request_id: str | None
) -> Record:
    request = new_id() if request_id is None else derive(action, task_id, request_id)
    (verdict,) = send(session, Change(request, action, [task_id], error))
    finish_cascades(session)
    (record,) = fetch(session, [task_id])
    if record is None:
        raise TaskNotFound(task_id)
    verb = "cancel" if action is Action.CANCEL else "replay"
    if verdict is Verdict.OK or (verb == "cancel" and record.status is Status.CANCELLED):
        return record
    if verdict is Verdict.SUCCESSOR_PENDING and record.order_position is not None:
        raise InvalidState(
            f"cannot replay task {task_id}: a task with its debounce key is pending, and this dead "
            f"letter blocks the order key {record.order!r}; delete it to let that one run, or cancel that one"
        )
    state = f"it is {record.status} already" if verb == "cancel" else f"it is {record.status}, not final"
    raise InvalidState(f"cannot {verb} task {task_id}: {REFUSALS.get(verdict, state)}")


def delete(session: StoreSession, task_id: str, request_id: str | None) -> None:
    request = new_id() if request_id is None else derive(Action.DELETE, task_id, request_id)
    (verdict,) = send(session, Change(request, Action.DELETE, [task_id]))
    if verdict is Verdict.MISSING:
        raise TaskNotFound(task_id)
    if verdict is Verdict.NEEDED:
        raise InvalidState(
            f"cannot delete task {task_id}: a task that runs after it may still need it; replay this one, "
            "or first delete its dependents, which `inspect` lists"
        )
    if verdict is not Verdict.OK:
        raise InvalidState(f"cannot delete task {task_id}: it has not ended; cancel it first")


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


def change_many(
    session: StoreSession,
    action: Action,
    statuses: list[Status],
    wanted: Query,
    key: str | None = None,
    error: bytes | None = None,
    older_than: int | None = None,
) -> int:
    """Apply the action to each matching task, a page at a time, and return how many it changed."""
    newest = find(session, Query(limit=1, slim=True), None)
    # Tasks enqueued from here on are not among those that the caller meant.
    wanted = replace(wanted, before=newest[0].seq + 1 if newest else 0, slim=True)

    def one_pass() -> Counter[Verdict]:
        verdicts: Counter[Verdict] = Counter()
        for status in statuses:
            guard = None if action is Action.CANCEL and wanted.status is None else status
            found = pages(session, replace(wanted, status=status), key)
            # A page is newest first, which cancels or deletes dependents before their parents.
            newest_first = ([record.id for record in page] for page in found)
            for ids in replay_order(found) if action in _REPLAYS else newest_first:
                change = Change(new_id(), action, ids, error, status=guard, older_than=older_than)
                verdicts.update(send(session, change))
        return verdicts

    verdicts = one_pass()
    changed = verdicts[Verdict.OK]
    # Deleting a dependent frees its parents, which the pass may have reached first.
    while action is Action.DELETE and verdicts[Verdict.OK] and verdicts[Verdict.NEEDED]:
        verdicts = one_pass()
        changed += verdicts[Verdict.OK]
    finish_cascades(session)
    return changed


def signal_value(session: StoreSession, name: str, value: object) -> bytes:
    what = f"value of signal {name!r}"
    # A repeated signal is recognised by its JSON, and two processes may list one set in different orders.
    if isinstance(value, set | frozenset):
        raise InvalidTask(f"{what} is a set, which has no order; send a sorted list")
    return codec.encode_sent(value, what, session.max_result)


def signal(session: StoreSession, task_id: str, name: str, value: bytes) -> None:
    request = new_id()
    verdict = session.call(lambda store: store.signal(task_id, SIGNAL + name, value, request))
    if verdict is Verdict.CONFLICT:
        raise InvalidState(
            f"task {task_id} already has another value for {name!r}, and a signal can be sent only once; "
            "send each value under a name of its own"
        )
    if verdict is Verdict.TIMED_OUT:
        raise InvalidState(
            f"task {task_id} can no longer receive {name!r}: its wait timed out; "
            "once it has ended, replay it with fresh=True to have it wait again"
        )
    if verdict is Verdict.WRONG_STATE:
        raise InvalidState(f"task {task_id} has ended, so it cannot receive {name!r}; replay it first")
    require(verdict, task_id)
