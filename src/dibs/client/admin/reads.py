"""Reads that leave out payloads and results."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from typing import Literal

from dibs.client import (
    bulk_changes,
    claims,
    metrics,
    overrides,
    reading,
    streams,
    tree,
    views,
)
from dibs.client.stats_history import Period, StatsHistory, read_history
from dibs.client.streams import StreamPage
from dibs.client.sync import Client
from dibs.core import validation
from dibs.core.model import LimitInfo, Relative, Task

METRICS_CONTENT_TYPE: str = metrics.CONTENT_TYPE
"""The Content-Type with which to serve `prometheus_metrics`."""


def get_summaries(client: Client, task_ids: Iterable[str]) -> list[Task | None]:
    """Return what `Client.get_many` does, but with each payload and result left as None."""
    found = reading.fetch(client._session, [claims.known_id(task_id) for task_id in task_ids], slim=True)
    return [views.task(record) if record else None for record in found]


def spawned_ids(
    client: Client, task_ids: Iterable[str], limit: int = 100, after: str = ""
) -> dict[str, list[str]]:
    """Return, for each task, the lowest `limit` ids of the tasks that its handler enqueued.

    For the first task, only ids above `after` count. A task that is no longer kept is still listed, and still
    has its children, while any of its descendants is kept.
    """
    parents = list(dict.fromkeys(claims.known_id(task_id) for task_id in task_ids))
    limit = validation.integer("limit", limit, 1)
    return tree.first_children(client._session, parents, limit, after and claims.known_id(after))


def awaited_signals(client: Client, task_id: str) -> list[str]:
    """Return the names of the signals that the task waits for now. A `select` may wait for several."""
    (record,) = reading.fetch(client._session, [claims.known_id(task_id)], slim=True)
    return bulk_changes.awaited_signals(record) if record else []


def stream_pages(client: Client, task_id: str, after: str | None = None) -> AsyncIterator[StreamPage]:
    """Return what `AsyncClient.stream` does, a page at a time. The first page does not wait for a chunk."""
    return streams.pages(streams.StreamReader(client._session, task_id, after))


def relatives(client: Client, task_id: str, side: Literal["parents", "dependents"]) -> list[Relative]:
    """Return that field of `Client.inspect` alone. The list is empty if the task is no longer kept."""
    return reading.relatives(client._session, task_id, side)


def limit_info(client: Client, key: str) -> LimitInfo | None:
    """Return what `Client.limits` gives for this filled key, or None if no such limit is in use."""
    return overrides.limit(client._session, key)


def stats_history(client: Client, period: Period = "day") -> StatsHistory:
    """Return the throughput, failures and wait times of the last hour, day or week, in all and by queue.

    Workers keep them in the store. Raises `InvalidTask` for another period.
    """
    return read_history(client._session, period)


def prometheus_metrics(client: Client) -> str:
    """Return the namespace's figures in Prometheus's text format."""
    return metrics.exposition(client)
