"""Tasks that are stored together or not at all."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from dibs import checks, drafts
from dibs.client import joining
from dibs.client.link import Link
from dibs.client.reading import fetch
from dibs.errors import InvalidTask, KeyConflict, TooLarge
from dibs.options import MAX_BATCH
from dibs.records import Draft, Stored

# What one store call may carry and still be over long before any lease.
MAX_BYTES = 64 << 20

_REF = re.compile(rb'"\$task":"(\w+)"')

_current: ContextVar[Batch | None] = ContextVar("dibs_batch", default=None)


def open_batch(link: Link) -> Batch | None:
    """The innermost batch or step that is collecting tasks for this store."""
    batch = _current.get()
    while batch and not (batch.open and batch.link.shares_store_with(link)):
        batch = batch.outer
    return batch


def send(link: Link, tasks: Sequence[Draft], connection: Any = None) -> Stored:
    if connection is None:
        return link.call(lambda store: store.enqueue(tasks))
    # Never resent: a failure has ended the caller's transaction, and only the caller can begin it again.
    return joining.enqueue(link.store, tasks, connection)


class Batch:
    """Collects the tasks enqueued inside its `with` block, and stores them as it ends."""

    def __init__(self, link: Link, key: str | None = None, connection: Any = None) -> None:
        self.link = link
        self.open = False
        self.outer: Batch | None = None
        self.drafts: list[Draft] = []
        self._key = None if key is None else checks.text("key", key, checks.MAX_KEY)
        self._connection = connection
        self._members: list[Draft] = []
        self._renames: dict[str, Callable[[str], None]] = {}
        self._uniques: set[str] = set()
        self._size = 0

    def add(self, draft: Draft, connection: Any = None, rename: Callable[[str], None] | None = None) -> None:
        """`rename` is told if a unique holder answers the draft."""
        if connection is not None and connection is not self._connection:
            raise InvalidTask(
                "connection: a batch or step stores its tasks itself; pass it to app.batch(connection=...)"
            )
        if len(self.drafts) >= MAX_BATCH:
            raise TooLarge(f"batch: over the limit of {MAX_BATCH:,} tasks; split it")
        if self._size + len(draft.payload) > MAX_BYTES and self.drafts:
            raise TooLarge(f"batch: its payloads are over the limit of {MAX_BYTES >> 20} MB; split it")
        if self._uniques and not self._uniques.isdisjoint(
            [*draft.after, *map(bytes.decode, _REF.findall(draft.payload))]
        ):
            raise InvalidTask(
                "after: a unique task cannot be a parent or an argument within its batch, since another "
                "task may answer for it; enqueue it first"
            )
        if self._key is not None and draft.digest is None:
            draft.id = drafts.derive("batch", self._key, str(len(self.drafts)))
            self._members.append(draft)
        if draft.unique:
            self._uniques.add(draft.id)
            if rename:
                self._renames[draft.id] = rename
        self._size += len(draft.payload)
        self.drafts.append(draft)

    def add_all(self, tasks: Sequence[Draft], connection: Any = None) -> None:
        """All or none, since the caller may catch the refusal and go on."""
        count, members, size = len(self.drafts), len(self._members), self._size
        try:
            for draft in tasks:
                self.add(draft, connection)
        except InvalidTask:
            del self.drafts[count:], self._members[members:]
            self._size = size
            raise

    def begin(self) -> None:
        self.outer, self.open = _current.get(), True
        self._reset = _current.set(self)

    def end(self) -> None:
        self.open = False
        _current.reset(self._reset)

    def rename(self, aliases: dict[str, str]) -> None:
        for draft_id, holder in aliases.items():
            if rename := self._renames.get(draft_id):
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
        from asyncio import to_thread

        self.end()
        if kind is None and await to_thread(self._ready):
            if self._connection is None:
                self._answered(await to_thread(send, self.link, self.drafts))
            else:
                self._answered(await joining.aenqueue(self.link.store, self.drafts, self._connection))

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
        outer._renames.update(self._renames)
        return False

    def _submitted_before(self) -> bool:
        # Every member carries the whole graph's digest, so any one that is still kept can vouch for it,
        # and those that retention has deleted are not made again.
        whole = drafts.derive(*(f"{d.id} {d.name} {drafts.digest(d.payload)} {d.after}" for d in self.drafts))
        origin = drafts.new_origin()
        for member in self._members:
            member.digest, member.origin = whole, origin
        if self._connection is not None:
            return False  # another connection would not see the caller's transaction, and may wait on it
        kept = next(filter(None, fetch(self.link, [member.id for member in self._members], slim=True)), None)
        if kept and kept.digest != whole:
            raise KeyConflict(kept.id)
        return kept is not None

    def _answered(self, stored: Stored) -> None:
        answers = zip(self.drafts, stored.records, strict=True)
        self.rename({draft.id: record.id for draft, record in answers if record and record.id != draft.id})
