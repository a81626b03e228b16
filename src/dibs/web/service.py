"""What the routes of one app share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.requests import Request

from dibs import App, Client, Stats
from dibs.client import admin
from dibs.web.access import Access
from dibs.web.long_poll import LongPoll
from dibs.web.throughput import Throughput

T = TypeVar("T")

API = "/api/v1"


@dataclass
class Service:
    client: Client
    app: App | None
    access: Access
    long_poll: LongPoll = field(default_factory=LongPoll)
    throughput: Throughput = field(default_factory=Throughput)
    health_check: asyncio.Future[bool] | None = None  # the latest health check

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that uses the store. Starlette's thread pool is left to the app that mounts us."""
        return await admin.call_in_thread(self.client, function, *args)

    def stats(self) -> Stats:
        stats = self.client.stats()
        self.throughput.record(stats)
        return stats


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
