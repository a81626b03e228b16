"""Pydantic AI: `DibsDurability` makes an agent's model requests and tool calls steps of the running task."""

from dibs.errors import missing_extra

try:
    import pydantic_ai.durable_exec  # noqa: F401
except ImportError as error:
    raise missing_extra("dibs.contrib.pydantic_ai", "pydantic-ai", error) from None

from dibs.contrib.pydantic_ai.durability import DibsDurability
from dibs.contrib.pydantic_ai.waits import aresolve_external_event, resolve_external_event

__all__ = ["DibsDurability", "aresolve_external_event", "resolve_external_event"]
