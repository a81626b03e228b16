"""The small shared values that a store keeps beside its tasks. Units are as in `records`."""

from __future__ import annotations

from msgspec import Struct

from dibs.core.records import BATCH_SIZE, InsertParams


class KeyValue(Struct):
    """A small shared value, such as a worker's announcement or a schedule."""

    name: str
    value: bytes
    version: int
    at: int
    due_at: int | None = None


class KeyValueWrite(Struct):
    """A change to one shared value, with the tasks to enqueue if it is made."""

    kind: str
    name: str
    value: bytes | None  # None deletes the entry.
    # A random number from 1 to 2**52, so that an entry that is deleted and made again repeats no version.
    version: int
    ttl: int | None = None  # None keeps the entry until it is deleted.
    expect: int | None = None  # the version that it must have: 0 if it must be absent, None for any
    due_at: int | None = None  # when someone is next to act on it
    inserts: tuple[InsertParams, ...] = ()
    request: str | None = None  # identifies it when it is resent, even if the entry has changed since


class KeyValueQuery(Struct):
    """Which entries of one kind to read. At most one of `names`, `after` and `due` is set."""

    kind: str
    names: tuple[str, ...] | None = None  # just these, in this order
    after: str = ""  # those whose names sort after this by their UTF-8 bytes, in that order
    due: bool = False  # those whose `due_at` has come, by that time and then by name
    limit: int = BATCH_SIZE


class KeyValuePage(Struct):
    """The entries that a `KeyValueQuery` found. Those that have expired are left out."""

    now: int
    entries: list[KeyValue]
    more: bool  # It stopped at the limit or at the size of a page, so more entries may match.
    next_due: int | None = None  # With `due`: the kind's earliest `due_at` that is still to come.
