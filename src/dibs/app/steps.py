"""Steps: functions whose values are stored, so that later runs of the handler do not call them again."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar, overload

import msgspec

from dibs.app.calls import Call
from dibs.app.concurrency import StoredOrder, in_thread
from dibs.app.control import GiveBack, Unstorable
from dibs.app.failures import cannot_be_cancelled
from dibs.app.refs import decode
from dibs.app.run import Run, current_step
from dibs.app.signature import returned_by, shape_of
from dibs.client.collector import Collector
from dibs.core import codec
from dibs.core.records import InsertParams, Step
from dibs.errors import InvalidTask, LeaseLost, shown

T = TypeVar("T")


class Steps(Run):
    """The methods of `Context` that run steps."""

    @overload
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, type: type[T], **kwargs: Any) -> T:
        """Call `fn(*args, **kwargs)`, store its value and return it. Later runs return the stored value.

        The value is decoded as `type`, or else by `fn`'s return annotation. What `fn` raises is raised here.
        If that error ends the attempt, it is forgotten, and the retry calls `fn` again. If the handler
        catches it and goes on to another step or wait, later runs raise it again without calling `fn`.
        Raises `InvalidTask` if `name` is used twice in a run, and `LeaseLost` if the task was told to stop.
        """

    @overload
    def step(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
        """Call `fn(*args, **kwargs)`, store its value and return it. Later runs return the stored value.

        The value is decoded as `type`, or else by `fn`'s return annotation. What `fn` raises is raised here.
        If that error ends the attempt, it is forgotten, and the retry calls `fn` again. If the handler
        catches it and goes on to another step or wait, later runs raise it again without calling `fn`.
        Raises `InvalidTask` if `name` is used twice in a run, and `LeaseLost` if the task was told to stop.
        """

    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, type: Any = None, **kwargs: Any) -> Any:
        """Call `fn(*args, **kwargs)`, store its value and return it. Later runs return the stored value.

        The value is decoded as `type`, or else by `fn`'s return annotation. What `fn` raises is raised here.
        If that error ends the attempt, it is forgotten, and the retry calls `fn` again. If the handler
        catches it and goes on to another step or wait, later runs raise it again without calling `fn`.
        Raises `InvalidTask` if `name` is used twice in a run, and `LeaseLost` if the task was told to stop.
        """
        shape = self._shape(name, fn, type)

        def run(call: Call) -> Step:
            with self._inside(call) as collector:
                value = _not_awaitable(fn(*args, **kwargs), "step", "use `await ctx.astep(...)`")
            return self._save(call, shape, value, collector)

        return self._step(name, shape, run)

    @overload
    async def astep(
        self, name: str, fn: Callable[..., Any], /, *args: Any, type: type[T], **kwargs: Any
    ) -> T:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """

    @overload
    async def astep(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """

    @overload
    async def astep(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """

    async def astep(
        self, name: str, fn: Callable[..., Any], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> Any:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """
        shape = self._shape(name, fn, type)
        is_async = inspect.iscoroutinefunction(fn) or getattr(fn, "_is_async", False)

        async def run(call: Call) -> Step:
            returned: list[Any] = []

            def start() -> None:
                returned.append(fn(*args, **kwargs))

            try:
                with self._inside(call) as collector:
                    start() if is_async else await in_thread(start, owner=self)
                    if inspect.isawaitable(returned[0]):
                        call.in_coroutine = True
                        returned.append(await returned.pop())
            finally:
                call.in_coroutine = False
                # A thread cannot be cancelled, so it may have made a value that the handler will not see.
                if returned and not inspect.isawaitable(returned[0]):
                    saved = await self._in_store_thread(self._save, call, shape, returned[0], collector)
            return saved

        return await self._astep(name, shape, run)

    def atomic(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
        """Run a `step` that calls `fn(connection, *args, **kwargs)` in a transaction, and return its value.

        The connection is to the queue's own database. What `fn` writes commits together with the step, and
        only while the claim holds. `fn` must not commit or roll back. Raises as `step` does, `Unsupported` on
        Redis or in a direct call, and on SQLite `TimeoutError` after a third of the lease.
        """
        shape = self._shape(name, fn, type)
        value: T = self._step(name, shape, lambda call: self._commit(call, shape, fn, args, kwargs))
        return value

    async def aatomic(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run an `atomic` step from a coroutine and return its value. Raises as `atomic` does.

        `fn` must still be synchronous, and is called in a thread.
        """
        shape = self._shape(name, fn, type)
        value: T = await self._astep(
            name, shape, lambda call: in_thread(self._commit, call, shape, fn, args, kwargs, owner=self)
        )
        return value

    def _step(self, name: str, shape: codec.Shape, run: Callable[[Call], Step]) -> Any:
        with self._call("step", name) as call:
            self._store_failures()
            if failure := self._failure_log.stored_failure(call):
                raise self._failure_log.adopt_stored_failure(call, failure) or cannot_be_cancelled(call)
            step = self._journal.find(call.name)
            if step is None:
                if self._must_give_back(call):
                    self._suspend(GiveBack())
                step = run(call)
            return self._read(call, step, shape)

    async def _astep(self, name: str, shape: codec.Shape, run: Callable[[Call], Awaitable[Step]]) -> Any:
        import asyncio

        order = self._stored_orders[asyncio.get_running_loop()]
        await self._wait_for_cancellations()
        with self._call("step", name, asyncio.current_task()) as call:
            await self._aload_journal(call)
            await self._astore_failures()
            if failure := self._failure_log.stored_failure(call):
                if failure.cancelled_after is not None:
                    await self._await_cancellation(call, failure)
                await order.wait_until_next((self._journal.position(failure.after), 1 + failure.index))
                raise self._failure_log.adopt_stored_failure(call, failure) or cannot_be_cancelled(call)
            if step := self._journal.find(call.name):
                await order.wait_until_next((self._journal.position(call.name), 0))
            elif self._must_give_back(call):
                await self._asuspend(call, GiveBack())
            else:
                self._running_steps.add(call)
                try:
                    step = await run(call)
                finally:
                    self._running_steps.discard(call)
            return self._read(call, step, shape)

    @cached_property
    def _stored_orders(self) -> dict[object, StoredOrder]:
        """One for each event loop, since a synchronous handler's threads may each run their own."""
        return defaultdict(StoredOrder)

    @cached_property
    def _running_steps(self) -> set[Call]:
        """The async steps whose functions have been called. The attempt does not end before they do."""
        return set()

    def _must_give_back(self, call: Call) -> bool:
        # Giving the task back from inside a step would repeat that step. A task with max_attempts=1 must not
        # start twice, so it is never given back.
        return self._draining and call.outer is None and self._job.max_attempts > 1

    def _commit(
        self, call: Call, shape: codec.Shape, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Step:
        def work(connection: Any) -> tuple[bytes, Sequence[InsertParams]]:
            with self._inside(call, connection) as collector:
                value = _not_awaitable(fn(connection, *args, **kwargs), "atomic", "give it a plain def")
            return self._encode(call, shape, value), collector.inserts

        return self._journal.atomic(call.name, work)

    def _shape(self, name: str, fn: Callable[..., Any], annotation: Any) -> codec.Shape:
        what = f"step {shown(name)}"
        if not callable(fn):
            raise InvalidTask(f"{what}: expected a function to call, got {shown(fn)}")
        if annotation is not None:
            return shape_of(annotation, what)
        # A handler's `enqueue` is annotated with a type variable, and its ref needs no annotation.
        if getattr(fn, "__module__", "") == "dibs.app.handler":
            return codec.PLAIN
        shape = returned_by(fn, self._handler._signature.scope, what)
        return codec.UNANNOTATED_STEP if shape is codec.JSON_FORM else shape

    @contextlib.contextmanager
    def _inside(self, call: Call, connection: Any = None) -> Iterator[Collector]:
        """Surround a step's function, and collect the tasks that it enqueues."""
        if self._is_told_to_stop() or (self._over and not call.outer):
            raise LeaseLost(f"task {self._job.id} was told to stop, so {call.name!r} is not started")
        if not call.outer:
            self._stay_suspended()
        collector = Collector(self._handler._app._session, connection=connection)
        reset = current_step.set((self, call))
        try:
            with collector:
                yield collector
        finally:
            current_step.reset(reset)

    def _encode(self, call: Call, shape: codec.Shape, value: Any) -> bytes:
        # A function that saw `cancelled` may have returned early, so its value is not stored. One that never
        # looked has finished its work.
        if self._noticed:
            raise LeaseLost(
                f"task {self._job.id} was told to stop, so {call.name!r} is not recorded as finished"
            )
        try:
            return shape.encode(value, f"value of {call.name!r}", self._handler._app._session.max_result)
        except InvalidTask as error:
            # The function succeeded, so the handler must not catch this and act as if it had failed.
            raise self._abort(Unstorable(str(error))) from None

    def _save(self, call: Call, shape: codec.Shape, value: Any, collector: Collector) -> Step:
        step = self._journal.save(call.name, self._encode(call, shape, value), collector.inserts)
        collector.replace_ids(step.aliases)
        return step

    def _read(self, call: Call, step: Step, shape: codec.Shape) -> Any:
        if not call.outer:
            self._journal.release(call.name)
        data = step.value
        for proposed_id, holder in step.aliases.items():
            data = data.replace(proposed_id.encode(), holder.encode())
        try:
            return decode(self._handler._app, shape, data)
        except msgspec.DecodeError as error:
            problem = f"the stored value of {step.name!r} no longer fits its annotation: {error}"
            raise self._abort(Unstorable(f"{problem}; replay afresh")) from None


def _not_awaitable(value: T, kind: str, advice: str) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidTask(f"{kind}: its function is a coroutine; {advice}")
    return value
