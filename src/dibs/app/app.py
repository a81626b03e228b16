"""`App`: a set of handlers, and the store that their tasks live in."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, Self, TypeVar, Unpack, cast, get_args, overload

from dibs.app import callables, schedules
from dibs.app.context import Context
from dibs.app.handler import Handler, RetryOn
from dibs.client.aio import AsyncClient
from dibs.client.batch import Batch
from dibs.core import options, validation
from dibs.core.options import Options
from dibs.core.validation import Duration, shown
from dibs.errors import InvalidTask

P = ParamSpec("P")
R = TypeVar("R")
Hook = TypeVar("Hook", bound=Callable[[], Any])
Around = TypeVar("Around", bound=Callable[[Context], Iterator[Any] | AbstractContextManager[Any]])


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Handler[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Handler[P, R, R]: ...


class App:
    """Creating one connects to nothing. The arguments are those of `Client`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_payload: int | None = None,
        max_result: int | None = None,
    ) -> None:
        self.aclient = AsyncClient(
            url, namespace=namespace, timeout=timeout, max_payload=max_payload, max_result=max_result
        )
        self.client = self.aclient._client
        self._session = self.client._session
        self._handlers: dict[str, Handler[Any, Any, Any]] = {}
        self.handlers: Mapping[str, Handler[Any, Any, Any]] = MappingProxyType(self._handlers)
        self._schedules: dict[str, schedules.Schedule] = {}
        self._startup: list[Callable[[], Any]] = []
        self._shutdown: list[Callable[[], Any]] = []
        self._middleware: list[Callable[[Context], Any]] = []

    def configure(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_payload: int | None = None,
        max_result: int | None = None,
    ) -> None:
        """Change what is given, and leave the rest. A new URL or namespace closes the old connections."""
        self._session.configure(url, namespace, timeout, max_payload, max_result)

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Handler[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Handler[P, R, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **declared: Unpack[Options],
    ) -> TaskDecorator: ...
    def task(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **declared: Unpack[Options],
    ) -> Any:
        """Make a function a handler.

        `isolate` runs each task alone in a process. `retry_on` is an exception class, a tuple of them or a
        predicate; any other error goes straight to the dead letters.
        """
        retry_on = _checked_retry_on(retry_on)
        return self._register(function, name, declared, local=True, isolate=isolate, retry_on=retry_on)

    @overload
    def declare(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Handler[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def declare(self, function: Callable[P, R], /) -> Handler[P, R, R]: ...
    @overload
    def declare(self, /, *, name: str | None = None, **declared: Unpack[Options]) -> TaskDecorator: ...
    def declare(
        self, function: Any = None, /, *, name: str | None = None, **declared: Unpack[Options]
    ) -> Any:
        """Give a type to a handler that another code base runs. This app's workers never claim it."""
        return self._register(function, name, declared, local=False)

    def _register(self, function: Any, name: str | None, declared: Options, **traits: Any) -> Any:
        resolved = options.resolve(declared)
        caller = sys._getframe(2)
        # Annotations may name classes that are local to the function which defines the handler.
        local_names = {} if caller.f_locals is caller.f_globals else caller.f_locals
        scope = {key: value for key, value in local_names.items() if _may_annotate(value)}

        module = caller.f_globals.get("__name__", "")

        def register(function: Any) -> Handler[Any, Any, Any]:
            if isinstance(function, classmethod):
                raise InvalidTask(
                    "handler: a task has no class to call a classmethod on; register the bound method after "
                    "the class, as in app.task(Class.method)"
                )
            if isinstance(function, staticmethod):
                function = function.__func__
            if not callable(function):
                raise InvalidTask(f"handler: expected a function, got {shown(function)}; write name=...")
            if name is None and not hasattr(function, "__name__"):
                raise InvalidTask(
                    f"name: {shown(function)} has no name of its own; write app.task(name=...)(it)"
                )
            chosen = validation.text("name", function.__name__ if name is None else name)
            if chosen in self._handlers:
                raise InvalidTask(f"name: this app already has a handler {chosen!r}; give one of them name=")
            self._handlers[chosen] = Handler(self, function, chosen, resolved, scope, module=module, **traits)
            return self._handlers[chosen]

        return register if function is None else register(function)

    def batch(self, key: str | None = None, *, connection: Any = None) -> Batch:
        """Store the tasks enqueued inside the `with` block together, or not at all; once for each `key`."""
        return Batch(self._session, key, connection)

    def schedule(
        self,
        handler: Handler[Any, Any, Any],
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: str = "UTC",
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        catch_up: int = 1,
        skip_if_running: bool = False,
    ) -> None:
        """Have this app's workers enqueue a task at each tick. Of missed ticks, the last `catch_up` run."""
        made = schedules.declare(handler, cron, every, tz, name, payload, catch_up, skip_if_running)
        if self._schedules.setdefault(made.name, made) is not made:
            raise InvalidTask(f"name: this app already has a schedule {made.name!r}; give one of them name=")

    def on_startup(self, hook: Hook) -> Hook:
        """Call `hook`, a `def` or `async def`, in each process that runs handlers, before the first."""
        self._startup.append(hook)
        return hook

    def on_shutdown(self, hook: Hook) -> Hook:
        """Call `hook` in each process that runs handlers, after the last, unless it is killed."""
        self._shutdown.append(hook)
        return hook

    def middleware(self, around: Around) -> Around:
        """Run each attempt inside `around(ctx)`: a generator that yields once, or a context manager."""
        if inspect.isasyncgenfunction(inspect.unwrap(around)) or inspect.iscoroutinefunction(around):
            raise InvalidTask("middleware: write a plain def; it then serves coroutines and functions alike")
        function: Any = around
        generator = inspect.isgeneratorfunction(function)
        self._middleware.append(contextlib.contextmanager(function) if generator else function)
        return around


def _may_annotate(value: Any) -> bool:
    from_typing = type(value).__module__ in ("typing", "typing_extensions", "types")
    return from_typing or isinstance(value, type) or inspect.ismodule(value)


def _checked_retry_on(rule: Any) -> RetryOn | None:
    if rule is None or (isinstance(rule, type) and issubclass(rule, BaseException)):
        return rule
    if isinstance(rule, tuple | list | set | frozenset) or get_args(rule):
        members = tuple(map(_checked_retry_on, get_args(rule) or rule))
        if all(isinstance(member, type | tuple) for member in members):
            return tuple(kind for one in members for kind in (one if isinstance(one, tuple) else [one]))  # type: ignore[misc]
    elif callable(rule) and not isinstance(rule, type):
        if inspect.iscoroutinefunction(rule):
            raise InvalidTask("retry_on: the predicate is never awaited; write a plain def")
        try:
            callables.signature_of(rule, follow_wrapped=False).bind(None)
        except TypeError:
            raise InvalidTask("retry_on: the predicate must take one argument, the exception") from None
        except ValueError:  # a built-in function that has no signature
            pass
        return cast(RetryOn, rule)
    raise InvalidTask(f"retry_on: expected exception classes or one predicate, got {shown(rule)}")
