"""Sending new tasks to the store in one call, which stores all of them or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dibs.client import joining
from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.core.records import InsertParams, Stored


def send(session: StoreSession, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
    if connection is None:
        return session.call(lambda store: store.enqueue(inserts))
    # This is never resent. A failure has ended the caller's transaction, which only the caller can restart.
    return joining.enqueue(session.store, inserts, connection)


def has_keys(inserts: Sequence[InsertParams]) -> bool:
    """Whether the tasks have a key that an open transaction could hold."""
    return any(params.digest or params.unique or params.debounce for params in inserts)


def try_send(session: StoreSession, inserts: Sequence[InsertParams]) -> Stored | None:
    """As `send`, but stores nothing and returns None if a key is held by someone's open transaction.

    Only PostgreSQL locks single keys, so only it has `try_enqueue`.
    """
    if has_keys(inserts):
        return session.call(lambda store: getattr(store, "try_enqueue", store.enqueue)(inserts))
    return send(session, inserts)


async def asend(session: StoreSession, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
    if connection is not None:
        return await joining.aenqueue(session.store, inserts, connection)
    stored = await call_store(session, try_send, session, inserts)
    return stored or await call_store(session, send, session, inserts, blocked=True)
