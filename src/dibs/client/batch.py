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
from dibs.client.session import Link
from dibs.client.threads import call_store
from dibs.core import validation
from dibs.core.ids import derive, digest, new_origin
from dibs.core.options import MAX_BATCH
from dibs.core.records import STRIDE, Draft, Query, Record, Stored
from dibs.errors import InvalidTask, KeyConflict, TooLarge

__all__ = ["MAX_BYTES", "Batch", "open_batch", "send"]

# What one store call may carry and still be over long before any lease.
MAX_BYTES = 64 << 20
# How many pages of older tasks a resubmitted batch searches for the holder of a unique string.
_MAX_PAGES = 100

_REF = re.compile(rb'"\$task":"(\w+)"')

_current: ContextVar[Batch | None] = ContextVar("dibs_batch", default=None)


def open_batch(link: Link) -> Batch | None:
    """The innermost batch or step that is collecting tasks for this store."""
    batch = _current.get()
    while batch and not (batch.open and batch.link.shares_store_with(link)):
        batch = batch.outer
    return batch


class Batch:
    """Collects the tasks enqueued inside its `with` block, and stores them as it ends."""

    def __init__(self, link: Link, key: str | None = None, connection: Any = None) -> None:
        self.link = link
        self.open = False
        self.outer: Batch | None = None
        self.drafts: list[Draft] = []
        self._key = None if key is None else validation.text("key", key, validation.MAX_KEY)
        self._connection = connection
        self._members: list[Draft] = []
        self._renames: dict[str, list[Callable[[str], None]]] = {}
        self._uniques: set[str] = set()
        self._size = 0
        self._adding = threading.Lock()  # threads that copy the context share the batch

    def add(self, draft: Draft, connection: Any = None, rename: Callable[[str], None] | None = None) -> None:
        self.add_all([draft], connection)
        if rename:
            self.on_rename(draft, rename)

    def add_all(self, tasks: Sequence[Draft], connection: Any = None) -> None:
        """Add all of the drafts or none, since the caller may catch a refusal and go on."""
        with self._adding:
            self._check(tasks, connection)
            for draft in tasks:
                if self._key is not None and draft.digest is None:
                    draft.id = derive("batch", self._key, str(len(self.drafts)))
                    self._members.append(draft)
                if draft.unique:
                    self._uniques.add(draft.id)
                self._size += len(draft.payload)
                self.drafts.append(draft)

    def on_rename(self, draft: Draft, rename: Callable[[str], None]) -> None:
        """Call `rename` with the holder's id, if another task turns out to hold the draft's unique string."""
        if draft.unique:
            self._renames.setdefault(draft.id, []).append(rename)

    def _check(self, tasks: Sequence[Draft], connection: Any) -> None:
        if connection is not None and connection is not self._connection:
            raise InvalidTask(
                "connection: a batch or step stores its tasks itself; pass it to app.batch(connection=...)"
            )
        count = len(self.drafts) + len(tasks)
        if count > MAX_BATCH:
            raise TooLarge(f"batch: over the limit of {MAX_BATCH:,} tasks; split it")
        if count > 1 and self._size + sum(len(draft.payload) for draft in tasks) > MAX_BYTES:
            raise TooLarge(f"batch: its payloads are over the limit of {MAX_BYTES >> 20} MB; split it")
        new_uniques: set[str] = set()
        for draft in tasks:
            if self._uniques or new_uniques:
                named = [*draft.after, *map(bytes.decode, _REF.findall(draft.payload))]
                if not (self._uniques.isdisjoint(named) and new_uniques.isdisjoint(named)):
                    raise InvalidTask(
                        "after: a unique task cannot be a parent or an argument within its batch, since "
                        "another task may answer for it; enqueue it first"
                    )
            if draft.unique:
                new_uniques.add(draft.id)

    def begin(self) -> None:
        self.outer, self.open = _current.get(), True
        self._reset = _current.set(self)

    def end(self) -> None:
        self.open = False
        _current.reset(self._reset)

    def rename(self, aliases: dict[str, str]) -> None:
        for draft_id, holder in aliases.items():
            for rename in self._renames.get(draft_id, ()):
                rename(holder)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end()
        if kind is None and self._ready():
            self._answered(send(self.link, self.drafts, self._connection))

    async def __aenter__(self) -> None:
        self.begin()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end()
        if kind is not None:
            return
        # Only a batch with a key reads the store to decide.
        if await call_store(self.link, self._ready) if self._members else self._ready():
            self._answered(await asend(self.link, self.drafts, self._connection))

    def _ready(self) -> bool:
        """Whether the drafts are still this batch's to send."""
        if not self.drafts or (self._members and self._submitted_before()):
            return False
        outer = open_batch(self.link)
        if outer is None:
            return True
        if outer._key is not None and self._key is None:
            raise InvalidTask("key: a batch inside a batch with a key needs a key too")
        outer.add_all(self.drafts, self._connection)
        for draft_id, renames in self._renames.items():
            outer._renames.setdefault(draft_id, []).extend(renames)
        return False

    def _submitted_before(self) -> bool:
        # Every member carries the whole graph's digest, so any one that is still kept can vouch for it,
        # and those that retention has deleted are not made again.
        whole = derive(*(f"{d.id} {d.name} {digest(d.payload)} {d.after}" for d in self.drafts))
        origin = new_origin()
        for member in self._members:
            member.digest, member.origin = whole, origin
        if self._connection is not None:
            return False  # another connection would not see the caller's transaction, and may wait on it
        kept = list(filter(None, fetch(self.link, [member.id for member in self._members], slim=True)))
        if not kept:
            return False
        if kept[0].digest != whole:
            raise KeyConflict(kept[0].id)
        uniques = [draft for draft in self.drafts if draft.unique]
        records = fetch(self.link, [draft.id for draft in uniques], slim=True)
        absent = [draft for draft, record in zip(uniques, records, strict=True) if record is None]
        self.rename(_first_holders(self.link, absent, kept[-1]))
        return True

    def _answered(self, stored: Stored) -> None:
        answers = zip(self.drafts, stored.records, strict=True)
        self.rename({draft.id: record.id for draft, record in answers if record and record.id != draft.id})


def _first_holders(link: Link, absent: list[Draft], member: Record) -> dict[str, str]:
    """For each absent draft, the task that held its unique string when `member`'s batch was stored.

    The store does not record that answer. It is the older task that has the string and had not ended by then.
    A draft with no such task was stored itself, or its holder was, and has been deleted since.
    """
    wanted = {draft.unique for draft in absent}
    holders: dict[str | None, str] = {}
    # A holder nearly always has the draft's own name, and that search is much narrower.
    for name in [*{draft.name for draft in absent}, None]:
        pages = _pages_before(link, member.seq + 1, name)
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
    return {draft.id: holders[draft.unique] for draft in absent if draft.unique in holders}


def _pages_before(link: Link, seq: int, name: str | None) -> Iterator[list[Record]]:
    """Tasks that were enqueued before `seq`, newest first."""
    query = Query(name=name, before=seq, limit=STRIDE, slim=True)
    while page := link.call(lambda store: store.find(query)):
        yield page
        query.before = page[-1].seq
