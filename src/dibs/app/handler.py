"""`Handler`: a function that can be enqueued."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, cast

from dibs import codec, drafts, options
from dibs.app.context import Context
from dibs.app.refs import TaskRef
from dibs.app.signature import Signature
from dibs.client.batch import Batch, open_batch, send
from dibs.client.claims import known_id
from dibs.client.results import handler_context
from dibs.errors import InvalidTask
from dibs.options import NewTask, Options, Plan, TaskLike
from dibs.records import Draft, Stored

if TYPE_CHECKING:
    from dibs.app.app import App

P = ParamSpec("P")
R = TypeVar("R")  # the result
C = TypeVar("C")  # what a plain call returns: the result, or a coroutine that gives it

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[BaseException], bool]


class Handler(Generic[P, R, C]):
    """What `@app.task` and `@app.declare` return."""

    def __init__(
        self,
        app: App,
        function: Callable[..., Any],
        name: str,
        plan: Plan,
        scope: Mapping[str, Any],
        *,
        local: bool,
        isolate: bool = False,
        retry_on: RetryOn | None = None,
    ) -> None:
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidTask(f"handler {name!r}: a generator would never run; return a value instead")
        functools.update_wrapper(self, function, updated=())
        self.name = name
        self._app = app
        self._function = function
        self._plan = plan
        self._signature = Signature(name, function, scope)
        self._local = local
        self._isolate = isolate
        self._retry_on = retry_on
        self._is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
        self._result_label = f"result of {name!r}"

    def __repr__(self) -> str:
        return f"<handler {self.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        """Run the function here and now, with no queue and a throwaway context."""
        if self._is_async:
            return cast(C, self._acall(args, kwargs))
        reset = handler_context.set(Context._throwaway(self))
        try:
            return cast(C, self._function(*args, **kwargs))
        finally:
            handler_context.reset(reset)

    async def _acall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reset = handler_context.set(Context._throwaway(self))
        try:
            return await self._function(*args, **kwargs)
        finally:
            handler_context.reset(reset)

    def using(self, **changes: Unpack[Options]) -> Self:
        """The same handler, enqueued with other options."""
        other = copy.copy(self)
        other._plan = options.plan(changes, self._plan)
        return other

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskRef[R]:
        draft, link = self._draft(kwargs, args), self._app._link
        if batch := open_batch(link):
            return self._collected(batch, draft)
        return self._answer(draft, send(link, [draft], self._plan.connection))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskRef[R]:
        draft = self._draft(kwargs, args)
        if batch := open_batch(self._app._link):
            return self._collected(batch, draft)
        return self._answer(draft, await self._app.aclient._send([draft], self._plan.connection))

    def ref(self, id: TaskLike) -> TaskRef[R]:
        """A typed ref to a task of this handler that was enqueued elsewhere."""
        return TaskRef(self._app, known_id(id), self.name)

    def new_task(self, payload: Mapping[str, Any] | None = None, **changes: Unpack[Options]) -> NewTask:
        """A task for `Client.enqueue_many` from JSON values, checked and with this handler's options."""
        app, signature = self._app, self._signature
        data, _ = drafts.encode_payload(self.name, payload, app._link.max_payload)
        data, _ = signature.encode(signature.decode(app, data), app._link.max_payload)
        task = NewTask(self.name, codec.decode(data))
        task._plan = options.plan(changes, self._plan)
        if task._plan.limit:
            # Limit keys are filled from the payload alone from here on.
            named = {f.split(".")[0] for x in task._plan.limit for f in options.template_fields("", x.key)}
            defaults = {name: value for name, value in signature.defaults.items() if name in named}
            task.payload = {**defaults, **codec.decode(data)}
        return task

    def _draft(self, kwargs: Mapping[str, Any], args: tuple[Any, ...] = ()) -> Draft:
        link, plan = self._app._link, self._plan
        payload, outputs = self._signature.encode(kwargs, link.max_payload, args)
        defaults = self._signature.defaults if plan.limit else None
        meta = link.meta(self.name) if link.stampers else None
        return drafts.draft(self.name, payload, plan, outputs, meta, defaults)

    def _collected(self, batch: Batch, draft: Draft) -> TaskRef[R]:
        ref: TaskRef[R] = TaskRef(self._app, "", self.name)
        batch.add(draft, self._plan.connection, ref._rename)
        ref.id = draft.id  # only now, since a batch with a key chooses the ids
        return ref

    def _answer(self, draft: Draft, stored: Stored) -> TaskRef[R]:
        answer = stored.records[0] or draft
        return TaskRef(self._app, answer.id, answer.name)
