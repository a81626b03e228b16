"""Start-up and shutdown hooks, and which workers call them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dibs.core import validation
from dibs.errors import InvalidTask, shown


class ProcessHook(NamedTuple):
    function: Callable[[], Any]
    queues: frozenset[str] | None  # None means every worker.


def add_hook(hooks: list[ProcessHook], function: Any, queues: Iterable[str] | None) -> Any:
    """Add the function to the list and return it, or with no function return a decorator that does."""
    wanted = None if queues is None else frozenset(validation.texts("queues", queues))
    if wanted == frozenset():
        raise InvalidTask("queues: name at least one, or leave it out for every worker")

    def add(function: Any) -> Any:
        if not callable(function):
            raise InvalidTask(f"hook: expected a function, got {shown(function)}; for queues, write queues=")
        hooks.append(ProcessHook(function, wanted))
        return function

    return add if function is None else add(function)


def hooks_for(hooks: list[ProcessHook], served: list[str] | None) -> Iterable[Callable[[], Any]]:
    """Yield the functions that a worker calls, if it serves these queues, or with None all of them."""
    for function, queues in hooks:
        if queues is None or served is None or not queues.isdisjoint(served):
            yield function
