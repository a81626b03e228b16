"""`Definition`: a handler's function and settings, which is all that running a task needs.

`Handler` extends it with the methods that users call. The two are separate because a direct call of a
handler creates a `Context`, and a `Context` needs these settings.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

from msgspec import Struct
from msgspec.structs import replace

from dibs.app.refs import TaskSource
from dibs.app.signature import Signature
from dibs.core.options import ResolvedOptions, hook_loop
from dibs.core.records import Hook
from dibs.errors import InvalidTask

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[BaseException], bool]
"""The errors to retry: an exception class, a tuple of them, or a function that is given the error."""


class BulkOptions(Struct, frozen=True):
    """How many tasks one call of a bulk handler serves, and how long a call waits for that many."""

    size: int
    wait: int  # in microseconds


class Owner(TaskSource, Protocol):
    """What a handler needs from the `App` that it is registered on."""

    _middleware: list[Callable[[Any], Any]]

    @property
    def handlers(self) -> Mapping[str, Definition]:
        """The registered handlers by name."""


class Definition:
    """A function, with the name and the options that it was registered under."""

    # These two are slots because `functools.wraps` copies `__dict__` to a wrapper, and a wrapper around an
    # async handler need not be async itself.
    __slots__ = ("__dict__", "__weakref__", "_declared", "_is_async")

    _signature_type = Signature

    def __init__(
        self,
        app: Owner,
        function: Callable[..., Any],
        name: str,
        resolved: ResolvedOptions,
        scope: Mapping[str, Any],
        *,
        module: str,
        local: bool,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        bulk: BulkOptions | None = None,
    ) -> None:
        # Calling a handler would replace the task's context with that of a direct call.
        if isinstance(function, Definition):
            function = function._declared
        self._signature = self._signature_type(name, function, scope)
        if self._signature.interface.is_generator:
            raise InvalidTask(f"handler {name!r}: a generator would never run; return a value instead")
        functools.update_wrapper(cast(Any, self), function, updated=())
        self.name = name
        """The name that this handler's tasks are stored under."""
        self._app = app
        self._declared: Callable[..., Any] = function
        self._module = module
        self._options = resolved
        self._local = local  # This is false for `App.declare`, whose tasks other workers run.
        self._isolate = isolate
        self._retry_on = retry_on
        self._bulk = bulk
        self._result_label = f"result of {name!r}"
        self._is_async = self._signature.interface.is_async

    def __repr__(self) -> str:
        return f"<handler {self.name!r}>"

    def _encode_replacement(self, payload: Mapping[str, Any]) -> tuple[bytes, list[str]]:
        """Encode the new payload of an edit, a fork or a `Continue`, as `Signature.encode` does."""
        return self._signature.encode_either(self._app, payload, self._app._session.max_payload)

    def _as_hook(self) -> Hook:
        """Return this handler as another's `on_failure`, or raise `InvalidTask` if it cannot be one."""
        signature = self._signature
        if signature.required - {"failure"} or not ("failure" in signature.shapes or signature.others):
            raise InvalidTask(f"on_failure: {self.name!r} must take one argument, `failure: dibs.Failure`")
        if unfilled := self._options.key_templates():
            what = "tags" if unfilled[0][0] == "tags" else f"{unfilled[0][0]} key"
            raise InvalidTask(
                f"on_failure: the store enqueues {self.name!r} by itself, and cannot fill its {what}; "
                "have the hook enqueue a task with that option"
            )
        return Hook(self.name, self._options.queue, self._options.priority)

    def _with_known_hook(self, resolved: ResolvedOptions) -> ResolvedOptions:
        """Give an `on_failure` that is only a name the queue and priority of the app's handler."""
        hook = resolved.on_failure
        if hook and hook == Hook(hook.name) and (handler := self._app.handlers.get(hook.name)):
            return replace(resolved, on_failure=handler._as_hook())
        return resolved

    def _refuse_hook_loop(self) -> None:
        """Call this before the handler is registered, when those that are have no loop among them."""
        hook = self._options.on_failure
        while hook:
            if hook.name == self.name:
                raise hook_loop(self.name)
            handler = self._app.handlers.get(hook.name)
            hook = handler._options.on_failure if handler else None

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        """The function as a worker calls it, with a task's arguments by keyword.

        If `_is_async` is true, the worker awaits what it returns.
        """
        self._warn_of_outer_decorator()
        function, signature = self._declared, self._signature
        framework = self._app._session.framework if self._is_async else None
        needs_no_wrapper = not self._is_async or (inspect.iscoroutinefunction(function) and not framework)
        if signature.takes_keywords and needs_no_wrapper:
            return function

        def call(**arguments: Any) -> Any:
            leading, keywords = signature.split(arguments)
            return function(*leading, **keywords)

        async def acall(**arguments: Any) -> Any:
            async with framework.around_coroutine() if framework else contextlib.nullcontext():
                # A decorator may return a value without calling the coroutine function.
                value = call(**arguments)
                return await value if inspect.isawaitable(value) else value

        return acall if self._is_async else call

    def _warn_of_outer_decorator(self) -> None:
        this: Any = self
        outer = getattr(sys.modules.get(self._module), getattr(self, "__name__", ""), None)
        if callable(outer) and outer is not this and inspect.unwrap(outer, stop=lambda f: f is this) is this:
            warnings.warn(
                f"handler {self.name!r} has a decorator above @app.task, which its tasks do not run; "
                "put @app.task on top",
                stacklevel=2,
            )
