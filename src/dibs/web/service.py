"""What the routes of one app share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.requests import Request

from dibs import App, Client, DibsError, StoreUnavailable
from dibs.client import admin
from dibs.web.access import Access
from dibs.web.long_poll import LongPoll

T = TypeVar("T")

API = "/api/v1"
# A read that takes this many seconds prompts a health check, which then has this many to answer.
_SLOW_READ, _CHECK_TIMEOUT = 1, 2


@dataclass
class Service:
    client: Client
    app: App | None
    access: Access
    long_poll: LongPoll = field(default_factory=LongPoll)
    health_check: asyncio.Future[bool] | None = None  # the latest health check

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that uses the store. Starlette's thread pool is left to the app that mounts us."""
        return await admin.call_in_thread(self.client, function, *args)

    async def read(self, function: Callable[..., T], *args: Any) -> T:
        """Do as `call` does, but give up soon if the store is down. A read that is only slow is awaited."""
        reading = asyncio.ensure_future(self.call(function, *args))
        try:
            while not (await asyncio.wait([reading], timeout=_SLOW_READ))[0]:
                if not await self.is_healthy(_CHECK_TIMEOUT) and not reading.done():
                    raise StoreUnavailable("the store does not answer")
            return reading.result()
        finally:
            reading.cancel()

    async def is_healthy(self, timeout: float) -> bool:
        """Return whether the store answers in time. Concurrent checks share one call to it."""
        if self.health_check is None or self.health_check.done():
            check = admin.call_in_thread(self.client, _reachable, self.client, separate=True)
            self.health_check = asyncio.ensure_future(check)
        done, _ = await asyncio.wait([self.health_check], timeout=timeout)
        return bool(done) and done.pop().result()


def _reachable(client: Client) -> bool:
    try:
        client.get_many(["0"])
    except DibsError:
        return False
    return True


def service_of(request: Request) -> Service:
    found: Service = request.app.state.dibs
    return found


def prefix(request: Request) -> str:
    """Return the path at which the app is mounted, quoted for a URL."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def route_path(request: Request) -> str:
    """Return the path below the mount, as the router will see it."""
    path: str = request.scope["path"]
    root = request.scope.get("root_path", "")
    return path[len(root) :] if f"{path}/".startswith(f"{root}/") else path
