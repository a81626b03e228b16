"""The tools with which an agent works on tasks itself."""

from __future__ import annotations

import asyncio
import time
from typing import Annotated, Any

from msgspec import Meta

from dibs import App, TaskError
from dibs.app.introspection import HandlerDescription
from dibs.contrib.mcp.base import Id, Seconds, Tool, ToolContext, WaitSeconds, settled

_CLAIM_POLL = 0.1
Token = Annotated[str, Meta(description="The token that claim gave for this task.")]
Lease = Annotated[float, Meta(gt=0, description="Seconds until another worker may take the task.")]


class Claim(Tool, kw_only=True):
    """Take the best task that is due, to do it yourself. `claim` is null if there is none.

    Keep the token. End with complete, fail or release, and call renew before `expires_at` if you need longer.
    """

    names: Annotated[list[str], Meta(min_length=1, description="Only tasks of these names.")] | None = None
    queues: Annotated[list[str], Meta(min_length=1, description="Only these queues.")] | None = None
    worker: Annotated[str, Meta(description="Who you are, for the task's history.")] | None = None
    lease: Lease = 300
    wait: WaitSeconds = 0

    async def run(self, context: ToolContext) -> Any:
        deadline = time.monotonic() + self.wait
        client = context.app.aclient
        while True:
            asking = asyncio.ensure_future(client.claim(self.worker, self.lease, self.names, self.queues))
            try:
                claim = await asyncio.shield(asking)
            except asyncio.CancelledError:
                # The agent will never see this token, and the task should not wait out the lease.
                _pending_releases.add(late := asyncio.ensure_future(_release_claim(context.app, asking)))
                late.add_done_callback(_pending_releases.discard)
                raise
            if claim or time.monotonic() >= deadline:
                return {"claim": claim}
            await asyncio.sleep(_CLAIM_POLL)


_pending_releases: set[asyncio.Future[None]] = set()  # The loop keeps only weak references.


async def _release_claim(app: App, asking: asyncio.Future[Any]) -> None:
    if claim := await asking:
        await app.aclient.release(claim.task, claim.token)


class Renew(Tool, kw_only=True):
    """Extend your claim's lease, from now. On LeaseLost, stop: the task is no longer yours."""

    id: Id
    token: Token
    lease: Lease | None = None

    async def run(self, context: ToolContext) -> Any:
        return {"id": self.id, "expires_at": await context.app.aclient.renew(self.id, self.token, self.lease)}


class Complete(Tool, kw_only=True):
    """Record the result of a task that you claimed. Repeating this is harmless."""

    id: Id
    token: Token
    result: Annotated[Any, Meta(description="Any JSON value.")] = None

    async def run(self, context: ToolContext) -> Any:
        client = context.app.aclient
        (task,) = await client.get_many([self.id]) if context.typed else [None]
        if task and (handler := context.app.handlers.get(task.name)):
            HandlerDescription(handler).check_result(self.result)
        await client.complete(self.id, self.token, self.result)
        return await settled(context, self.id)


class Fail(Tool, kw_only=True):
    """End your attempt with an error. The task runs again if `retry` is true and it has attempts left."""

    destructive = True  # It can make a dead letter, and so stop the task's dependents.
    id: Id
    token: Token
    error: Annotated[str, Meta(description="What went wrong.")]
    retry: bool = True

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.fail(self.id, self.token, TaskError("Error", self.error), self.retry)
        return await settled(context, self.id)


class Release(Tool, kw_only=True):
    """Give back a task that you claimed, with no attempt used."""

    id: Id
    token: Token
    delay: Seconds = 0

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.release(self.id, self.token, self.delay)
        return await settled(context, self.id)
