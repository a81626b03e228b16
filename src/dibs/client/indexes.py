"""Reading a store's indexes, which all list tasks by seq. docs/internals/operating.md has the reasoning."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from operator import methodcaller
from zlib import crc32

from msgspec.structs import replace

from dibs.client.session import StoreSession
from dibs.core.queries import Query
from dibs.core.records import BATCH_SIZE, Record
from dibs.errors import InvalidTask, shown

NO_BOUND = 10**15 - 1  # This is above every seq.
_TURNS_PER_COMPARISON = 10


class Walk:
    """One pass from the newest task to the oldest, over indexes that each list all of the wanted tasks.

    So a page of any one index settles every seq that it spans, and the others need not read that stretch.
    """

    def __init__(self, session: StoreSession, before: int, page: int, slim: bool) -> None:
        self._session = session
        self._before = before  # Every task from this seq up has been dealt with.
        self._page = min(page, BATCH_SIZE)
        self._slim = slim

    def index(self, queries: Iterable[Query], known: Iterable[Record | None] = ()) -> Iterator[Record]:
        """Return the tasks of these queries and the known ones as one index, which reads only on demand."""
        listed = sorted(filter(None, known), key=_newest_first)
        merged = heapq.merge(listed, *map(self._read, queries), key=_newest_first)
        return (record for record in merged if record.seq < self._before)

    def records(
        self, indexes: Sequence[Iterator[Record]], since: int | None, until: int | None
    ) -> Iterator[Record]:
        """Yield, newest first, at least those tasks that are in all the indexes and the period."""
        reach: dict[Iterator[Record], float] = {}  # the seqs that each task of its latest page spanned
        turns, read = count(), 0
        for lowest, highest in self._seq_ranges(since, until):
            self._before = min(self._before, highest + 1)
            while self._before > lowest:
                # The sparsest index may be another one further down, so each is tried again now and then.
                if next(turns) % _TURNS_PER_COMPARISON == 0:
                    reach = dict.fromkeys(indexes, math.inf)
                index = max(reach, key=reach.__getitem__)
                first, taken = 0, 0
                for record in islice(index, self._page):
                    first, taken, self._before = first or record.seq, taken + 1, record.seq
                    yield record
                    if record.seq <= lowest:
                        break
                else:
                    if taken < self._page:
                        return
                reach[index] = (first - self._before + 1) / taken
                # Pages grow so that a long walk takes few calls, but slowly, as most of the last is wasted.
                read += taken
                self._page = min(max(self._page, read // 2), BATCH_SIZE)

    def _read(self, query: Query) -> Iterator[Record]:
        before = self._before
        while True:
            wanted = replace(query, before=min(before, self._before), limit=self._page, slim=self._slim)
            page = self._session.call(methodcaller("find", wanted))
            if not page:  # A page may be short because of its size, so only an empty one is the last.
                return
            yield from page
            before = page[-1].seq

    def _seq_ranges(self, since: int | None, until: int | None) -> Iterator[tuple[int, int]]:
        if since is None and until is None:
            yield 0, NO_BOUND
            return
        before: int | None = self._before
        while before is not None:
            found = self._session.call(methodcaller("seq_ranges", since, until, min(before, self._before)))
            yield from found.ranges
            before = found.before


def _newest_first(record: Record) -> int:
    return -record.seq


def ids_ending(
    session: StoreSession, suffix: str, start: str | None = ""
) -> Iterator[tuple[list[str], str | None]]:
    """Look through every id. For each call to the store, yield the matches and the `start` of the next."""
    while start is not None:
        ids, start = session.call(methodcaller("ids_ending", suffix, start))
        yield ids, start


def as_cursor(start: str | None) -> str | None:
    """Wrap a store's `start`, which may be any text and which the store trusts, for a user to hand back."""
    return None if start is None else f"{crc32(start.encode()):08x}{start.encode().hex()}"


def as_start(cursor: str | None) -> str:
    if cursor is None:
        return ""
    with suppress(TypeError, ValueError):
        if as_cursor(start := bytes.fromhex(cursor[8:]).decode()) == cursor:
            return start
    raise bad_cursor(cursor)


def bad_cursor(cursor: object) -> InvalidTask:
    return InvalidTask(f"cursor: {shown(cursor)} is not from a page; pass page.cursor as it is")
