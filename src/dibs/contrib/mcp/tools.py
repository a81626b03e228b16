"""The tools with which an agent enqueues, reads and changes tasks, and the list of all tools."""

from __future__ import annotations

import re
import time
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict

import dibs
from dibs import NewTask, TaskFailed
from dibs.client import admin
from dibs.contrib.mcp import schemas
from dibs.contrib.mcp.base import Id, Seconds, Tool, ToolContext, WaitSeconds, settled
from dibs.contrib.mcp.brief import brief
from dibs.contrib.mcp.claim_tools import Claim, Complete, Fail, Release, Renew
from dibs.contrib.mcp.history_tools import StatsHistory
from dibs.contrib.mcp.schedule_tools import SCHEDULE_TOOLS
from dibs.contrib.mcp.search_tools import CancelMany, Count, List, ReplayMany, Tenants
from dibs.contrib.mcp.task_fields import TaskFields, handler_of

_SIGNAL_POLL = 0.25  # Seconds between looks at whether a task that is waited for needs a signal.
Key = Annotated[str, Meta(description="The same name and key give the same task, so a repeat adds no twin.")]
LimitKey = Annotated[str, Meta(description="The limit's key, filled in, as limits shows it.")]


class Enqueue(TaskFields, kw_only=True):
    """Store a task for a worker to run. Returns the task; wait gives its result."""

    name: Annotated[str, Meta(description="The handler that is to run it.")]
    key: Key | None = None
    run_at: Annotated[datetime, Meta(tz=True)] | None = None
    after: Annotated[list[str], Meta(description="Ids of tasks that must complete first.")] | None = None
    on_upstream_failure: Literal["skip", "run"] | None = None

    async def run(self, context: ToolContext) -> Any:
        if handler := handler_of(context, "name", self.name):
            task = handler.new_task(self.payload, **self.options())
        else:
            task = NewTask(self.name, self.payload, **self.options())
        return (await context.app.aclient.enqueue_many([task]))[0]


class Inspect(Tool, kw_only=True):
    """A task with why it is not running, and its attempts, logs, steps, parents, dependents and limits.

    Long values and lists are cut, and `omitted` says how many items were. steps gives whole values.
    """

    read_only = True
    id: Id
    full: Annotated[bool, Meta(description="Cut nothing. The answer can be megabytes.")] = False

    async def run(self, context: ToolContext) -> Any:
        inspection = await context.app.aclient.inspect(self.id)
        return inspection if self.full else brief(inspection)


class Steps(Tool, kw_only=True):
    """A task's stored steps with their whole values, in the order that they ended."""

    read_only = True
    id: Id
    after: Annotated[str, Meta(description="A page's cursor, or the name of a step.")] | None = None
    limit: Annotated[int, Meta(ge=1, le=200)] = 5

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.steps(self.id, self.after, self.limit)


class Wait(Tool, kw_only=True):
    """Wait for a task to end, and return it with its result or error. If time runs out, as it stands.

    It also returns as soon as the task needs a signal or a message, and `explanation` then names that.
    """

    read_only = True
    id: Id
    timeout: WaitSeconds = 30

    async def run(self, context: ToolContext) -> Any:
        client, deadline = context.app.aclient, time.monotonic() + self.timeout
        while (explanation := await client.explain(self.id)).reason not in ("signal", "channel", "select"):
            left = max(deadline - time.monotonic(), 0)
            try:
                await client.result(self.id, min(left, _SIGNAL_POLL))
            except TaskFailed as failure:
                return failure.task
            except TimeoutError:
                if left > _SIGNAL_POLL:
                    continue
            return await client.get(self.id)
        return {**asdict(await client.get(self.id)), "explanation": explanation}


class Stats(Tool, kw_only=True):
    """Counts by status, in all and for each queue and name, with the pauses and the live workers."""

    read_only = True

    async def run(self, context: ToolContext) -> Any:
        stats = await context.app.aclient.stats()
        fields = "queue", "name", "counts", "ready", "delayed", "oldest_age", "paused"
        return {
            "counts": stats.counts,
            "lanes": [{field: getattr(lane, field) for field in fields} for lane in stats.lanes],
            "pauses": stats.pauses,
            "workers": await context.app.aclient.workers(),
        }


class Handlers(Tool, kw_only=True):
    """The handlers that can be enqueued, with their descriptions and the schemas of payload and result."""

    read_only = True

    async def run(self, context: ToolContext) -> Any:
        return {"handlers": [schemas.describe(handler) for handler in context.app.handlers.values()]}


class Cancel(Tool, kw_only=True):
    """Cancel a task that has not ended. Tasks that depend on it are skipped."""

    destructive = True
    id: Id
    reason: str | None = None
    descendants: Annotated[bool, Meta(description="Also all that it spawned, even if it has ended.")] = False

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.cancel(self.id, self.reason, descendants=self.descendants)


class Edit(Tool, kw_only=True):
    """Change a task that is neither running nor completed. A dead letter then still needs replay."""

    destructive = True
    id: Id
    payload: Annotated[dict[str, Any], Meta(description="Replaces the whole payload.")] | None = None
    run_at: Annotated[datetime, Meta(tz=True)] | None = None
    delay: Annotated[float, Meta(ge=0, description="Seconds until it is due. 0 runs it now.")] | None = None
    priority: int | None = None
    queue: str | None = None
    request_id: Annotated[str, Meta(description="A repeat with this id changes nothing.")] | None = None

    async def run(self, context: ToolContext) -> Any:
        given = asdict(self)
        return await context.app.aclient.edit(given.pop("id"), **given)


class Fork(Tool, kw_only=True):
    """Make a new task with this one's steps from before `from_step`. The later steps' effects repeat."""

    destructive = True
    id: Id
    from_step: str | None = None
    payload: Annotated[dict[str, Any], Meta(description="Replaces the whole payload.")] | None = None
    steps: Annotated[dict[str, Any], Meta(description="New values for kept steps, by name.")] | None = None

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.fork(self.id, self.from_step, self.payload, self.steps)


class Replay(Tool, kw_only=True):
    """Run a task that has ended again, so its effects may repeat. `fresh` forgets its finished steps."""

    destructive = True
    id: Id
    fresh: bool = False

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.replay(self.id, self.fresh)


class Delete(Tool, kw_only=True):
    """Delete a task that has ended, for good. If it blocks its order key, the next task starts."""

    destructive = True
    id: Id

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.delete(self.id)
        return {"id": self.id}


class Signal(Tool, kw_only=True):
    """Send a value that a task waits for, such as an approval. Each name can be sent once."""

    id: Id
    name: Annotated[str, Meta(description="The signal's name, which inspect shows.")]
    value: Annotated[Any, Meta(description="Any JSON value.")] = None

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.signal(self.id, self.name, self.value)
        return await settled(context, self.id)


class Publish(Tool, kw_only=True):
    """Add a message to a channel, and wake the tasks that wait for one. Each call adds another."""

    channel: Annotated[str, Meta(description="The channel's name, which inspect shows for a waiting task.")]
    value: Annotated[Any, Meta(description="Any JSON value.")] = None
    keep: Seconds | None = None
    request_id: Annotated[str, Meta(description="A repeat with this id adds nothing.")] | None = None

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.publish(**asdict(self))
        return {"channel": self.channel}


class Read(Tool, kw_only=True):
    """A channel's messages, oldest first. Reading removes nothing."""

    read_only = True
    channel: str
    after: Annotated[str, Meta(description="The cursor of the last message that you have.")] | None = None
    limit: Annotated[int, Meta(ge=1, le=200)] = 20
    wait: WaitSeconds = 0

    async def run(self, context: ToolContext) -> Any:
        return {"messages": await context.app.aclient.read(**asdict(self))}


class _KeyPage(Tool, kw_only=True):
    read_only = True
    limit: Annotated[int, Meta(ge=1, le=1_000)] = 100
    after: Annotated[str, Meta(description="The last key of the previous page.")] | None = None


class Shares(_KeyPage, kw_only=True):
    """The fair keys that have been given a weight. Every other key has 1."""

    async def run(self, context: ToolContext) -> Any:
        return {"shares": await context.app.aclient.shares(self.limit, self.after)}


class SetShare(Tool, kw_only=True):
    """Give a fair key a weight, which is its number of starts in each round. Null restores the default, 1."""

    destructive = True
    key: str
    weight: float | None

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.set_share(self.key, self.weight)
        return dibs.ShareInfo(self.key, self.weight or 1.0)


class Limits(_KeyPage, kw_only=True):
    """The limits in use, with their bounds, how much of each is used, and any override."""

    async def run(self, context: ToolContext) -> Any:
        return {"limits": await context.app.aclient.limits(self.limit, self.after)}


class SetLimit(Tool, kw_only=True):
    """Override a limit's concurrency, rate or both, until clear_limit. The one left out stays as declared."""

    destructive = True
    key: LimitKey
    concurrency: int | None = None
    rate: Annotated[float, Meta(description="The cost that may start in each `per` seconds.")] | None = None
    per: Seconds | None = None
    burst: float | None = None

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.set_limit(**asdict(self))
        return await _limit(context, self.key)


class ClearLimit(Tool, kw_only=True):
    """Undo set_limit, so that the limit is as the code declares it. `limit` is null if it is not in use."""

    destructive = True
    key: LimitKey

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.clear_limit(self.key)
        return await _limit(context, self.key)


async def _limit(context: ToolContext, key: str) -> Any:
    client = context.app.client
    return {"limit": await admin.call_in_thread(client, admin.limit_info, client, key)}


_ALL = (
    Enqueue,
    Claim,
    Renew,
    Complete,
    Fail,
    Release,
    Inspect,
    Steps,
    Wait,
    List,
    Count,
    Stats,
    StatsHistory,
    Handlers,
    Cancel,
    CancelMany,
    Replay,
    ReplayMany,
    Edit,
    Fork,
    Delete,
    Signal,
    Publish,
    Read,
    Tenants,
    Shares,
    SetShare,
    Limits,
    SetLimit,
    ClearLimit,
    *SCHEDULE_TOOLS,
)
TOOLS: dict[str, type[Tool]] = {re.sub(r"\B(?=[A-Z])", "_", tool.__name__).lower(): tool for tool in _ALL}
