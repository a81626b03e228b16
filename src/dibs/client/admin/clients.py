"""A client's settings and limits, and its other forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from dibs.client import (
    threads,
)
from dibs.client.aio import AsyncClient
from dibs.client.framework import Framework
from dibs.client.sync import Client
from dibs.core import codec, options, rotation, validation
from dibs.stores import urls

T = TypeVar("T")

MAX_BATCH: int = options.MAX_BATCH
"""The most tasks that `Client.enqueue_many` stores atomically."""
MAX_DEPTH: int = codec.MAX_DEPTH
"""How deeply a payload or a result may be nested."""
MAX_KEY: int = validation.MAX_KEY
"""The most characters in a task's `key`, a unique string or a key template."""
MAX_NAME: int = validation.MAX_NAME
"""The most characters in the name of a task, queue, worker or signal."""
MIN_WEIGHT: float = rotation.MIN_WEIGHT
"""The lowest weight that `Client.set_share` takes."""
MAX_WEIGHT: float = rotation.MAX_WEIGHT
"""The highest weight that `Client.set_share` takes."""


class SizeLimits(Struct, frozen=True):
    """The largest values that a client stores, in bytes of JSON."""

    payload: int
    """The client's `max_payload`."""
    result: int
    """The client's `max_result`."""


def size_limits(client: Client) -> SizeLimits:
    """Return the client's limits on payloads and results."""
    return SizeLimits(payload=client._session.max_payload, result=client._session.max_result)


def sync_client(client: Client | AsyncClient) -> Client:
    """Return the `Client` that shares an `AsyncClient`'s store and settings. A `Client` is returned as is."""
    return client._client if isinstance(client, AsyncClient) else client


def async_client(client: Client) -> AsyncClient:
    """Return an `AsyncClient` that shares this client's store and settings."""
    made = AsyncClient()
    made._client = client
    return made


def sqlite_path(client: Client) -> str | None:
    """Return the absolute path of the client's SQLite file, or None for another store. It creates no file."""
    found = urls.sqlite_file(client._session.settings.url)
    return found[0] if found else None


def is_in_memory(client: Client) -> bool:
    """Return whether the client's store is in memory, where no other process can reach it."""
    return client._session.private


def is_temporary(client: Client) -> bool:
    """Return whether the client is inside `temporary_store`, as it is in a test harness."""
    return client._session.clock is not None


def set_framework(client: Client, framework: Framework) -> None:
    """Have the client, and its app, follow a framework's database and join its transactions."""
    client._session.framework = framework


def redact_url(url: str) -> str:
    """Return a store's URL without its passwords, even if it is malformed."""
    return urls.redact(url)


async def call_in_thread(client: Client, function: Callable[..., T], *args: Any, separate: bool = False) -> T:
    """Call `function(*args)`, which uses the client, on one of the client's threads, and return its value.

    An outage of the store then takes no thread from the event loop's executor. With `separate`, the call
    does not queue behind the client's other calls, as suits a health check.
    """
    if separate:
        return await threads.run_in_thread(function, *args, owner=client)
    return await threads.call_store(client._session, function, *args)
