"""`Handler`: a function that can be enqueued."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, cast

from dibs.app.context import Context
from dibs.app.definition import Definition
from dibs.app.refs import TaskRef
from dibs.client.claims import known_id
from dibs.client.collector import Collector, open_collector
from dibs.client.enlisting import Enlisted, aenlist, enlist
from dibs.client.results import handler_context, inherited
from dibs.client.sending import send
from dibs.core import building, codec, options, templates
from dibs.core.options import NewTask, Options, ResolvedOptions, TaskLike
from dibs.core.records import InsertParams, Stored
from dibs.errors import InvalidTask

P = ParamSpec("P")
R = TypeVar("R")  # This is the type of the result.
C = TypeVar("C")  # A direct call returns this: the result, or a coroutine that gives it.


class Handler(Definition, Generic[P, R, C]):
    """A function that can be enqueued, or called as it is. `App.task` and `App.declare` return one."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        """Call the function here and now, with no task stored, and return or raise what it does.

        `dibs.context()` works inside the call, but its steps are not stored and its sleeps end at once.
        """
        return self._call_in(Context._for_direct_call(self, args, kwargs), args, kwargs)

    def _call_in(self, context: Context, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> C:
        if self._is_async and inspect.iscoroutinefunction(self._declared):
            return cast(C, _await_in(context, lambda: self._declared(*args, **kwargs)))
        reset = handler_context.set(context)
        try:
            value = self._declared(*args, **kwargs)
        finally:
            handler_context.reset(reset)
        return cast(C, _await_in(context, lambda: value) if inspect.iscoroutine(value) else value)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._declared, other._is_async = self._declared, self._is_async
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Functions are not copied either.

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a handler to another process as the place to import it from, as Python does for a function."""
        for module in (self._module, self.__module__):
            for attribute, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
                if value is self._app or (type(value) is type(self) and value._app is self._app):
                    return _imported, (module, attribute, self.name, self._options)
        raise TypeError(
            f"handler {self.name!r} cannot go to another process, which could not import it; define it and "
            "its app at the top level of a module"
        )

    def using(self, **changes: Unpack[Options]) -> Self:
        """Return a copy of this handler that enqueues with these options in place of its own.

        Raises `InvalidTask` for an unknown option, a bad value, or options that cannot be combined.
        """
        other = self.__copy__()
        other._options = self._checked(options.resolve(changes, self._options))
        return other

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskRef[R]:
        """Store a task that calls the handler with these arguments, and return its `TaskRef`.

        A repeated `key`, or a `unique` string that an unfinished task has, returns a ref to the existing
        task. So does `debounce` while a task is pending, and that task gets these arguments. Raises
        `InvalidTask` if an argument is missing, unknown or would not come back equal from JSON, `TooLarge` if
        the payload is over `max_payload`, and `KeyConflict` if the key already names a task with another
        payload.
        """
        params, session = self._params(kwargs, args), self._app._session
        if session.framework and (enlisted := enlist(session, [params], self._options.connection)):
            return self._enlisted(enlisted, params)
        if collector := open_collector(session):
            return self._collected(collector, params)
        return self._answer(params, send(session, [params], self._options.connection))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskRef[R]:
        """Store a task that calls the handler with these arguments, and return its `TaskRef`.

        A repeated `key`, or a `unique` string that an unfinished task has, returns a ref to the existing
        task. So does `debounce` while a task is pending, and that task gets these arguments. Raises
        `InvalidTask` if an argument is missing, unknown or would not come back equal from JSON, `TooLarge` if
        the payload is over `max_payload`, and `KeyConflict` if the key already names a task with another
        payload.
        """
        params, session = self._params(kwargs, args), self._app._session
        if session.framework and (enlisted := await aenlist(session, [params], self._options.connection)):
            return self._enlisted(enlisted, params)
        if collector := open_collector(session):
            return self._collected(collector, params)
        return self._answer(params, await self._app.aclient._send([params], self._options.connection))

    def ref(self, id: TaskLike) -> TaskRef[R]:
        """Return a typed ref to a task of this handler that was enqueued elsewhere.

        This does not read the store. Raises `TaskNotFound` only if no task could have such an id.
        """
        return TaskRef(self._app, known_id(id), self.name)

    def new_task(self, payload: Mapping[str, Any] | None = None, **changes: Unpack[Options]) -> NewTask:
        """Return a `NewTask` for `Client.enqueue_many`, with this handler's options and any `changes` to
        them.

        `payload` holds the arguments, as the handler takes them or as JSON values. Raises `InvalidTask` if
        they do not fit the annotations.
        """
        app, signature = self._app, self._signature
        try:
            data, outputs = building.encode_payload(self.name, payload, app._session.max_payload)
        except InvalidTask:
            if not isinstance(payload, Mapping):
                raise
            # It is not plain JSON, but the annotations may allow it, as they can a date or a dataclass.
            data, outputs = signature.encode_either(app, payload, app._session.max_payload)
        if outputs:
            raise InvalidTask(
                f"payload of {self.name!r}: another task's .output works only in a call of enqueue"
            )
        data, _ = signature.encode(signature.decode(app, data), app._session.max_payload)
        task = NewTask(self.name, codec.decode(data))
        task._options = self._checked(options.resolve(changes, self._options))
        task._options = self._with_known_hook(task._options)
        task._defaults = signature.defaults if task._options.has_templates else None
        if task._options.limit:
            # The defaults that limit keys name also go in the payload. Stored tasks have them there, and a
            # repeated `key` is compared with those.
            named = {name for limit in task._options.limit for name in templates.arguments("", limit.key)}
            defaults = {name: value for name, value in signature.defaults.items() if name in named}
            task.payload = {**defaults, **codec.decode(data)}
        return task

    def _params(self, kwargs: Mapping[str, Any], args: tuple[Any, ...] = ()) -> InsertParams:
        session, resolved = self._app._session, self._options
        if resolved.on_failure:
            resolved = self._with_known_hook(resolved)
        payload, outputs = self._signature.encode(kwargs, session.max_payload, args)
        defaults = self._signature.defaults if resolved.has_templates else None
        meta = session.meta(self.name, resolved.queue)
        return building.insert_params(
            self.name,
            payload,
            resolved,
            outputs,
            meta,
            defaults,
            "",
            inherited(session),
            session.header_hooks,
        )

    def _checked(self, resolved: ResolvedOptions) -> ResolvedOptions:
        """Return the options, or raise `InvalidTask` if a key template names no argument of the handler."""
        parameters = self._signature.interface.parameters
        for option, template in resolved.key_templates() if resolved.has_templates else ():
            for name in templates.arguments(option, template):
                if not any(name == one.name or one.kind is one.VAR_KEYWORD for one in parameters):
                    takes = ", ".join(one.name for one in parameters) or "none"
                    raise InvalidTask(
                        f"{option}: {template!r} names {name!r}, which is not an argument of {self.name!r}; "
                        f"it takes {takes}"
                    )
        return resolved

    def _collected(self, collector: Collector, params: InsertParams) -> TaskRef[R]:
        collector.add([params], self._options.connection)  # A batch with a key changes the id here.
        ref: TaskRef[R] = TaskRef(self._app, params.id, self.name)
        collector.on_duplicate(params, functools.partial(setattr, ref, "id"))
        return ref

    def _enlisted(self, enlisted: Enlisted, params: InsertParams) -> TaskRef[R]:
        ref = self._answer(params, enlisted.stored)
        enlisted.ids.on_duplicate(params, functools.partial(setattr, ref, "id"))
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
    """Return the handler of this name, from the app that the module's attribute is or belongs to."""
    found = getattr(importlib.import_module(module), attribute)
    handler: Handler[Any, Any, Any] = getattr(found, "_app", found).handlers[name]
    if handler._options != resolved:
        handler = copy.copy(handler)
        handler._options = resolved
    return handler
