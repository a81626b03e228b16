"""The arguments that describe a task, which the tools `enqueue` and `put_schedule` share."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

import dibs
from dibs import Handler, InvalidTask, Options
from dibs.contrib.mcp.base import Seconds, Tool, ToolContext
from dibs.errors import shown

Template = Annotated[str, Meta(description="A key. {argument} in it is filled from the payload.")]


class Order(Struct, forbid_unknown_fields=True):
    """Tasks with one key run one at a time, in enqueue order. By default a dead letter blocks the rest."""

    key: Template
    on_dead: Literal["block", "continue"] = "block"


class Debounce(Struct, forbid_unknown_fields=True):
    """A pending task with this name and key takes the payload, and runs `quiet` after the latest enqueue."""

    key: Template
    quiet: Seconds
    max_wait: Seconds | None = None


class TaskFields(Tool, kw_only=True):
    payload: Annotated[dict[str, Any], Meta(description="The handler's keyword arguments.")] = {}  # noqa: RUF012
    queue: str | None = None
    priority: Annotated[int, Meta(description="Higher runs first.")] | None = None
    delay: Seconds | None = None
    max_attempts: int | None = None
    backoff: Seconds | None = None
    timeout: Seconds | None = None
    unique: Annotated[str, Meta(description="At most one unfinished task holds this string.")] | None = None
    expires: Seconds | None = None
    keep: Seconds | None = None
    cost: Annotated[float, Meta(description="What it spends of its handler's rate limit.")] | None = None
    fair: Annotated[str, Meta(description="Fair keys, such as tenants, take turns to start.")] | None = None
    order: Template | Order | None = None
    debounce: Debounce | None = None
    on_failure: Annotated[str, Meta(description="A handler to enqueue if it fails for good.")] | None = None
    tags: Annotated[list[Template], Meta(description="Strings by which list finds it.")] | None = None
    headers: Annotated[dict[str, str], Meta(description="Context, such as a request's id.")] | None = None

    def options(self) -> Any:
        """Return the task options that were given."""
        fields = asdict(self).items()
        options = {
            name: value for name, value in fields if value is not None and name in Options.__annotations__
        }
        if isinstance(self.order, Order):
            options["order"] = dibs.Order(**asdict(self.order))
        if self.debounce:
            options["debounce"] = dibs.Debounce(**asdict(self.debounce))
        return options


def handler_of(context: ToolContext, field: str, name: str) -> Handler[Any, Any, Any] | None:
    """Return the app's handler of this name, or None if the app has none and so any name will do."""
    handlers = context.app.handlers
    if context.typed and name not in handlers:
        raise InvalidTask(f"{field}: no handler is named {shown(name)}; there are {', '.join(handlers)}")
    return handlers.get(name)
