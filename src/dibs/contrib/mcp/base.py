"""What all tools share. Each tool is a struct of its arguments, and its docstring is what the agent reads."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from dibs import App, TaskNotFound

Id = Annotated[str, Meta(description="The task's id.")]
Seconds = Annotated[float, Meta(ge=0, description="In seconds.")]
# Clients commonly give up on a call after a minute.
WaitSeconds = Annotated[float, Meta(ge=0, le=50, description="Seconds to wait, at most.")]


class ToolContext(Struct, frozen=True):
    """What the tools work on. `typed` is set if only the app's handlers may be enqueued."""

    app: App
    typed: bool


class Tool(Struct, kw_only=True, forbid_unknown_fields=True):
    read_only: ClassVar[bool] = False
    destructive: ClassVar[bool] = False

    async def run(self, context: ToolContext) -> Any:
        raise NotImplementedError


async def settled(context: ToolContext, task_id: str) -> Any:
    try:
        return await context.app.aclient.get(task_id)
    except TaskNotFound:
        return {"id": task_id}  # The write took effect, and the task's `keep` has run out since.
