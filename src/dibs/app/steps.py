"""Steps: functions whose values are stored, so that later runs of the handler do not call them again."""

from __future__ import annotations

import inspect
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar, overload

import msgspec

from dibs.app.calls import Call, Failure
from dibs.app.concurrency import StoredOrder, current_task, finish_in_thread, in_thread
from dibs.app.control import GiveBack, Unstorable
from dibs.app.failures import cannot_be_cancelled
from dibs.app.refs import decode
from dibs.app.run import Run, current_step
from dibs.app.step_functions import is_async, step_shape
from dibs.client.collector import Collector
from dibs.core.codec import Shape
from dibs.core.records import Step
from dibs.core.writes import NewStep, Write
from dibs.errors import InvalidTask, LeaseLost
from dibs.stores.contract import StepWrite

T = TypeVar("T")
# Calls a step's function with its arguments, and stores the value in the given shape.
Try = Callable[[Call, Shape, Callable[..., Any], Any, Any], T]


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
        return self._step(name, self._try, fn, args, kwargs, type)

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
        return await self._astep(name, self._atry, fn, args, kwargs, type)

    def atomic(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
        """Run a `step` that calls `fn(connection, *args, **kwargs)` in a transaction, and return its value.

        The connection is to the queue's own database. What `fn` writes commits together with the step, and
        only while the claim holds. `fn` must not commit or roll back. Raises as `step` does, `Unsupported` on
        Redis or in a direct call, and on SQLite `TimeoutError` after a third of the lease.
        """
        value: T = self._step(name, self._commit, fn, args, kwargs, type)
        return value

    async def aatomic(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run an `atomic` step from a coroutine and return its value. Raises as `atomic` does.

        `fn` must still be synchronous, and is called in a thread.
        """
        value: T = await self._astep(name, self._acommit, fn, args, kwargs, type)
        return value

    def _step(
        self, name: str, run: Try[Step], fn: Callable[..., Any], args: Any, kwargs: Any, annotation: Any
    ) -> Any:
        shape = step_shape(self._handler, name, fn, annotation)
        call = self._begin("step", name)
        log = self._failure_log
        try:
            if log.has_unstored:
                self._store_failures()
            if failure := log.stored_failure(call):
                raise log.adopt_stored_failure(call, failure) or cannot_be_cancelled(call)
            step = self._journal.find(call.name)
            if step is None:
                if self._must_give_back(call):
                    self._suspend(call, GiveBack())
                self._journal.check_room()
                step = run(call, shape, fn, args, kwargs)
            value = self._read(call, step, shape)
        except BaseException as error:
            self._end_raised(call, error)
            raise
        self._end_returned(call)
        return value

    async def _astep(
        self,
        name: str,
        run: Try[Awaitable[Step]],
        fn: Callable[..., Any],
        args: Any,
        kwargs: Any,
        annotation: Any,
    ) -> Any:
        shape = step_shape(self._handler, name, fn, annotation)
        if self._journal_is_open and self._failure_log.in_flight:
            await self._wait_for_cancellations()
        task = current_task()
        call = self._begin("step", name, task)
        journal, log = self._journal, self._failure_log
        try:
            if log.has_unstored:
                await self._astore_failures()
            if failure := log.stored_failure(call):
                await self._repeat_failure(call, failure)
            if step := journal.find(call.name):
                order, position = self._stored_orders[task.get_loop()], (journal.position(call.name), 0)
                if not order.take_if_next(position, task):
                    await order.wait_until_next(position)
            elif self._must_give_back(call):
                await self._asuspend(call, GiveBack())
            else:
                journal.check_room()
                log.running.add(call)
                try:
                    step = await run(call, shape, fn, args, kwargs)
                finally:
                    log.running.discard(call)
            value = self._read(call, step, shape)
        except BaseException as error:
            self._end_raised(call, error)
            raise
        self._end_returned(call)
        return value

    async def _repeat_failure(self, call: Call, failure: Failure) -> NoReturn:
        if failure.cancelled_after is not None:
            await self._await_cancellation(call, failure)
        order = self._stored_orders[current_task().get_loop()]
        await order.wait_until_next((self._journal.position(failure.after), 1 + failure.index))
        raise self._failure_log.adopt_stored_failure(call, failure) or cannot_be_cancelled(call)

    @cached_property
    def _stored_orders(self) -> dict[object, StoredOrder]:
        """One for each event loop, since a synchronous handler's threads may each run their own."""
        return defaultdict(StoredOrder)

    def _must_give_back(self, call: Call) -> bool:
        # Giving the task back from inside a step would repeat that step. A task with max_attempts=1 must not
        # start twice, so it is never given back.
        return self._draining and call.outer is None and self._job.max_attempts > 1

    def _try(self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        """Call a step's function once, and store its value."""
        self._start_try(call)
        try:
            with _Inside(self, call) as collector:
                value = _not_awaitable(fn(*args, **kwargs), "step", "use `await ctx.astep(...)`")
            write = self._write_of(call, shape, value)
        except BaseException:
            self._try_failed(call)
            raise
        return self._save(write, collector)

    async def _atry(self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        self._start_try(call)
        cancellation = None
        try:
            with _Inside(self, call) as collector:
                if is_async(fn):
                    value = fn(*args, **kwargs)
                else:
                    # A thread cannot be cancelled, so it may make a value that the handler will not see.
                    value, cancellation = await finish_in_thread(partial(fn, *args, **kwargs), owner=self)
                if inspect.isawaitable(value):
                    if cancellation:
                        raise cancellation
                    call.in_coroutine = True
                    try:
                        value = await value
                    finally:
                        call.in_coroutine = False
            write = self._write_of(call, shape, value)
        except BaseException:
            self._try_failed(call)
            raise
        if collector.inserts or collector.messages:
            step = await self._in_store_thread(self._save, write, collector)
        else:
            step = await self._journal.asave_step(write)
        if cancellation:
            raise cancellation
        return step

    def _commit(self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        def work(connection: Any) -> StepWrite:
            with _Inside(self, call, connection) as collector:
                value = _not_awaitable(fn(connection, *args, **kwargs), "atomic", "give it a plain def")
            return StepWrite(self._write_of(call, shape, value), collector.inserts, collector.messages)

        self._start_try(call)
        try:
            return self._journal.atomic(call.name, work)
        except BaseException:
            self._try_failed(call)
            raise

    async def _acommit(
        self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any
    ) -> Step:
        return await in_thread(self._commit, call, shape, fn, args, kwargs, owner=self)

    def _start_try(self, call: Call) -> None:
        self._check_may_start(call)
        call.began = call.began or time.monotonic()
        self._try_began(call)

    def _check_may_start(self, call: Call) -> None:
        if self._is_told_to_stop() or (self._over and not call.outer):
            raise LeaseLost(f"task {self._job.id} was told to stop, so {call.name!r} is not started")
        if self._suspended and not call.outer:
            self._stay_suspended()

    def _write_of(self, call: Call, shape: Shape, value: Any) -> Write:
        """Return the write that stores the value of a step."""
        # A function that saw `cancelled` may have returned early, so its value is not stored. One that never
        # looked has finished its work.
        if self._noticed:
            raise LeaseLost(
                f"task {self._job.id} was told to stop, so {call.name!r} is not recorded as finished"
            )
        try:
            data = shape.encode(value, f"value of {call.name!r}", self._handler._app._session.max_result)
        except InvalidTask as error:
            # The function succeeded, so the handler must not catch this and act as if it had failed.
            raise self._abort(Unstorable(str(error))) from None
        write = self._journal.new_write()
        self._checkpoint(call, write)
        write.steps.append(NewStep(call.name, data, call.details()))
        return write

    def _save(self, write: Write, collector: Collector) -> Step:
        step = self._journal.save_step(write, collector)
        collector.replace_ids(step.aliases)
        return step

    def _read(self, call: Call, step: Step, shape: Shape) -> Any:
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


class _Inside:
    """Surrounds a step's function, and collects the tasks and messages that it makes."""

    __slots__ = ("_collector", "_reset", "_step")

    def __init__(self, run: Run, call: Call, connection: Any = None) -> None:
        self._step = run, call
        self._collector = Collector(run._handler._app._session, connection=connection)

    def __enter__(self) -> Collector:
        self._reset = current_step.set(self._step)
        self._collector.__enter__()
        return self._collector

    def __exit__(self, *_: object) -> None:
        self._collector.__exit__()
        current_step.reset(self._reset)


def _not_awaitable(value: T, kind: str, advice: str) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidTask(f"{kind}: its function is a coroutine; {advice}")
    return value
