"""Tasks that are stored together or not at all."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from dibs.client.reading import fetch
from dibs.client.sending import asend, send
from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.core import validation
from dibs.core.ids import derive, digest, new_origin
from dibs.core.options import MAX_BATCH
from dibs.core.records import BATCH_SIZE, InsertParams, Query, Record, Stored
from dibs.errors import InvalidTask, KeyConflict, TooLarge

__all__ = ["MAX_BYTES", "Batch", "open_batch", "send"]

# What one store call may carry and still be over long before any lease.
MAX_BYTES = 64 << 20
# How many pages of older tasks a resubmitted batch searches for the holder of a unique string.
_MAX_PAGES = 100

_REF = re.compile(rb'"\$task":"(\w+)"')

_current: ContextVar[Batch | None] = ContextVar("dibs_batch", default=None)


def open_batch(session: StoreSession) -> Batch | None:
    """The innermost batch or step that is collecting tasks for this store."""
    batch = _current.get()
    while batch and not (batch.open and batch.session.shares_store_with(session)):
        batch = batch.outer
    return batch


class Batch:
    """Collects the tasks enqueued inside its `with` block, and stores them as it ends."""

    def __init__(self, session: StoreSession, key: str | None = None, connection: Any = None) -> None:
        self.session = session
        self.open = False
        self.outer: Batch | None = None
        self.inserts: list[InsertParams] = []
        self._key = None if key is None else validation.text("key", key, validation.MAX_KEY)
        self._connection = connection
        self._members: list[InsertParams] = []
        self._renames: dict[str, list[Callable[[str], None]]] = {}
        self._uniques: set[str] = set()
        self._size = 0
        self._adding = threading.Lock()  # threads that copy the context share the batch

    def add(
        self, params: InsertParams, connection: Any = None, rename: Callable[[str], None] | None = None
    ) -> None:
        self.add_all([params], connection)
        if rename:
            self.on_rename(params, rename)

    def add_all(self, tasks: Sequence[InsertParams], connection: Any = None) -> None:
        """Add all of the drafts or none, since the caller may catch a refusal and go on."""
        with self._adding:
            self._check(tasks, connection)
            for params in tasks:
                if self._key is not None and params.digest is None:
                    params.id = derive("batch", self._key, str(len(self.inserts)))
                    self._members.append(params)
                if params.unique:
                    self._uniques.add(params.id)
                self._size += len(params.payload)
                self.inserts.append(params)

    def on_rename(self, params: InsertParams, rename: Callable[[str], None]) -> None:
        """Call `rename` with the holder's id, if another task turns out to hold the draft's unique string."""
        if params.unique:
            self._renames.setdefault(params.id, []).append(rename)

    def _check(self, tasks: Sequence[InsertParams], connection: Any) -> None:
        if connection is not None and connection is not self._connection:
            raise InvalidTask(
                "connection: a batch or step stores its tasks itself; pass it to app.batch(connection=...)"
            )
        count = len(self.inserts) + len(tasks)
        if count > MAX_BATCH:
            raise TooLarge(f"batch: over the limit of {MAX_BATCH:,} tasks; split it")
        if count > 1 and self._size + sum(len(params.payload) for params in tasks) > MAX_BYTES:
            raise TooLarge(f"batch: its payloads are over the limit of {MAX_BYTES >> 20} MB; split it")
        new_uniques: set[str] = set()
        for params in tasks:
            if self._uniques or new_uniques:
                named = [*params.after, *map(bytes.decode, _REF.findall(params.payload))]
                if not (self._uniques.isdisjoint(named) and new_uniques.isdisjoint(named)):
                    raise InvalidTask(
                        "after: a unique task cannot be a parent or an argument within its batch, since "
                        "another task may answer for it; enqueue it first"
                    )
            if params.unique:
                new_uniques.add(params.id)

    def begin(self) -> None:
        self.outer, self.open = _current.get(), True
        self._reset = _current.set(self)

    def end(self) -> None:
        self.open = False
        _current.reset(self._reset)

    def rename(self, aliases: dict[str, str]) -> None:
        for proposed_id, holder in aliases.items():
            for rename in self._renames.get(proposed_id, ()):
                rename(holder)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end()
        if kind is None and self._ready():
            self._answered(send(self.session, self.inserts, self._connection))

    async def __aenter__(self) -> None:
        self.begin()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end()
        if kind is not None:
            return
        # Only a batch with a key reads the store to decide.
        if await call_store(self.session, self._ready) if self._members else self._ready():
            self._answered(await asend(self.session, self.inserts, self._connection))

    def _ready(self) -> bool:
        """Whether the drafts are still this batch's to send."""
        if not self.inserts or (self._members and self._submitted_before()):
            return False
        outer = open_batch(self.session)
        if outer is None:
            return True
        if outer._key is not None and self._key is None:
            raise InvalidTask("key: a batch inside a batch with a key needs a key too")
        outer.add_all(self.inserts, self._connection)
        for proposed_id, renames in self._renames.items():
            outer._renames.setdefault(proposed_id, []).extend(renames)
        return False

    def _submitted_before(self) -> bool:
        # Every member carries the whole graph's digest, so any one that is still kept can vouch for it,
        # and those that retention has deleted are not made again.
        whole = derive(*(f"{d.id} {d.name} {digest(d.payload)} {d.after}" for d in self.inserts))
        origin = new_origin()
        for member in self._members:
            member.digest, member.origin = whole, origin
        if self._connection is not None:
            return False  # another connection would not see the caller's transaction, and may wait on it
        kept = list(filter(None, fetch(self.session, [member.id for member in self._members], slim=True)))
        if not kept:
            return False
        if kept[0].digest != whole:
            raise KeyConflict(kept[0].id)
        uniques = [params for params in self.inserts if params.unique]
        records = fetch(self.session, [params.id for params in uniques], slim=True)
        absent = [params for params, record in zip(uniques, records, strict=True) if record is None]
        self.rename(_first_holders(self.session, absent, kept[-1]))
        return True

    def _answered(self, stored: Stored) -> None:
        answers = zip(self.inserts, stored.records, strict=True)
        self.rename({params.id: record.id for params, record in answers if record and record.id != params.id})


def _first_holders(session: StoreSession, absent: list[InsertParams], member: Record) -> dict[str, str]:
    """For each absent draft, the task that held its unique string when `member`'s batch was stored.

    The store does not record that answer. It is the older task that has the string and had not ended by then.
    A draft with no such task was stored itself, or its holder was, and has been deleted since.
    """
    wanted = {params.unique for params in absent}
    holders: dict[str | None, str] = {}
    # A holder nearly always has the draft's own name, and that search is much narrower.
    for name in [*{params.name for params in absent}, None]:
        pages = _pages_before(session, member.seq + 1, name)
        searched = 0
        while len(holders) < len(wanted) and searched < _MAX_PAGES and (page := next(pages, None)):
            searched += 1
            for task in page:
                if task.unique in wanted and (task.finished_at or member.created_at) >= member.created_at:
                    holders.setdefault(task.unique, task.id)
    if len(holders) < len(wanted) and searched == _MAX_PAGES:
        warnings.warn(
            "this batch was stored before, and the task that answered one of its unique members is too far "
            "back to find, so that ref names no task; enqueue unique tasks outside a batch with a key",
            RuntimeWarning,
            stacklevel=5,
        )
    return {params.id: holders[params.unique] for params in absent if params.unique in holders}


def _pages_before(session: StoreSession, seq: int, name: str | None) -> Iterator[list[Record]]:
    """Tasks that were enqueued before `seq`, newest first."""
    query = Query(name=name, before=seq, limit=BATCH_SIZE, slim=True)
    while page := session.call(lambda store: store.find(query)):
        yield page
        query.before = page[-1].seq
