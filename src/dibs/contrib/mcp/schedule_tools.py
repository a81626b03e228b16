"""The tools with which an agent lists, stores and changes schedules."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta

from dibs.contrib.mcp.base import Seconds, Tool, ToolContext
from dibs.contrib.mcp.task_fields import TaskFields, handler_of

Name = Annotated[str, Meta(description="The schedule's name.")]
RequestId = Annotated[str, Meta(description="A repeat with this id has no further effect.")]


class Schedules(Tool, kw_only=True):
    """The stored schedules and those that live workers declare, by name, with their next ticks."""

    read_only = True
    limit: Annotated[int, Meta(ge=1, le=200)] = 20
    after: Annotated[str, Meta(description="The last name of the previous page.")] | None = None

    async def run(self, context: ToolContext) -> Any:
        return {"schedules": await context.app.aclient.schedules(limit=self.limit, after=self.after)}


class GetSchedule(Tool, kw_only=True):
    """One schedule, with its next ticks."""

    read_only = True
    name: Name

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.get_schedule(self.name)


class PutSchedule(TaskFields, kw_only=True):
    """Store a schedule that enqueues a task at each tick until it is deleted. Give cron or every.

    It replaces any schedule of this name, unless `replace` is false.
    """

    destructive = True
    name: Name
    task: Annotated[str, Meta(description="The handler that is to run each tick.")]
    cron: Annotated[str, Meta(description="Such as '0 9 * * 1' or '@daily'.")] | None = None
    every: Seconds | None = None
    tz: Annotated[str, Meta(description="The zone of cron, such as Europe/Berlin.")] = "UTC"
    catch_up: Annotated[int, Meta(description="How many missed ticks run after an outage.")] = 1
    skip_if_running: bool = False
    replace: bool = True
    request_id: RequestId | None = None

    async def run(self, context: ToolContext) -> Any:
        own = ("cron", "every", "tz", "payload", "catch_up", "skip_if_running", "replace", "request_id")
        arguments = {name: getattr(self, name) for name in own} | self.options()
        task = handler_of(context, "task", self.task) or self.task
        return await context.app.aclient.put_schedule(self.name, task, **arguments)


class _Change(Tool, kw_only=True):
    name: Name
    request_id: RequestId | None = None


class DeleteSchedule(_Change, kw_only=True):
    """Delete a stored schedule for good. The tasks that it has enqueued are left alone."""

    destructive = True

    async def run(self, context: ToolContext) -> Any:
        await context.app.aclient.delete_schedule(self.name, request_id=self.request_id)
        return {"name": self.name}


class PauseSchedule(_Change, kw_only=True):
    """Stop a schedule from ticking until resume_schedule. The ticks in between never run."""

    destructive = True

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.pause_schedule(self.name, request_id=self.request_id)


class ResumeSchedule(_Change, kw_only=True):
    """Let a paused schedule go on from its next tick."""

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.resume_schedule(self.name, request_id=self.request_id)


class TriggerSchedule(_Change, kw_only=True):
    """Enqueue a schedule's task now, even if it is paused. Returns the task."""

    async def run(self, context: ToolContext) -> Any:
        return await context.app.aclient.trigger_schedule(self.name, request_id=self.request_id)


SCHEDULE_TOOLS = (
    Schedules,
    GetSchedule,
    PutSchedule,
    DeleteSchedule,
    PauseSchedule,
    ResumeSchedule,
    TriggerSchedule,
)
