"""Enqueueing inside a transaction that the caller holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dibs.records import Draft, Stored
from dibs.stores.contract import Store


def enqueue(store: Store, drafts: Sequence[Draft], connection: Any) -> Stored:
    return store.enqueue(drafts, connection)


async def aenqueue(store: Store, drafts: Sequence[Draft], connection: Any) -> Stored:
    # On this thread, since a connection may belong to it.
    return enqueue(store, drafts, connection)
