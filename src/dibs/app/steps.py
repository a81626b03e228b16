"""Steps: functions whose values are stored, so that later runs of the handler do not call them again.

`ctx.step`, in `step_methods.py`, leads to `Steps._step`.

- In the first run, `_try` calls the function and encodes its value. `Journal.save_step` stores that, and the
  step returns only once the store has answered. A crash before the write means that the function runs again.
- A later run starts the handler from the top, with the stored steps already in its journal. `_step` finds the
  record by its name, and does not call the function.

Both return the value as `_read` decodes it, so every run sees the same one. `failures.py` covers a function
that raises, and `tries.py` a step that has options.
"""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, Unpack

import msgspec
from msgspec.structs import replace

from dibs.app import step_options
from dibs.app.calls import Call, Failure
from dibs.app.concurrency import StepThreads, current_task
from dibs.app.control import GiveBack, Unstorable
from dibs.app.failures import cannot_be_cancelled
from dibs.app.permits import Permits
from dibs.app.refs import decode
from dibs.app.step_functions import is_async, step_shape
from dibs.app.step_methods import StepMethods
from dibs.app.step_options import ResolvedStepOptions, StepOptions
from dibs.app.suspending import Suspending
from dibs.app.tries import Tries
from dibs.client.collector import Block, Collector
from dibs.core import codec
from dibs.core.codec import Shape
from dibs.core.options import rules
from dibs.core.records import Step
from dibs.core.writes import NewStep, Write
from dibs.errors import InvalidTask, LeaseLost
from dibs.stores.contract import StepWrite

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_log = logging.getLogger("dibs.worker")


class Steps(StepMethods, Suspending):
    """The methods of `Context` that run steps."""

    _permits: Permits | None = None
    _step_limit_keys: frozenset[str] = frozenset()  # as they were declared
    _arguments: dict[str, Any] | None = None

    def using(self, **options: Unpack[StepOptions]) -> StepRunner:
        """Return an object whose `step`, `astep`, `atomic` and `aatomic` have these options.

        A step's tries use none of the task's attempts, and share one idempotency key. A long backoff or a
        full limit holds no slot, as in `sleep`. When the tries are spent, the last error is raised as any
        step's is. Raises `InvalidTask` for an unknown option or a bad value.
        """
        return StepRunner._of(self, options)

    def _json_arguments(self) -> dict[str, Any]:
        """The task's arguments as JSON values, which key templates are filled from."""
        if self._arguments is None:
            self._arguments = {**self._handler._signature.defaults, **codec.decode(self._job.payload)}
        return self._arguments

    def _resolve(self, given: Mapping[str, Any]) -> ResolvedStepOptions:
        resolved = step_options.resolve(given)
        if not (resolved.limits and self._has_claim):
            return resolved
        filled = rules(resolved.limits, resolved.cost, self._json_arguments())
        if own := self._handler._options.limit:
            held = {rule.key for rule in rules(own, 0, self._json_arguments())}
            if shared := held.intersection(rule.key for rule in filled):
                raise InvalidTask(
                    f"limit: this task already holds {min(shared)!r}, so its step could wait for ever; give "
                    "that limit to the task or to its steps"
                )
        self._step_limit_keys |= {limit.key for limit in resolved.limits}
        return replace(resolved, rules=filled)

    def _tries(self, call: Call, options: ResolvedStepOptions) -> Tries:
        with self._failure_log.lock:
            self._permits = self._permits or Permits(self)
        return Tries(self, self._permits, call, options)

    def _step(
        self,
        name: str,
        atomic: bool,
        fn: Callable[..., Any],
        args: Any,
        kwargs: Any,
        annotation: Any,
        options: ResolvedStepOptions | None = None,
    ) -> Any:
        """Return the step's stored value, raise its stored failure, or else run it and store its value."""
        shape = step_shape(self._handler, name, fn, annotation)
        if self._job.has_steps and (step := self._skip_if_stored(name, None)):
            return self._read(step, shape)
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
                try_once = partial(self._try_atomic if atomic else self._try, call, shape, fn, args, kwargs)
                step = self._tries(call, options).run(try_once) if options else try_once()
            value = self._read(step, shape, call.outer)
        except BaseException as error:
            self._end_raised(call, error)
            raise
        self._end_returned(call)
        return value

    async def _astep(
        self,
        name: str,
        atomic: bool,
        fn: Callable[..., Any],
        args: Any,
        kwargs: Any,
        annotation: Any,
        options: ResolvedStepOptions | None = None,
    ) -> Any:
        """Do as `_step` does. Stored steps return in the order that they were stored, as they first did."""
        shape = step_shape(self._handler, name, fn, annotation)
        task = current_task()
        if self._job.has_steps and (step := self._skip_if_stored(name, task)):
            return self._read(step, shape)
        if self._journal_is_open and self._failure_log.in_flight:
            await self._wait_for_cancellations()
        call = self._begin("step", name, task)
        journal, log = self._journal, self._failure_log
        try:
            if log.has_unstored:
                await self._astore_failures()
            if journal.has_failures and (failure := log.stored_failure(call)):
                await self._repeat_failure(call, failure)
            if step := journal.find(call.name):
                order, position = self._stored_orders[task.get_loop()], (journal.position(call.name), 0)
                if not order.take_if_next(position, task):
                    await order.wait_until_next(position)
            elif self._must_give_back(call):
                await self._asuspend(call, GiveBack())
            else:
                journal.check_room()
                try_once = self._atry_atomic if atomic else self._atry
                log.running.add(call)
                try:
                    if options:
                        tries = self._tries(call, options)
                        step = await tries.arun(partial(try_once, call, shape, fn, args, kwargs))
                    else:
                        step = await try_once(call, shape, fn, args, kwargs)
                finally:
                    log.running.discard(call)
            value = self._read(step, shape, call.outer)
        except BaseException as error:
            self._end_raised(call, error)
            raise
        self._end_returned(call)
        return value

    def _skip_if_stored(self, name: str, task: asyncio.Task[Any] | None) -> Step | None:
        """Return a stored step if it needs no `Call`, as most steps of a resumed run do not.

        This is only a shortcut. After None, the caller still looks for the step in the journal.
        """
        if type(name) is not str or not self._journal_is_open:
            return None
        journal, full = self._journal, "step:" + name
        step = journal.find(full)
        if not (step and self._failure_log.can_skip(full)):
            return None
        if self._aborted or self._has_ended or journal.outage:
            return None
        if task:
            self._has_coroutines = True
            if not self._stored_orders[task.get_loop()].take_if_next((journal.position(full), 0), task):
                return None
        self._timed_out = self._undecodable_signals = ()
        self._skipped(full, task)
        return step

    async def _repeat_failure(self, call: Call, failure: Failure) -> NoReturn:
        if failure.cancelled_after is not None:
            await self._await_cancellation(call, failure)
        order = self._stored_orders[current_task().get_loop()]
        await order.wait_until_next((self._journal.position(failure.after), 1 + failure.index))
        raise self._failure_log.adopt_stored_failure(call, failure) or cannot_be_cancelled(call)

    def _try(self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        """Call a step's function once, and store its value."""
        self._start_try(call)
        try:
            with Block(self._handler._app._session, (self, call)) as block:
                value = _not_awaitable(fn(*args, **kwargs), "step", "use `await ctx.astep(...)`")
            write = self._write_of(call, shape, value)
        except BaseException:
            self._try_failed(call)
            raise
        if block.collector is None:
            return self._journal.save_step(write)
        step = self._save(write, block.collector)
        _finish(block.collector)
        return step

    async def _atry(self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        self._start_try(call)
        cancellation = None
        try:
            with Block(self._handler._app._session, (self, call)) as block:
                if is_async(fn):
                    value = fn(*args, **kwargs)
                else:
                    # A thread cannot be cancelled, so it may make a value that the handler will not see.
                    value, cancellation = await self._in_step_thread(partial(fn, *args, **kwargs))
                if type(value) is CoroutineType or inspect.isawaitable(value):
                    if cancellation:
                        raise cancellation
                    call.in_coroutine = True
                    try:
                        value = await (_within_timeout(call, value) if call.timeout else value)
                    finally:
                        call.in_coroutine = False
            write = self._write_of(call, shape, value)
        except BaseException:
            self._try_failed(call)
            raise
        if (collector := block.collector) and (collector.inserts or collector.messages):
            step = await self._in_store_thread(self._save, write, collector)
            if collector.has_actions:
                _, later = await self._in_step_thread(partial(_finish, collector))
                cancellation = cancellation or later
        else:
            step = await self._journal.asave_step(write)
        if cancellation:
            raise cancellation
        return step

    def _try_atomic(self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        """Call an atomic step's function once, in the transaction that stores its value."""
        framework = self._handler._app._session.framework
        borrowed = framework.borrow(direct=not self._has_claim) if framework else None

        collector: Collector | None = None  # that of the latest call of `work`

        def work(connection: Any) -> StepWrite:
            nonlocal collector
            self._transaction_began(call)
            collector = Collector(connection=connection)
            with (
                borrowed.around(connection) if borrowed else nullcontext(),
                Block(self._handler._app._session, (self, call), collector),
            ):
                value = _not_awaitable(fn(connection, *args, **kwargs), "atomic", "give it a plain def")
            return StepWrite(self._write_of(call, shape, value), collector.inserts, collector.messages)

        self._start_try(call)
        self._before_transaction()
        try:
            step = self._journal.atomic(call.name, work, borrowed)
        except BaseException:
            self._try_failed(call)
            raise
        if collector:
            collector.replace_ids(step.aliases)
            _finish(collector)
        if borrowed:
            borrowed.committed()
        return step

    async def _atry_atomic(
        self, call: Call, shape: Shape, fn: Callable[..., Any], args: Any, kwargs: Any
    ) -> Step:
        step, cancellation = await self._in_step_thread(
            partial(self._try_atomic, call, shape, fn, args, kwargs)
        )
        if cancellation:
            raise cancellation
        return step

    async def _in_step_thread(self, function: Callable[[], T]) -> tuple[T, asyncio.CancelledError | None]:
        framework = self._handler._app._session.framework

        def call() -> T:
            with framework.around_thread() if framework else nullcontext():
                return function()

        return await self._step_threads.finish(call)

    @cached_property
    def _step_threads(self) -> StepThreads:
        return StepThreads()

    def _start_try(self, call: Call) -> None:
        self._check_may_start(call)
        call.began = call.began or time.monotonic()
        if call.timeout:
            call.deadline, call.noticed_timeout = time.monotonic() + call.timeout, False
        self._try_began(call)

    def _write_of(self, call: Call, shape: Shape, value: Any) -> Write:
        """Return the write that stores the value of a step."""
        # A function that saw `cancelled` may have returned early, so its value is not stored. One that never
        # looked has finished its work.
        if self._noticed_stop:
            raise LeaseLost(
                f"task {self._job.id} was told to stop, so {call.name!r} is not recorded as finished"
            )
        if call.noticed_timeout or (call.timeout and time.monotonic() >= call.deadline):
            raise _timed_out(call)
        try:
            data = shape.encode(value, f"value of {call.name!r}", self._handler._app._session.max_result)
        except InvalidTask as error:
            # The function succeeded, so the handler must not catch this and act as if it had failed.
            raise self._abort(Unstorable(str(error))) from None
        write = self._journal.new_write()
        if call.trying:
            write.forget.append(call.trying)
        self._checkpoint(call, write)
        write.steps.append(NewStep(call.name, data, call.details()))
        return write

    def _save(self, write: Write, collector: Collector) -> Step:
        step = self._journal.save_step(write, collector)
        collector.replace_ids(step.aliases)
        return step

    def _read(self, step: Step, shape: Shape, outer: Call | None = None) -> Any:
        """Decode a stored value. An id in it is replaced if an existing task answered for that enqueue."""
        if not outer:  # A nested step is kept, since another try of the outer one may ask for it.
            self._journal.release(step.name)
        data = step.value
        if step.aliases:
            for proposed_id, holder in step.aliases.items():
                data = data.replace(proposed_id.encode(), holder.encode())
        try:
            return decode(self._handler._app, shape, data)
        except msgspec.DecodeError as error:
            problem = f"the stored value of {step.name!r} no longer fits its annotation: {error}"
            raise self._abort(Unstorable(f"{problem}; replay afresh")) from None


class StepRunner(StepMethods):
    """Runs steps with the options that `Context.using` was given. It serves only the run that made it."""

    _context: Steps
    _options: ResolvedStepOptions
    _given: dict[str, Any]

    @classmethod
    def _of(cls, context: Steps, options: Mapping[str, Any]) -> StepRunner:
        made = cls()
        made._context, made._options = context, context._resolve(options)
        made._given = {**options, "limit": made._options.limits}  # An iterator could not be read again.
        return made

    def using(self, **changes: Unpack[StepOptions]) -> StepRunner:
        """Return a copy with these options in place of its own. Raises as `Context.using` does."""
        return StepRunner._of(self._context, {**self._given, **changes})

    def _step(
        self, name: str, atomic: bool, fn: Callable[..., Any], args: Any, kwargs: Any, annotation: Any
    ) -> Any:
        return self._context._step(name, atomic, fn, args, kwargs, annotation, self._options)

    def _astep(
        self, name: str, atomic: bool, fn: Callable[..., Any], args: Any, kwargs: Any, annotation: Any
    ) -> Awaitable[Any]:
        return self._context._astep(name, atomic, fn, args, kwargs, annotation, self._options)


def _finish(collector: Collector) -> None:
    """Do what has waited for a step's tasks. The step is stored, so an error here must not fail it."""
    try:
        collector.finish()
    except Exception:
        _log.exception("a callback of an enqueue failed after its step was stored")


async def _within_timeout(call: Call, running: Awaitable[T]) -> T:
    import asyncio

    try:
        async with asyncio.timeout(call.deadline - time.monotonic()) as scope:
            return await running
    except TimeoutError as error:
        if scope.expired():
            raise _timed_out(call) from error.__cause__
        raise


def _timed_out(call: Call) -> TimeoutError:
    limit = f"its timeout of {call.timeout:g} s" if call.timeout else "the timeout of the step around it"
    return TimeoutError(f"{call.label} ran past {limit}")


def _not_awaitable(value: T, kind: str, advice: str) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidTask(f"{kind}: its function is a coroutine; {advice}")
    return value
