"""`App`: a set of handlers, and the store that their tasks live in."""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, Self, TypeVar, Unpack, cast, overload

from dibs.app import schedules
from dibs.app.bulk import BulkHandler, BulkTaskDecorator
from dibs.app.context import Context
from dibs.app.definition import BulkOptions, RetryOn
from dibs.app.handler import Handler
from dibs.app.process_hooks import ProcessHook, add_hook
from dibs.app.retry_on import checked_retry_on
from dibs.client.aio import AsyncClient
from dibs.client.batch import Batch
from dibs.core import codec, options, validation
from dibs.core.options import Options
from dibs.core.records import EXCHANGE_ROWS
from dibs.core.schedules import checked_times
from dibs.core.validation import Duration
from dibs.errors import InvalidTask, shown

P = ParamSpec("P")
R = TypeVar("R")
Hook = TypeVar("Hook", bound=Callable[[], Any])
Stamp = TypeVar("Stamp", bound=Callable[[str, dict[str, str]], object])
Observer = TypeVar("Observer", bound=Callable[[str, str], object])
Around = TypeVar("Around", bound=Callable[[Context], Iterator[Any] | AbstractContextManager[Any]])


class TaskDecorator(Protocol):
    """What `App.task` and `App.declare` return when they are given options and no function."""

    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Handler[P, R, Coroutine[Any, Any, R]]:
        """Register the function and return its `Handler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(self, function: Callable[P, R], /) -> Handler[P, R, R]:
        """Register the function and return its `Handler`. Raises `InvalidTask` if it cannot be one."""


class App:
    """A set of handlers, schedules and hooks, and the store that their tasks live in."""

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_payload: int | None = None,
        max_result: int | None = None,
    ) -> None:
        """Choose the store. Nothing connects until the first call.

        `url` defaults to `$DIBS_URL` and then to "sqlite:///dibs.db", and `namespace` to `$DIBS_NAMESPACE`
        and then to "dibs". A call that cannot reach the store is resent until `timeout` (15 s) has passed.
        `max_payload` and `max_result` are in bytes (1 MB each). Raises `InvalidTask` for a bad value.
        """
        self.aclient = AsyncClient(
            url, namespace=namespace, timeout=timeout, max_payload=max_payload, max_result=max_result
        )
        """An `AsyncClient` for this app's store."""
        self.client = self.aclient._client
        """A `Client` for this app's store."""
        self._session = self.client._session
        self._handlers: dict[str, Handler[Any, Any, Any]] = {}
        self.handlers: Mapping[str, Handler[Any, Any, Any]] = MappingProxyType(self._handlers)
        """The registered handlers by name, as a read-only mapping."""
        self._startup: list[ProcessHook] = []
        self._shutdown: list[ProcessHook] = []
        self._running_workers: list[object] = []
        self._middleware: list[Callable[[Context], Any]] = []
        self._worker_hooks: list[Callable[[str, str], object]] = []
        self.worker_defaults: dict[str, int] = {}
        """What `dibs worker` uses for "concurrency", "processes", "max_tasks" and "max_memory" where its
        command line gives none.
        """
        self._declaration_hook: Callable[[Any, str | None, Options], tuple[str | None, Options]] | None = None

    def configure(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_payload: int | None = None,
        max_result: int | None = None,
    ) -> None:
        """Change the settings that are given, and leave the rest. They are those of the constructor.

        A new URL or namespace closes the old connections. Raises `InvalidTask` for a bad value.
        """
        self._session.configure(url, namespace, timeout, max_payload, max_result)

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Handler[P, R, Coroutine[Any, Any, R]]:
        """Register a function as a handler and return its `Handler`. Write `@app.task` or `@app.task(...)`.

        `name` defaults to the function's. `isolate` runs each task alone in a process. With `retry_on`, any
        other error makes a dead letter at once. The other keywords are the `Options` of its tasks. Raises
        `InvalidTask` if the name is taken, or if the function's arguments cannot be stored by name.
        """

    @overload
    def task(self, function: Callable[P, R], /) -> Handler[P, R, R]:
        """Register a function as a handler and return its `Handler`. Write `@app.task` or `@app.task(...)`.

        `name` defaults to the function's. `isolate` runs each task alone in a process. With `retry_on`, any
        other error makes a dead letter at once. The other keywords are the `Options` of its tasks. Raises
        `InvalidTask` if the name is taken, or if the function's arguments cannot be stored by name.
        """

    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **declared: Unpack[Options],
    ) -> TaskDecorator:
        """Register a function as a handler and return its `Handler`. Write `@app.task` or `@app.task(...)`.

        `name` defaults to the function's. `isolate` runs each task alone in a process. With `retry_on`, any
        other error makes a dead letter at once. The other keywords are the `Options` of its tasks. Raises
        `InvalidTask` if the name is taken, or if the function's arguments cannot be stored by name.
        """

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
        """Register a function as a handler and return its `Handler`. Write `@app.task` or `@app.task(...)`.

        `name` defaults to the function's. `isolate` runs each task alone in a process. With `retry_on`, any
        other error makes a dead letter at once. The other keywords are the `Options` of its tasks. Raises
        `InvalidTask` if the name is taken, or if the function's arguments cannot be stored by name.
        """
        retry_on = checked_retry_on(retry_on)
        return self._register(function, name, declared, local=True, isolate=isolate, retry_on=retry_on)

    def bulk_task(
        self,
        *,
        size: int,
        wait: Duration = 0.1,
        name: str | None = None,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **declared: Unpack[Options],
    ) -> BulkTaskDecorator:
        """Return a decorator that registers a function which takes a list, with one item from each task.

        A call starts once `size` tasks are ready, or `wait` after the oldest was due, and takes one slot. The
        function returns None, or a list with a result or an exception for each item. The other keywords are
        those of `task`. Raises `InvalidTask` for a bad value.
        """
        bulk = BulkOptions(
            validation.integer("size", size, 1, EXCHANGE_ROWS), validation.duration("wait", wait)
        )
        traits = {"isolate": isolate, "retry_on": checked_retry_on(retry_on), "bulk": bulk}
        return cast(BulkTaskDecorator, self._register(None, name, declared, local=True, **traits))

    @overload
    def declare(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Handler[P, R, Coroutine[Any, Any, R]]:
        """Return a typed `Handler` for tasks that another code base runs.

        Use it as a decorator, like `task`. This app's workers never claim its tasks. Raises `InvalidTask` if
        the name is taken.
        """

    @overload
    def declare(self, function: Callable[P, R], /) -> Handler[P, R, R]:
        """Return a typed `Handler` for tasks that another code base runs.

        Use it as a decorator, like `task`. This app's workers never claim its tasks. Raises `InvalidTask` if
        the name is taken.
        """

    @overload
    def declare(self, /, *, name: str | None = None, **declared: Unpack[Options]) -> TaskDecorator:
        """Return a typed `Handler` for tasks that another code base runs.

        Use it as a decorator, like `task`. This app's workers never claim its tasks. Raises `InvalidTask` if
        the name is taken.
        """

    def declare(
        self, function: Any = None, /, *, name: str | None = None, **declared: Unpack[Options]
    ) -> Any:
        """Return a typed `Handler` for tasks that another code base runs.

        Use it as a decorator, like `task`. This app's workers never claim its tasks. Raises `InvalidTask` if
        the name is taken.
        """
        return self._register(function, name, declared, local=False)

    def _register(self, function: Any, name: str | None, declared: Options, **traits: Any) -> Any:
        resolved = options.resolve(declared)
        caller = sys._getframe(2)
        # Annotations may name classes that are local to the function which defines the handler.
        local_names = {} if caller.f_locals is caller.f_globals else caller.f_locals
        scope = {key: value for key, value in local_names.items() if _may_annotate(value)}

        module = caller.f_globals.get("__name__", "")
        kind = BulkHandler if "bulk" in traits else Handler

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
            named, own = name, resolved
            if self._declaration_hook:
                named, changed = self._declaration_hook(function, name, declared)
                own = options.resolve(changed)
            if named is None and not hasattr(function, "__name__"):
                raise InvalidTask(
                    f"name: {shown(function)} has no name of its own; write app.task(name=...)(it)"
                )
            chosen = validation.text("name", function.__name__ if named is None else named)
            if chosen in self._handlers:
                raise InvalidTask(f"name: this app already has a handler {chosen!r}; give one of them name=")
            handler: Handler[Any, Any, Any] = kind(
                self, function, chosen, own, scope, module=module, **traits
            )
            handler._checked(own)
            handler._refuse_hook_loop()
            self._handlers[chosen] = handler
            self._session.payload_encoders[chosen] = handler._encode_replacement
            return handler

        return register if function is None else register(function)

    def _result_shape(self, name: str) -> codec.Shape:
        handler = self._handlers.get(name)
        return handler._signature.result if handler else codec.PLAIN

    def batch(self, key: str | None = None, *, connection: Any = None) -> Batch:
        """Return a context manager that stores the tasks enqueued in its block together, or not at all.

        With a `key`, the same tasks are stored only once, and other tasks under that key raise `KeyConflict`
        as the block ends. With `connection`, they are stored in your own SQL transaction. An enqueue that
        would take the batch over 20,000 tasks or 64 MB raises `TooLarge`.
        """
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
        """Have this app's workers enqueue one task, with `payload` as its arguments, at each tick.

        Give either `cron`, which is read in the zone `tz`, or the interval `every`. After an outage, the
        latest `catch_up` of the missed ticks run. `skip_if_running` skips a tick while the previous task is
        unfinished. Raises `InvalidTask` if the times or payload are bad, or if `name`, by default the
        handler's, is taken. It warns if a worker has started already: `Client.put_schedule` is for that.
        """
        build = schedules.declare(handler, checked_times(cron, every, tz), payload, catch_up, skip_if_running)
        name = handler.name if name is None else validation.text("name", name)
        if self._running_workers:
            warnings.warn(
                f"the schedule {name!r} is declared after its worker has started, so it ends with this "
                "process and may never fire; declare it as the app is imported, or store it with "
                "client.put_schedule",
                RuntimeWarning,
                stacklevel=2,
            )
        if self._session.declared_schedules.setdefault(name, build) is not build:
            raise InvalidTask(f"name: this app already has a schedule {name!r}; give one of them name=")

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Note that a worker of this app is running in this process."""
        self._running_workers.append(self)
        try:
            yield
        finally:
            self._running_workers.pop()

    @overload
    def on_startup(self, hook: Hook, *, queues: Iterable[str] | None = None) -> Hook:
        """Call `hook`, a `def` or an `async def`, in each process that runs handlers, before the first one.

        With `queues`, only workers that serve one of those do so. Returns the hook, or without one a
        decorator, so write `@app.on_startup` or `@app.on_startup(queues=[...])`.
        """

    @overload
    def on_startup(self, *, queues: Iterable[str] | None = None) -> Callable[[Hook], Hook]:
        """Call `hook`, a `def` or an `async def`, in each process that runs handlers, before the first one.

        With `queues`, only workers that serve one of those do so. Returns the hook, or without one a
        decorator, so write `@app.on_startup` or `@app.on_startup(queues=[...])`.
        """

    def on_startup(self, hook: Any = None, *, queues: Iterable[str] | None = None) -> Any:
        """Call `hook`, a `def` or an `async def`, in each process that runs handlers, before the first one.

        With `queues`, only workers that serve one of those do so. Returns the hook, or without one a
        decorator, so write `@app.on_startup` or `@app.on_startup(queues=[...])`.
        """
        return add_hook(self._startup, hook, queues)

    @overload
    def on_shutdown(self, hook: Hook, *, queues: Iterable[str] | None = None) -> Hook:
        """Call `hook` in each process that runs handlers, after the last one, unless the process is killed.

        It takes what `on_startup` does, and likewise returns the hook or a decorator.
        """

    @overload
    def on_shutdown(self, *, queues: Iterable[str] | None = None) -> Callable[[Hook], Hook]:
        """Call `hook` in each process that runs handlers, after the last one, unless the process is killed.

        It takes what `on_startup` does, and likewise returns the hook or a decorator.
        """

    def on_shutdown(self, hook: Any = None, *, queues: Iterable[str] | None = None) -> Any:
        """Call `hook` in each process that runs handlers, after the last one, unless the process is killed.

        It takes what `on_startup` does, and likewise returns the hook or a decorator.
        """
        return add_hook(self._shutdown, hook, queues)

    def on_worker(self, hook: Observer) -> Observer:
        """Call `hook(event, worker_name)` in the process that claims tasks, and not in its children.

        The events are "starting", "ready", "stopping" and "stopped". If the hook raises at one of the first
        two, the worker does not start. Returns the hook, so this can be a decorator.
        """
        self._worker_hooks.append(hook)
        return hook

    def on_enqueue(self, hook: Stamp) -> Stamp:
        """Call `hook(name, headers)` before each task that this app or its clients enqueue is stored.

        The hook may change `headers`, which has the task's own and those that it inherits. If it raises,
        nothing is stored. It is not called for a schedule's tasks. Returns the hook, so this can be a
        decorator. Raises `InvalidTask` if it is an `async def` or a generator.
        """
        never_run = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if not callable(hook) or any(test(hook) for test in never_run):
            raise InvalidTask("on_enqueue: write a plain def; it then serves enqueue and aenqueue alike")
        self._session.header_hooks.append(hook)
        return hook

    def middleware(self, around: Around) -> Around:
        """Run each attempt inside `around(ctx)`, which yields once or returns a context manager.

        Returns `around`, so this can be a decorator. Raises `InvalidTask` if it is an `async def`.
        """
        if inspect.isasyncgenfunction(inspect.unwrap(around)) or inspect.iscoroutinefunction(around):
            raise InvalidTask("middleware: write a plain def; it then serves coroutines and functions alike")
        function: Any = around
        generator = inspect.isgeneratorfunction(function)
        self._middleware.append(contextlib.contextmanager(function) if generator else function)
        return around


def _may_annotate(value: Any) -> bool:
    from_typing = type(value).__module__ in ("typing", "typing_extensions", "types")
    return from_typing or isinstance(value, type) or inspect.ismodule(value)
