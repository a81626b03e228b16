"""Sending drafts to the store in one call, which stores all of them or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dibs.client import joining
from dibs.client.session import Link
from dibs.client.threads import call_store
from dibs.core.records import Draft, Stored


def send(link: Link, drafts: Sequence[Draft], connection: Any = None) -> Stored:
    if connection is None:
        return link.call(lambda store: store.enqueue(drafts))
    # Never resent: a failure has ended the caller's transaction, and only the caller can begin it again.
    return joining.enqueue(link.store, drafts, connection)


def try_send(link: Link, drafts: Sequence[Draft]) -> Stored | None:
    """As `send`, but stores nothing and returns None if a key is held by someone's open transaction.

    Only PostgreSQL locks single keys, so only it has `try_enqueue`.
    """
    if any(draft.digest or draft.unique for draft in drafts):
        return link.call(lambda store: getattr(store, "try_enqueue", store.enqueue)(drafts))
    return send(link, drafts)


async def asend(link: Link, drafts: Sequence[Draft], connection: Any = None) -> Stored:
    if connection is not None:
        return await joining.aenqueue(link.store, drafts, connection)
    stored = await call_store(link, try_send, link, drafts)
    return stored or await call_store(link, send, link, drafts, blocked=True)
