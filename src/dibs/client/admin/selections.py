"""Changing many tasks: count them, have the count confirmed, and change no others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from dibs.client import (
    bulk_changes,
    search,
)
from dibs.client.bulk_changes import BulkProgress, SelectionCount
from dibs.client.changes import signal_value
from dibs.client.search import Scan, Selection
from dibs.client.sync import Client
from dibs.core import validation
from dibs.core.model import Page


def as_of_now(client: Client) -> str:
    """Return a mark of the present for `Selection.as_of`. Take it before counting the tasks."""
    return search.as_of_now(client._session)


def scan(
    client: Client,
    wanted: Selection,
    *,
    limit: int = 100,
    examine: int = 5_000,
    cursor: str | None = None,
    slim: bool = False,
) -> Scan:
    """Return up to `limit` of the selected tasks, newest first, having looked at no more than `examine`.

    So an empty page need not be the last. With `slim`, payloads and results are left unread.
    """
    limit, examine = validation.integer("limit", limit, 1), validation.integer("examine", examine, 1)
    return search.Search(client._session, wanted, cursor).scan(limit, examine, slim)


def find_short_id(client: Client, short_id: str, cursor: str | None = None) -> Page:
    """Look through a bounded part of the ids, and return the tasks whose ids end with `short_id`.

    So an empty page need not be the last. Payloads and results are left unread.
    """
    return search.by_short_id(client._session, short_id, cursor)


def count_selected(
    client: Client, wanted: Selection, action: Literal["cancel", "replay", "purge"] | None = None
) -> SelectionCount:
    """Return how many tasks are selected, or with `action` how many have a status that it applies to.

    Unless the selection has only a status, a queue and a name, this reads every task that it counts.
    """
    return bulk_changes.count(client._session, wanted, action)


def cancel_selected(client: Client, wanted: Selection, reason: str | None = None) -> Iterator[BulkProgress]:
    """Return an iterator that cancels the selected tasks in batches, and gives the totals so far."""
    return bulk_changes.change(client._session, "cancel", wanted, reason=reason)


def replay_selected(client: Client, wanted: Selection, fresh: bool = False) -> Iterator[BulkProgress]:
    """Return an iterator that replays the selected tasks in batches, and gives the totals so far.

    The status defaults to "dead_letter".
    """
    return bulk_changes.change(client._session, "replay", wanted, fresh=fresh)


def purge_selected(client: Client, wanted: Selection) -> Iterator[BulkProgress]:
    """Return an iterator that deletes the selected final tasks in batches, and gives the totals so far."""
    return bulk_changes.change(client._session, "purge", wanted)


def signal_selected(client: Client, wanted: Selection, name: str, value: Any) -> Iterator[BulkProgress]:
    """Return an iterator that signals the selected tasks that wait for `name`, and gives the totals."""
    name = validation.text("signal", name)
    data = signal_value(client._session, name, value)
    return bulk_changes.signal(client._session, wanted, name, data)
