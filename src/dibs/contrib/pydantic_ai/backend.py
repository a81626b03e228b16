"""Runs each of Pydantic AI's operations, such as a model request or a tool call, as a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelResponse, ToolsetTool, UserError
from pydantic_ai.durable_exec import (
    DurableOperation,
    DurableOperationBackend,
    ModelCompactMessagesParams,
    ModelRequestId,
    ToolsetCallToolId,
    durable_unit_scope,
    record_durable_unit,
)

import dibs
from dibs.app.introspection import running_step
from dibs.contrib.pydantic_ai import names, retries

METADATA_KEY = "dibs"
_PARTIAL_RESPONSE = "_dibs_partial_response"


@dataclass(frozen=True)
class Settings:
    """What `DibsDurability` was given, as its docstring describes."""

    model: dibs.StepOptions
    tools: dibs.StepOptions
    estimate_cost: Callable[[list[ModelMessage]], float] | None
    actual_cost: Callable[[ModelResponse], float] | None
    has_event_handler: bool


class StepBackend(DurableOperationBackend[dibs.StepOptions]):
    def __init__(self, agent: str, settings: Settings) -> None:
        self._agent = agent
        self._settings = settings

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> _BoundOperation:
        return _BoundOperation(operation, self._agent, self._settings)

    def config_for_tool(
        self, operation: DurableOperation[Any, Any, Any], *, tool: object | None, tool_name: str
    ) -> dibs.StepOptions | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        own = (metadata or {}).get(METADATA_KEY, {})
        if own is False:
            return False
        return {**self._settings.tools, **checked_options(f"the metadata of the tool {tool_name!r}", own)}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        step = running_step(dibs.context())
        return step.tries if step else 1


class _BoundOperation:
    def __init__(self, operation: DurableOperation[Any, Any, Any], agent: str, settings: Settings) -> None:
        self.operation = operation
        self._agent = agent
        self._settings = settings

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        operation, task = self.operation, dibs.context()
        if operation.config_role == "event" and not self._settings.has_event_handler:
            return None  # Only text is streamed, and that happens inside the model's step.
        options = retries.with_retry_rule(self._options(params, config))
        was_called = False

        async def call() -> Any:
            nonlocal was_called
            was_called = True
            try:
                with durable_unit_scope():
                    result = await operation.handler(params)
            except Exception as error:
                if retry := retries.delayed_retry(task, error, options):
                    raise retry from error
                _keep_partial_response(error)
                raise
            if self._settings.actual_cost and self._messages(params) is not None:
                # A streamed response may come in a wrapper.
                await task.aset_cost(self._settings.actual_cost(getattr(result, "response", result)))
            return operation.result_codec.dump(result)

        name = names.claim(task, names.operation_path(self._agent, operation.operation_id, params))
        try:
            stored = await task.using(**options).astep(name, call)
        except Exception as error:
            if not was_called:
                _restore_partial_response(error)
            raise
        finally:
            record_durable_unit(executed=was_called)
        return operation.result_codec.load(stored)

    def _options(self, params: Any, config: object | None) -> dibs.StepOptions:
        """Only generating a response and calling a tool take a limit. The calls around them are cheap."""
        settings, role = self._settings, self.operation.config_role
        if (messages := self._messages(params)) is not None:
            estimate = settings.estimate_cost
            return {**settings.model, "cost": estimate(messages)} if estimate else settings.model
        options = {"model": settings.model, "tool": cast(dibs.StepOptions, config or settings.tools)}.get(
            role, {}
        )
        if isinstance(self.operation.operation_id, ToolsetCallToolId):
            return options
        return {**options, "limit": None, "cost": None}

    def _messages(self, params: Any) -> list[ModelMessage] | None:
        """Return what the model is sent, if this operation has it generate a response."""
        if isinstance(params, ModelCompactMessagesParams):
            return params.request_context.messages
        return params.messages if isinstance(self.operation.operation_id, ModelRequestId) else None


def _keep_partial_response(error: Exception) -> None:
    """Give the error a plain copy of the response that it cut short, since only plain attributes are stored.

    Pydantic AI does not fall back from an error that carries one, and a resumed run must do the same.
    """
    for name, value in list(vars(error).items()):
        if isinstance(value, ModelResponse):
            vars(error)[_PARTIAL_RESPONSE] = name, ModelMessagesTypeAdapter.dump_json([value]).decode()


def _restore_partial_response(error: Exception) -> None:
    if kept := vars(error).get(_PARTIAL_RESPONSE):
        name, text = kept
        (vars(error)[name],) = ModelMessagesTypeAdapter.validate_json(text)


def checked_options(owner: str, given: object) -> dibs.StepOptions:
    """Check the names of the options. `Context.using` checks their values when a step first has them."""
    known = dibs.StepOptions.__annotations__
    if not isinstance(given, Mapping) or not given.keys() <= known.keys():
        raise UserError(f"{owner}: expected a dict with some of the keys {', '.join(known)}; got {given!r}")
    return cast(dibs.StepOptions, dict(given))
