"""Reading a task's stream. `app/emitting.py` writes it, and docs/internals/runs.md has the rules.

An entry of a stream is one or more lines of JSON: `[part, step, value]` for a chunk, and `[part, step]` for a
reset. Each reset is also in a second log, so that a reader can skip what has been withdrawn.
"""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from msgspec import Struct

from dibs.client import watch
from dibs.client.claims import known_id
from dibs.client.results import missing
from dibs.client.session import StoreSession
from dibs.client.waiters import LogWaiter
from dibs.core import codec
from dibs.core.events import Chunk
from dibs.core.records import Status
from dibs.core.writes import LogId, LogPage, LogQuery
from dibs.errors import InvalidState, InvalidTask, shown

STREAM = "stream"
RESETS = "resets"

_ENTRIES_PER_READ = 1_000
# An entry's position, and how many of its lines have been read, unless that is all of them.
_CURSOR = re.compile(r"([0-9]{1,18})(?:-([1-9][0-9]{0,8}))?")


class StreamPage(Struct, frozen=True):
    """The chunks of a stream that were read together."""

    chunks: list[Chunk]
    """There may be none."""
    ended_as: Status | None
    """The task's final status if this is the last page, and otherwise None."""


class StreamReader:
    """One reader's place in a stream. Whoever drives it waits for `waiter()`, and passes that to `chunks`."""

    def __init__(self, session: StoreSession, task: object, after: str | None) -> None:
        cursor = _CURSOR.fullmatch(after) if isinstance(after, str) else None
        if after is not None and not cursor:
            raise InvalidTask(f"after: expected the cursor of a chunk, got {shown(after)}")
        self.session = session
        self.task_id = known_id(task)
        self.ended_as: Status | None = None  # This is set once there are no more chunks.
        self.has_begun = False  # It has read the stream itself.
        self._position = int(cursor[1]) if cursor else 0
        self._lines_read = int(cursor[2] or 0) if cursor else 0
        self._began_with_none = not self._position
        self._read_at: float | None = None  # This is set while the reader has read all that there was.
        self._withdrawn: set[str] = set()
        self._resets_position: int | None = 0  # It is None once the resets have been read.

    def waiter(self) -> LogWaiter:
        if self._resets_position is not None:
            query = LogQuery(LogId(self.task_id, RESETS), self._resets_position, _ENTRIES_PER_READ)
            return LogWaiter(query, lambda _: True, math.inf)
        query = LogQuery(
            LogId(self.task_id, STREAM), self._position - bool(self._lines_read), _ENTRIES_PER_READ
        )
        return LogWaiter(query, self._is_news, math.inf, self._read_at)

    def chunks(self, waiter: LogWaiter) -> list[Chunk]:
        page = waiter.page
        if page.status is None:
            raise missing(self.session, self.task_id)
        is_all = not page.items or page.items[-1].position >= page.last
        if self._resets_position is not None:
            self._withdrawn.update(line[0] for item in page.items for line in self._lines(item.data))
            self._resets_position = None if is_all else page.items[-1].position
            return []
        self.has_begun = True
        if self._was_restarted(page):
            self._position, self._lines_read, self._read_at = 0, 0, None
            return [Chunk("0", None, reset=True)]
        self._read_at = waiter.read_at if is_all else None
        self.ended_as = page.status if is_all and page.status.final else None
        found = []
        for item in page.items:
            lines = self._lines(item.data)
            for count, (part, step, *value) in enumerate(lines[self._lines_read :], self._lines_read + 1):
                # A reader with a cursor may hold chunks of a withdrawn part, so it gets every reset.
                if part not in self._withdrawn or not (value or self._began_with_none):
                    cursor = f"{item.position}-{count}" if count < len(lines) else str(item.position)
                    found.append(Chunk(cursor, value[0] if value else None, step, not value, part))
            self._position, self._lines_read = item.position, 0
        return found

    def _is_news(self, page: LogPage) -> bool:
        is_over = page.status is None or page.status.final
        return bool(page.items) or is_over or not self.has_begun or self._was_restarted(page)

    def _was_restarted(self, page: LogPage) -> bool:
        """Whether the reader's place is in an earlier stream, which a fresh replay has deleted."""
        return self._position > 0 and not page.dropped < self._position <= page.last

    def _lines(self, entry: bytes) -> list[list[Any]]:
        lines = codec.decode_or_none(b"[%b]" % entry.rstrip().replace(b"\n", b","))
        if not (lines and all(type(line) is list and len(line) > 1 for line in lines)):
            raise InvalidState(f"the stream of task {self.task_id} has an entry that cannot be read")
        return list(lines)


def follow(reader: StreamReader) -> Iterator[Chunk]:
    while reader.ended_as is None:
        watch.wait(reader.session, waiter := reader.waiter())
        yield from reader.chunks(waiter)


async def afollow(reader: StreamReader) -> AsyncIterator[Chunk]:
    async for page in pages(reader):
        for chunk in page.chunks:
            yield chunk


async def pages(reader: StreamReader) -> AsyncIterator[StreamPage]:
    while reader.ended_as is None:
        await watch.await_answer(reader.session, waiter := reader.waiter())
        chunks = reader.chunks(waiter)
        if reader.has_begun:
            yield StreamPage(chunks, reader.ended_as)
