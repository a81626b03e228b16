"""Reading and writing the store's key-value entries.

The functions that take a store make one try, and those that take a session resend.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller

from msgspec.structs import replace

from dibs.client.session import StoreSession
from dibs.core.ids import new_id
from dibs.core.key_values import KeyValue, KeyValuePage, KeyValueQuery, KeyValueWrite
from dibs.core.records import BATCH_SIZE, RESEND_WINDOW, InsertParams
from dibs.stores.contract import Store


def change(
    kind: str,
    name: str,
    value: bytes | None,
    ttl: int | None = None,
    expect: int | None = None,
    due_at: int | None = None,
    inserts: Sequence[InsertParams] = (),
) -> KeyValueWrite:
    """Return a write with a new version."""
    return KeyValueWrite(
        kind, name, value, int.from_bytes(os.urandom(6)) + 1, ttl, expect, due_at, (*inserts,)
    )


def put(
    store: Store,
    kind: str,
    name: str,
    value: bytes | None,
    ttl: int | None = None,
    expect: int | None = None,
    inserts: Sequence[InsertParams] = (),
) -> bool:
    """Write one entry if it has the version `expect`, and return whether it did."""
    return store.write_key_values([change(kind, name, value, ttl, expect, inserts=inserts)])[0]


def send(session: StoreSession, writes: Sequence[KeyValueWrite]) -> list[bool]:
    """Make each write at most once, though a try that the network held up may arrive after later writes."""
    requests = [replace(one, request=new_id()) for one in writes]
    return session.call(lambda store: store.write_key_values(requests))


def get(store: Store, kind: str, name: str) -> tuple[int, KeyValue | None]:
    """Return the store's time, and the entry if there is one."""
    page = store.read_key_values(KeyValueQuery(kind, names=(name,)))
    return page.now, next(iter(page.entries), None)


def now(store: Store) -> int:
    """Return the store's time."""
    return get(store, "none", "none")[0]


def named(store: Store, kind: str, names: Sequence[str]) -> tuple[int, dict[str, KeyValue]]:
    """Return the store's time at the last page, and those of these entries that exist."""
    found: dict[str, KeyValue] = {}
    while True:
        some = tuple(names[:BATCH_SIZE])
        page = store.read_key_values(KeyValueQuery(kind, names=some))
        found |= {entry.name: entry for entry in page.entries}
        names = names[some.index(page.entries[-1].name) + 1 if page.more else len(some) :]
        if not names:
            return page.now, found


def every(store: Store, kind: str) -> tuple[int, list[KeyValue]]:
    """Return the store's time at the last page, and all entries of a kind that has few, by name."""
    entries: list[KeyValue] = []
    while True:
        page = store.read_key_values(KeyValueQuery(kind, after=entries[-1].name if entries else ""))
        entries += page.entries
        if not page.more:
            return page.now, entries


def pages(
    session: StoreSession, kind: str, after: str = "", size: int = BATCH_SIZE
) -> Iterator[KeyValuePage]:
    """Yield the entries of a kind that may have many, by name."""
    while True:
        page = session.call(methodcaller("read_key_values", KeyValueQuery(kind, after=after, limit=size)))
        yield page
        if not page.more:
            return
        after = page.entries[-1].name


def once(session: StoreSession, request: str, write: Callable[[], bytes]) -> bytes:
    """Return `write()`, or the answer that any client got for the same `request` within `RESEND_WINDOW`.

    Two calls that overlap may both write, so use this only where that does no harm.
    """
    kind = f"request:{request}"
    if receipt := session.call(lambda store: get(store, kind, "answer"))[1]:
        return receipt.value
    answer = write()
    send(session, [change(kind, "answer", answer, RESEND_WINDOW, expect=0)])
    return answer
