"""An agent's waits for a person or another system. Each suspends the task until a signal comes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from pydantic import JsonValue
from pydantic_ai import ToolApproved, ToolCallPart, ToolDenied
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_core import to_jsonable_python

import dibs
from dibs.contrib.pydantic_ai import names


@dataclass
class _Decision:
    """The JSON form of `ToolApproved` and `ToolDenied`."""

    kind: Literal["tool-approved", "tool-denied"]
    message: str = ToolDenied.message
    override_args: dict[str, Any] | None = None


async def approval(turn: str, call: ToolCallPart, timeout: dibs.Duration | None) -> ToolApproved | ToolDenied:
    """Wait for the decision on one tool call. The signal names the call, so it cannot approve another."""
    task = dibs.context()
    signal = names.claim(task, f"approve:{turn}/{call.tool_name}:{call.tool_call_id}")
    await task.alog(f"{call.tool_name} needs approval", signal=signal, args=call.args_as_json_str())
    try:
        decision = await task.areceive(signal, bool | _Decision, timeout)
    except TimeoutError:
        return ToolDenied("Nobody approved the tool call in time.")
    if isinstance(decision, bool):
        return ToolApproved() if decision else ToolDenied()
    if decision.kind == "tool-approved":
        return ToolApproved(override_args=decision.override_args)
    return ToolDenied(decision.message)


class SignalWaiter(ExternalEventWaiter):
    """Its resume token is the task's id and the name of a signal, with a space between them."""

    def __init__(self, run: Callable[[], str]) -> None:
        self._run = run

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        task = dibs.context()
        signal = names.claim(task, f"{self._run()}/{name}")
        answer: JsonValue = await task.astep(signal, ask, f"{task.id} {signal}", type=Any)
        if answer is None:
            try:
                answer = await task.areceive(signal, timeout=timeout)
            except TimeoutError:
                raise ExternalEventError(f"No answer came within {timeout}.") from None
        return answer


def resolve_external_event(client: dibs.Client, token: str, payload: object) -> None:
    """Answer the wait that handed out `token`, as a `HandleDeferredToolCalls` handler is given one.

    Raises `InvalidTask` if it is not such a token, and otherwise as `Client.signal` does.
    """
    client.signal(*_task_and_signal(token), to_jsonable_python(payload, by_alias=True))


async def aresolve_external_event(client: dibs.AsyncClient, token: str, payload: object) -> None:
    """Do as `resolve_external_event` does, from a coroutine. Raises as that does."""
    await client.signal(*_task_and_signal(token), to_jsonable_python(payload, by_alias=True))


def _task_and_signal(token: str) -> tuple[str, str]:
    task_id, _, signal = token.partition(" ")
    if not signal:
        raise dibs.InvalidTask("token: it was not handed out by an agent in a task")
    return task_id, signal
