"""`Batch`: tasks that are stored together or not at all."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from dibs.client.collector import Block, Collector, open_collector
from dibs.client.enlisting import enlist
from dibs.client.reading import fetch
from dibs.client.sending import asend, send
from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.core import validation
from dibs.core.ids import derive, digest, new_origin
from dibs.core.queries import Query
from dibs.core.records import BATCH_SIZE, InsertParams, Record, Stored
from dibs.errors import InvalidTask, KeyConflict

# How many pages of older tasks a resubmitted batch searches for the one that answered for a member.
_MAX_PAGES = 100


class Batch:
    """The context manager that `App.batch` returns, for `with` or `async with`.

    It stores the tasks that were enqueued inside the block when the block ends, or none if the block raises.
    """

    def __init__(self, session: StoreSession, key: str | None = None, connection: Any = None) -> None:
        key = None if key is None else validation.text("key", key, validation.MAX_KEY)
        self._session = session
        self._connection = connection
        self._tasks = Collector(key=key, connection=connection, is_batch=True)

    def __enter__(self) -> None:
        self._open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._block.__exit__(kind, None, None)
        if kind is None and self._prepare():
            self._replace_ids(send(self._session, self._tasks.inserts, self._connection))
            self._tasks.finish()

    async def __aenter__(self) -> None:
        self._open()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._block.__exit__(kind, None, None)
        if kind is not None:
            return
        if framework := self._session.framework:
            unsent = await framework.call(self._prepare)
        else:
            # Only a batch with a key reads the store while it prepares, so no other needs a thread for that.
            unsent = (
                await call_store(self._session, self._prepare) if self._tasks.members else self._prepare()
            )
        if unsent:
            self._replace_ids(await asend(self._session, self._tasks.inserts, self._connection))
            if self._tasks.has_actions:
                await framework.call(self._tasks.finish) if framework else self._tasks.finish()

    def _open(self) -> None:
        self._block = Block(self._session, collector=self._tasks).__enter__()

    def _prepare(self) -> bool:
        """Return whether there are tasks to send. An open transaction or an outer batch may take them."""
        tasks = self._tasks
        if not tasks.inserts or (tasks.members and self._was_stored_before()):
            tasks.finish()
            return False
        outer = open_collector(self._session)
        if outer and outer.key is not None and tasks.key is None:
            raise InvalidTask("key: a batch inside a batch with a key needs a key too")
        if enlisted := enlist(self._session, tasks.inserts, self._connection):
            self._replace_ids(enlisted.stored)
            enlisted.ids.adopt_setters(tasks)
            if tasks.has_actions:
                enlisted.then(tasks.finish)
        elif outer:
            outer.add(tasks.inserts, self._connection)
            outer.adopt_setters(tasks)
            if tasks.has_actions:
                outer.when_stored(tasks.inserts[0], tasks.finish)
        return not (enlisted or outer)

    def _was_stored_before(self) -> bool:
        # Every member carries a digest of the whole batch. Any one that is still kept then proves that the
        # batch was stored, so members that retention has deleted are not created again.
        inserts, members = self._tasks.inserts, self._tasks.members
        whole = derive(*(f"{task.id} {task.name} {digest(task.payload)} {task.after}" for task in inserts))
        origin = new_origin()
        for member in members:
            # A debounced member may leave no task of its own, only the store's receipt. With an origin that
            # repeats, that receipt keeps a resubmission from putting old arguments over newer ones.
            member.digest, member.origin = whole, int(whole[:12], 16) if member.debounce else origin
        if self._connection is not None:
            # A read on another connection would not see the caller's transaction, and might wait for it.
            return False
        kept = list(filter(None, fetch(self._session, [member.id for member in members], slim=True)))
        if not kept:
            return False
        if kept[0].digest != whole:
            raise KeyConflict(kept[0].id)
        shared = [params for params in inserts if _shared_key(params)]
        records = fetch(self._session, [params.id for params in shared], slim=True)
        absent = [params for params, record in zip(shared, records, strict=True) if record is None]
        self._tasks.replace_ids(_first_holders(self._session, absent, kept[-1]))
        return True

    def _replace_ids(self, stored: Stored) -> None:
        answers = zip(self._tasks.inserts, stored.records, strict=True)
        self._tasks.replace_ids({params.id: record.id for params, record in answers if record})


def _shared_key(task: InsertParams | Record) -> object:
    """Return what lets one task answer for another: a unique string, or a name and a debounce key."""
    return (task.name, task.debounce) if task.debounce else task.unique


def _first_holders(session: StoreSession, absent: list[InsertParams], member: Record) -> dict[str, str]:
    """Map each absent task's id to the task that held its shared key when the batch was first stored.

    The store does not record which task that was, so this searches for an older task that has the key and
    had not ended by then. It finds none if the holder, or the absent task itself, has been deleted since.
    """
    wanted = {_shared_key(params) for params in absent}
    holders: dict[object, str] = {}
    # A holder nearly always has the same name as its duplicate, so that narrower search comes first.
    for name in [*{params.name for params in absent}, None]:
        pages = _pages_before(session, member.seq + 1, name)
        searched = 0
        while len(holders) < len(wanted) and searched < _MAX_PAGES and (page := next(pages, None)):
            searched += 1
            for task in page:
                key = _shared_key(task)
                if key in wanted and (task.finished_at or member.created_at) >= member.created_at:
                    holders.setdefault(key, task.id)
    if len(holders) < len(wanted) and searched == _MAX_PAGES:
        warnings.warn(
            "this batch was stored before, and the task that answered a unique or debounced member is too "
            "far back to find, so that ref names no task; enqueue such tasks outside a batch with a key",
            RuntimeWarning,
            stacklevel=5,
        )
    return {params.id: holder for params in absent if (holder := holders.get(_shared_key(params)))}


def _pages_before(session: StoreSession, seq: int, name: str | None) -> Iterator[list[Record]]:
    """Yield the tasks that were enqueued before `seq`, newest first."""
    query = Query(name=name, before=seq, limit=BATCH_SIZE, slim=True)
    while page := session.call(lambda store: store.find(query)):
        yield page
        query.before = page[-1].seq
