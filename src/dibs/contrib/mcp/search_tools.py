"""The tools with which an agent finds tasks, counts them, and changes those that it has counted."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict

from dibs import Status
from dibs.client import admin
from dibs.contrib.mcp.base import Tool, ToolContext


class _Filters(Tool, kw_only=True):
    status: Status | None = None
    queue: str | None = None
    name: str | None = None
    key: str | None = None
    tag: str | None = None
    root_id: Annotated[str, Meta(description="Only this task, and those that descend from it.")] | None = None
    since: Annotated[datetime, Meta(tz=True, description="Enqueued at this time or later.")] | None = None
    until: Annotated[datetime, Meta(tz=True, description="Enqueued before this time.")] | None = None
    error: Annotated[str, Meta(description="Text in the latest error's type or message.")] | None = None
    short_id: Annotated[str, Meta(description="The last 4 or more characters of the id.")] | None = None
    blocking: Annotated[bool, Meta(description="Only dead letters that block their order keys.")] = False

    def selection(self, as_of: str | None = None) -> admin.Selection:
        filters = {name: getattr(self, name) for name in _Filters.__struct_fields__}
        return admin.Selection(**filters, as_of=as_of)


class List(_Filters, kw_only=True):
    """Tasks, newest first. Pass `cursor` back for the next page."""

    read_only = True
    limit: Annotated[int, Meta(ge=1, le=200)] = 20
    cursor: str | None = None

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.list(**asdict(self))


class Count(_Filters, kw_only=True):
    """How many tasks match, with the `as_of` that cancel_many and replay_many need."""

    read_only = True
    action: Annotated[Literal["cancel", "replay"], Meta(description="Only what this applies to.")] | None = (
        None
    )

    async def run(self, context: ToolContext) -> Any:
        client = context.app.client
        return await admin.call_in_thread(client, admin.count_selected, client, self.selection(), self.action)


class _ChangeMany(_Filters, kw_only=True):
    destructive = True
    as_of: Annotated[str, Meta(description="From count, with the same filters. No newer task is changed.")]

    async def apply(
        self, context: ToolContext, change: Callable[..., Iterable[admin.BulkProgress]], option: object
    ) -> admin.BulkProgress:
        client, wanted = context.app.client, self.selection(self.as_of)
        return await admin.call_in_thread(client, lambda: list(change(client, wanted, option))[-1])


class CancelMany(_ChangeMany, kw_only=True):
    """Cancel the unfinished tasks that match. With no filter, that is all of them."""

    reason: str | None = None

    async def run(self, context: ToolContext) -> Any:
        return await self.apply(context, admin.cancel_selected, self.reason)


class ReplayMany(_ChangeMany, kw_only=True):
    """Run the matching dead letters again, or the tasks of another `status`. Their effects may repeat."""

    fresh: bool = False

    async def run(self, context: ToolContext) -> Any:
        return await self.apply(context, admin.replay_selected, self.fresh)


class Tenants(Tool, kw_only=True):
    """The fair keys that have ready tasks, starting with the one that has waited longest."""

    read_only = True
    cursor: str | None = None

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.tenants(self.cursor)
