"""What all of the clients' methods share."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dibs.client.session import StoreSession
from dibs.client.threads import call_store
from dibs.core import validation

P = ParamSpec("P")
T = TypeVar("T")


class Methods:
    """Methods that check their arguments, and leave the work to the modules of `dibs.client`."""

    _session: StoreSession


class AsyncMethods:
    """Coroutines, most of which call their counterparts on one of the client's threads."""

    _client: Methods

    async def _in_thread(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await call_store(self._client._session, lambda: method(*args, **kwargs))


def as_request(request_id: str | None) -> str | None:
    return None if request_id is None else validation.text("request_id", request_id)
