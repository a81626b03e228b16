"""The names of an agent's steps and waits. Stored runs are found by them, so they must not change.

A name is a path, such as `support/2/refund:call_7`: the agent's run, the turn, and the call. Inside another
step, such as a tool's, that step's name comes first. A path that has been used before gets `#2`, `#3` and so
on. Calls that run side by side differ in their tool call's id, so their order does not matter.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    DurableOperationId,
    EventStreamHandlerParams,
    JournalOperationNamer,
    ModelRequestId,
    ToolsetCallToolId,
)

import dibs
from dibs.app.introspection import occurrence, running_step

_MADE_HERE = "dibs:"
_LONGEST = 200  # the limit on the name of a step or signal
_OTHER_OPERATIONS = JournalOperationNamer("")


def new_run_id(task: dibs.Context, agent: str) -> str:
    """Return an id for the agent's next run, which is the same whenever the handler comes to it again."""
    return f"{_MADE_HERE}{task.idempotency_key}:{_numbered(task, agent)}"


def run_path(agent: str, run_id: str | None) -> str:
    """Return the part of a name that stands for the run. It leaves out the task, so that a fork shares it."""
    if run_id and run_id.startswith(_MADE_HERE):
        return run_id.split(":", 2)[-1]
    return f"{agent}:{run_id}"


def operation_path(agent: str, operation: DurableOperationId, params: Any) -> str:
    """Return the path of one of Pydantic AI's operations, given what it is called with."""
    run: RunContext[Any] | None = getattr(params, "run_context", None) or getattr(params, "ctx", None)
    call_id = run.tool_call_id if run else None
    if isinstance(operation, ModelRequestId):
        # It is the same whether the request streams or not, so that a deploy can change that.
        label = "model" if operation.model_id is None else f"model:{operation.model_id}"
    elif isinstance(operation, ToolsetCallToolId):
        label = params.name
    elif isinstance(params, EventStreamHandlerParams):
        label, call_id = params.event.event_kind, getattr(params.event, "tool_call_id", None)
    else:
        label = _OTHER_OPERATIONS.operation_name(operation).removeprefix("__")
    return f"{turn_path(agent, run) if run else agent}/{label}" + (f":{call_id}" if call_id else "")


def turn_path(agent: str, run: RunContext[Any]) -> str:
    return f"{run_path(agent, run.run_id)}/{run.run_step}"


def claim(task: dibs.Context, path: str) -> str:
    """Return a name for the path that no other step or wait of this run of the handler has."""
    outer = running_step(task)
    name = (f"{outer.name}/" if outer else "") + _numbered(task, path)
    if len(name) <= _LONGEST and name.isprintable():
        return name
    # A model chooses the id of a tool call, so it can be any text.
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    readable = "".join(filter(str.isprintable, name))
    return f"{readable[: _LONGEST - len(digest) - 1]}~{digest}"


def _numbered(task: dibs.Context, path: str) -> str:
    number = occurrence(task, path)
    return path if number == 1 else f"{path}#{number}"
