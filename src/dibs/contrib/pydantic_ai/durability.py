"""The capability that an agent is given."""

from __future__ import annotations

import copy
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, get_args

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    UserError,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    HandleDeferredToolCalls,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationBackend,
    ExternalEventWaiter,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

import dibs
from dibs.app.introspection import SUSPENSIONS, running_step
from dibs.contrib.pydantic_ai import names, waits
from dibs.contrib.pydantic_ai.backend import METADATA_KEY, Settings, StepBackend, checked_options
from dibs.contrib.pydantic_ai.retries import DEFAULT_TRIES

# Pydantic AI does not say which run a sleep or an external event belongs to.
_run_path: ContextVar[str] = ContextVar("dibs_agent_run")


class DibsDurability(BaseDurabilityCapability[AgentDepsT]):
    """Makes an agent durable while it runs in a handler: `Agent(..., capabilities=[DibsDurability()])`.

    Each model request and tool call is a step, and a tool that needs approval waits for a signal. Outside a
    handler, the agent runs as it would without this. See docs/how-to/pydantic-ai.md.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="dibs",
        durable_unit_noun="step",
        durable_container_noun="task",
        codec=JSON_CODEC,
        # A retry would repeat the call's effect, and then fail in the same way.
        serialization_failure=lambda error: dibs.Fatal(f"a step's value has no JSON form: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=METADATA_KEY,
        control_flow_error_types=SUSPENSIONS,
    )
    """How dibs stores and resumes a run. Pydantic AI reads this, and calls the methods below."""

    def __init__(
        self,
        *,
        model: dibs.StepOptions | None = None,
        tools: dibs.StepOptions | None = None,
        estimate_cost: Callable[[list[ModelMessage]], float] | None = None,
        actual_cost: Callable[[ModelResponse], float] | None = None,
        stream: bool = False,
        approval_timeout: dibs.Duration | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
    ) -> None:
        """`model` and `tools` are the options of `Context.using` for model requests and for tool calls.

        A model request has 3 tries by default, and a tool call one. `estimate_cost` gives a request's cost
        to the model's limit from its messages, and `actual_cost` corrects that from its response. With
        `stream`, the model's text goes to `Context.emit` as it comes. A call that is not approved within
        `approval_timeout` is denied. `name` begins the names of the steps, and is the agent's by default.
        `models` has the other model objects that a run may use. `event_stream_handler` gets each event inside
        a step. Raises `UserError` for an unknown option, or a cost with no limit.
        """
        self._settings = Settings(
            model={"max_attempts": DEFAULT_TRIES, **checked_options("model", model or {})},
            tools=checked_options("tools", tools or {}),
            estimate_cost=estimate_cost,
            actual_cost=actual_cost,
            has_event_handler=event_stream_handler is not None,
        )
        if (estimate_cost or actual_cost) and not self._settings.model.get("limit"):
            raise UserError('a cost is taken from a limit, and the model has none; add model={"limit": ...}')
        self._streams = stream
        self._approval_timeout = approval_timeout
        handler = _emitting_text(event_stream_handler) if stream else event_stream_handler
        super().__init__(name=name, models=models, event_stream_handler=handler)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        """Return a copy that is bound to the agent. Runs are numbered, so the agent needs no name."""
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        return BaseDurabilityCapability.for_agent(named, agent)

    def get_ordering(self) -> CapabilityOrdering:
        """Return its place among the capabilities, which is after the agent's own approval handlers."""
        ordering = super().get_ordering()
        return replace(ordering, wrapped_by=(*ordering.wrapped_by, HandleDeferredToolCalls))

    @property
    def in_durable_context(self) -> bool:
        """Whether the caller is in a handler."""
        return dibs.current() is not None

    @property
    def in_durable_unit(self) -> bool:
        """Whether the caller is in a step, the handler's own included."""
        task = dibs.current()
        return task is not None and running_step(task) is not None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Whether the model's responses have to be streamed."""
        return self._settings.has_event_handler or (self._streams and self.in_durable_context)

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        """Return the object that runs each operation as a step."""
        return StepBackend(self.name, self._settings)

    def get_default_run_id(self) -> str | None:
        """Return an id that this run also gets when the handler runs again, or None outside one."""
        task = dibs.current()
        return names.new_run_id(task, self.name) if task else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        """Return an id that is derived from the run's, or None outside a handler."""
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        """Return when a run with a timeout first began, from a step, or None outside a handler."""
        if not (task := dibs.current()):
            return None
        name = names.claim(task, f"{names.run_path(self.name, run_id)}/start")
        return datetime.fromtimestamp(await task.astep(name, time.time, type=float), UTC)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """Run the agent and return its result. Calls that were stored are left out of its traces."""
        if not self.in_durable_context:
            return await handler()
        previous = _run_path.set(names.run_path(self.name, ctx.run_id))
        try:
            with replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        finally:
            _run_path.reset(previous)

    async def durable_sleep(self, seconds: float) -> None:
        """Wait between polls of a provider's background job. Outside steps, this holds no slot."""
        if self.in_durable_unit:
            await super().durable_sleep(seconds)
        else:
            task = dibs.context()
            await task.asleep(names.claim(task, f"{_run_path.get()}/sleep"), max(seconds, 0))

    def external_event_waiter(self) -> ExternalEventWaiter:
        """Return the object that waits for each external event as a signal."""
        return waits.SignalWaiter(_run_path.get)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Wait for each approval and return the decisions, unless the agent can return its requests."""
        if not self.in_durable_context or (ctx.agent and _has_requests(ctx.agent.output_type)):
            return None
        turn, results = names.turn_path(self.name, ctx), DeferredToolResults()
        for call in requests.approvals:
            results.approvals[call.tool_call_id] = await waits.approval(turn, call, self._approval_timeout)
        return results


def _has_requests(output_type: object) -> bool:
    if isinstance(output_type, Sequence) and not isinstance(output_type, str):
        return any(map(_has_requests, output_type))
    return output_type is DeferredToolRequests or DeferredToolRequests in get_args(output_type)


def _emitting_text(then: EventStreamHandler[Any] | None) -> EventStreamHandler[Any]:
    """Return a handler that emits the model's text, and passes every event on to `then`."""

    async def emitted(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
        task = dibs.current()
        async for event in events:
            if task and (text := _text_of(event)):
                await task.aemit(text)
            yield event

    async def handler(run: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        passing = emitted(events)
        if then:
            await then(run, passing)
        async for _ in passing:
            pass

    return handler


def _text_of(event: AgentStreamEvent) -> str:
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
        return event.delta.content_delta
    return ""
