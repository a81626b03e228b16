"""Giving `dibs.context()` to tasks that run eagerly, as they do in many test suites."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dibs


def give_context(task: Any) -> Any:
    """Have `task.apply` run as a direct call of a dibs handler does, and return the task."""

    @functools.cache
    def handler() -> Callable[[Callable[[], Any]], Any]:
        # A direct call stores nothing, so this app never opens its store.
        return dibs.App("memory://").task(name=task.name)(lambda call: call())

    def apply(*args: Any, **kwargs: Any) -> Any:
        return handler()(lambda: type(task).apply(task, *args, **kwargs))

    task.apply = apply
    return task
