"""`Handler`: a function that can be enqueued."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, cast

from dibs.app.context import Context
from dibs.app.refs import TaskRef
from dibs.app.signature import Signature
from dibs.client.claims import known_id
from dibs.client.collector import Collector, open_collector
from dibs.client.results import handler_context
from dibs.client.sending import send
from dibs.core import building, codec, options
from dibs.core.options import NewTask, Options, ResolvedOptions, TaskLike
from dibs.core.records import InsertParams, Stored
from dibs.errors import InvalidTask

if TYPE_CHECKING:
    from dibs.app.app import App

P = ParamSpec("P")
R = TypeVar("R")  # the result
C = TypeVar("C")  # what a plain call returns: the result, or a coroutine that gives it

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[BaseException], bool]


class Handler(Generic[P, R, C]):
    """What `@app.task` and `@app.declare` return."""

    # `functools.wraps` copies `__dict__`, and a wrapper round an async handler need not be async itself.
    __slots__ = ("__dict__", "__weakref__", "_declared", "_is_async")

    def __init__(
        self,
        app: App,
        function: Callable[..., Any],
        name: str,
        resolved: ResolvedOptions,
        scope: Mapping[str, Any],
        *,
        module: str,
        local: bool,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
    ) -> None:
        if isinstance(function, Handler):  # calling it would replace the task's context with a throwaway one
            function = function._declared
        self._signature = Signature(name, function, scope)
        if self._signature.interface.is_generator:
            raise InvalidTask(f"handler {name!r}: a generator would never run; return a value instead")
        functools.update_wrapper(self, function, updated=())
        self.name = name
        self._app = app
        self._declared: Callable[..., Any] = function
        self._module = module
        self._options = resolved
        self._local = local
        self._isolate = isolate
        self._retry_on = retry_on
        self._result_label = f"result of {name!r}"
        self._is_async = self._signature.interface.is_async

    def __repr__(self) -> str:
        return f"<handler {self.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        """Run the function here and now, with no queue and a throwaway context."""
        context = Context._throwaway(self)
        if self._is_async and inspect.iscoroutinefunction(self._declared):
            return cast(C, _await_in(context, lambda: self._declared(*args, **kwargs)))
        reset = handler_context.set(context)
        try:
            value = self._declared(*args, **kwargs)
        finally:
            handler_context.reset(reset)
        return cast(C, _await_in(context, lambda: value) if inspect.iscoroutine(value) else value)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        """What a worker calls with a task's arguments, by keyword. If `_is_async`, it awaits the result."""
        self._warn_of_outer_decorator()
        function, signature = self._declared, self._signature
        if signature.takes_keywords and (not self._is_async or inspect.iscoroutinefunction(function)):
            return function

        def call(**arguments: Any) -> Any:
            leading, keywords = signature.split(arguments)
            return function(*leading, **keywords)

        async def acall(**arguments: Any) -> Any:
            value = call(**arguments)  # a decorator may answer without calling the coroutine function
            return await value if inspect.isawaitable(value) else value

        return acall if self._is_async else call

    def _warn_of_outer_decorator(self) -> None:
        outer = getattr(sys.modules.get(self._module), getattr(self, "__name__", ""), None)
        if callable(outer) and outer is not self and inspect.unwrap(outer, stop=lambda f: f is self) is self:
            warnings.warn(
                f"handler {self.name!r} has a decorator above @app.task, which its tasks do not run; "
                "put @app.task on top",
                stacklevel=2,
            )

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._declared, other._is_async = self._declared, self._is_async
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as a function is

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a function, a handler goes to another process as the place to import it from."""
        for module in (self._module, self.__module__):
            for attribute, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
                if value is self._app or (type(value) is type(self) and value._app is self._app):
                    return _imported, (module, attribute, self.name, self._options)
        raise TypeError(
            f"handler {self.name!r} cannot go to another process, which could not import it; define it and "
            "its app at the top level of a module"
        )

    def using(self, **changes: Unpack[Options]) -> Self:
        """The same handler, enqueued with other options."""
        other = copy.copy(self)
        other._options = options.resolve(changes, self._options)
        return other

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskRef[R]:
        params, session = self._params(kwargs, args), self._app._session
        if collector := open_collector(session):
            return self._collected(collector, params)
        return self._answer(params, send(session, [params], self._options.connection))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskRef[R]:
        params = self._params(kwargs, args)
        if collector := open_collector(self._app._session):
            return self._collected(collector, params)
        return self._answer(params, await self._app.aclient._send([params], self._options.connection))

    def ref(self, id: TaskLike) -> TaskRef[R]:
        """A typed ref to a task of this handler that was enqueued elsewhere."""
        return TaskRef(self._app, known_id(id), self.name)

    def new_task(self, payload: Mapping[str, Any] | None = None, **changes: Unpack[Options]) -> NewTask:
        """A task for `Client.enqueue_many` from JSON values, checked and with this handler's options."""
        app, signature = self._app, self._signature
        data, _ = building.encode_payload(self.name, payload, app._session.max_payload)
        data, _ = signature.encode(signature.decode(app, data), app._session.max_payload)
        task = NewTask(self.name, codec.decode(data))
        task._options = options.resolve(changes, self._options)
        if task._options.limit:
            # Limit keys are filled from the payload alone from here on.
            named = {f.split(".")[0] for x in task._options.limit for f in options.template_fields("", x.key)}
            defaults = {name: value for name, value in signature.defaults.items() if name in named}
            task.payload = {**defaults, **codec.decode(data)}
        return task

    def _params(self, kwargs: Mapping[str, Any], args: tuple[Any, ...] = ()) -> InsertParams:
        session, resolved = self._app._session, self._options
        payload, outputs = self._signature.encode(kwargs, session.max_payload, args)
        defaults = self._signature.defaults if resolved.limit else None
        meta = session.meta(self.name, resolved.queue) if session.enqueue_hooks else None
        return building.insert_params(self.name, payload, resolved, outputs, meta, defaults)

    def _collected(self, collector: Collector, params: InsertParams) -> TaskRef[R]:
        collector.add([params], self._options.connection)  # A batch with a key changes the id here.
        ref: TaskRef[R] = TaskRef(self._app, params.id, self.name)
        collector.on_duplicate(params, functools.partial(setattr, ref, "id"))
        return ref

    def _answer(self, params: InsertParams, stored: Stored) -> TaskRef[R]:
        answer = stored.records[0] or params
        return TaskRef(self._app, answer.id, answer.name)


async def _await_in(context: Context, start: Callable[[], Awaitable[Any]]) -> Any:
    reset = handler_context.set(context)
    try:
        return await start()
    finally:
        handler_context.reset(reset)


def _imported(module: str, attribute: str, name: str, resolved: ResolvedOptions) -> Handler[Any, Any, Any]:
    """The handler of this name, in the app that the module's attribute is or belongs to."""
    found = getattr(importlib.import_module(module), attribute)
    handler: Handler[Any, Any, Any] = (found._app if isinstance(found, Handler) else found).handlers[name]
    if handler._options != resolved:
        handler = copy.copy(handler)
        handler._options = resolved
    return handler
