"""Waits: each gives up the task's slot, and the handler runs again from the top when it is over."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeVar, overload

from msgspec.structs import replace

from dibs.app.calls import Call, Failure
from dibs.app.concurrency import Races, let_handler_react
from dibs.app.control import Gathering, Suspend
from dibs.app.events import Events
from dibs.app.refs import TaskRef, decode, read_result
from dibs.app.signature import shape_of
from dibs.app.suspending import Suspending
from dibs.core import codec, options, validation
from dibs.core.exchange import Outcome
from dibs.core.model import TaskError
from dibs.core.options import TaskLike
from dibs.core.records import SIGNAL, Kind, Record, Status, Wait
from dibs.core.task_spec import spec_or_default
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask, TaskFailed, shown

T = TypeVar("T")

# The characters of error messages that one gather's stored failure may hold.
_MESSAGE_ROOM = 200_000
_CHECK_PAUSE = 0.001  # Seconds between the looks of a wait that is held back for other branches.

_opening = threading.Lock()


class Waits(Suspending):
    """The methods of `Context` that wait."""

    # The gathered tasks that failed. If this task fails because of one, replaying that one revives it.
    _gathered: frozenset[str] = frozenset()
    _unfinished_waits: tuple[Suspend, ...] = ()
    _made_events: Events | None = None

    def sleep(self, name: str, duration: Duration) -> None:
        """Wait for `duration` without holding a worker's slot or using an attempt.

        The handler then runs again from the top, and passes this call. Raises `InvalidTask` if `name` is used
        twice in a run, and `InvalidState` inside a step.
        """
        self._wait("sleep", name, lambda *_: self._sleep(name, duration))

    async def asleep(self, name: str, duration: Duration) -> None:
        """Wait for `duration` without holding a worker's slot or using an attempt.

        The handler then runs again from the top, and passes this call. Raises `InvalidTask` if `name` is used
        twice in a run, and `InvalidState` inside a step.
        """
        await self._await("sleep", name, lambda *_: self._sleep(name, duration))

    @overload
    def receive(self, name: str, type: type[T], timeout: Duration | None = None) -> T:
        """Return the value that `Client.signal` sends under `name`, decoded as `type`.

        Until it comes, the task waits as in `sleep`. Raises the built-in `TimeoutError` if it has not come
        within `timeout`, and `InvalidTask` if it does not fit `type`.
        """

    @overload
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Return the value that `Client.signal` sends under `name`, decoded as `type`.

        Until it comes, the task waits as in `sleep`. Raises the built-in `TimeoutError` if it has not come
        within `timeout`, and `InvalidTask` if it does not fit `type`.
        """

    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Return the value that `Client.signal` sends under `name`, decoded as `type`.

        Until it comes, the task waits as in `sleep`. Raises the built-in `TimeoutError` if it has not come
        within `timeout`, and `InvalidTask` if it does not fit `type`.
        """
        return self._wait("receive", name, lambda *_: self._receive(name, type, timeout))

    @overload
    async def areceive(self, name: str, type: type[T], timeout: Duration | None = None) -> T:
        """Return the value that `Client.signal` sends under `name`, decoded as `type`.

        Until it comes, the task waits as in `sleep`. Raises the built-in `TimeoutError` if it has not come
        within `timeout`, and `InvalidTask` if it does not fit `type`.
        """

    @overload
    async def areceive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Return the value that `Client.signal` sends under `name`, decoded as `type`.

        Until it comes, the task waits as in `sleep`. Raises the built-in `TimeoutError` if it has not come
        within `timeout`, and `InvalidTask` if it does not fit `type`.
        """

    async def areceive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Return the value that `Client.signal` sends under `name`, decoded as `type`.

        Until it comes, the task waits as in `sleep`. Raises the built-in `TimeoutError` if it has not come
        within `timeout`, and `InvalidTask` if it does not fit `type`.
        """
        return await self._await("receive", name, lambda *_: self._receive(name, type, timeout))

    @overload
    def gather(
        self,
        name: str,
        refs: Iterable[TaskRef[T]],
        return_exceptions: Literal[False] = False,
        timeout: Duration | None = None,
    ) -> list[T]:
        """Return the results of the tasks in order. Until all have ended, this task waits as in `sleep`.

        Raises `TaskFailed` for the first that has no result, unless `return_exceptions` puts that error in
        the list. Raises `TaskNotFound` for one that is not kept, and `InvalidTask` for one that waits for
        this task. Raises the built-in `TimeoutError` if they have not all ended within `timeout`.
        """

    @overload
    def gather(
        self,
        name: str,
        refs: Iterable[TaskLike],
        return_exceptions: bool = False,
        timeout: Duration | None = None,
    ) -> list[Any]:
        """Return the results of the tasks in order. Until all have ended, this task waits as in `sleep`.

        Raises `TaskFailed` for the first that has no result, unless `return_exceptions` puts that error in
        the list. Raises `TaskNotFound` for one that is not kept, and `InvalidTask` for one that waits for
        this task. Raises the built-in `TimeoutError` if they have not all ended within `timeout`.
        """

    def gather(
        self,
        name: str,
        refs: Iterable[TaskLike],
        return_exceptions: bool = False,
        timeout: Duration | None = None,
    ) -> list[Any]:
        """Return the results of the tasks in order. Until all have ended, this task waits as in `sleep`.

        Raises `TaskFailed` for the first that has no result, unless `return_exceptions` puts that error in
        the list. Raises `TaskNotFound` for one that is not kept, and `InvalidTask` for one that waits for
        this task. Raises the built-in `TimeoutError` if they have not all ended within `timeout`.
        """
        return self._wait(
            "gather", name, lambda *ending: self._gather(name, refs, return_exceptions, timeout, *ending)
        )

    @overload
    async def agather(
        self,
        name: str,
        refs: Iterable[TaskRef[T]],
        return_exceptions: Literal[False] = False,
        timeout: Duration | None = None,
    ) -> list[T]:
        """Return the results of the tasks in order. Until all have ended, this task waits as in `sleep`.

        Raises `TaskFailed` for the first that has no result, unless `return_exceptions` puts that error in
        the list. Raises `TaskNotFound` for one that is not kept, and `InvalidTask` for one that waits for
        this task. Raises the built-in `TimeoutError` if they have not all ended within `timeout`.
        """

    @overload
    async def agather(
        self,
        name: str,
        refs: Iterable[TaskLike],
        return_exceptions: bool = False,
        timeout: Duration | None = None,
    ) -> list[Any]:
        """Return the results of the tasks in order. Until all have ended, this task waits as in `sleep`.

        Raises `TaskFailed` for the first that has no result, unless `return_exceptions` puts that error in
        the list. Raises `TaskNotFound` for one that is not kept, and `InvalidTask` for one that waits for
        this task. Raises the built-in `TimeoutError` if they have not all ended within `timeout`.
        """

    async def agather(
        self,
        name: str,
        refs: Iterable[TaskLike],
        return_exceptions: bool = False,
        timeout: Duration | None = None,
    ) -> list[Any]:
        """Return the results of the tasks in order. Until all have ended, this task waits as in `sleep`.

        Raises `TaskFailed` for the first that has no result, unless `return_exceptions` puts that error in
        the list. Raises `TaskNotFound` for one that is not kept, and `InvalidTask` for one that waits for
        this task. Raises the built-in `TimeoutError` if they have not all ended within `timeout`.
        """
        return await self._await(
            "gather", name, lambda *ending: self._gather(name, refs, return_exceptions, timeout, *ending)
        )

    def _wait(self, kind: str, name: str, check: Callable[[Call, Failure | None], T]) -> T:
        """Run one wait. `check` returns its value, or raises `Suspend` if the wait is not over."""
        with self._call(kind, name) as call:
            self._store_failures()
            try:
                return check(call, self._failure_log.stored_failure(call))
            except Suspend as suspension:
                self._unfinished_waits += (suspension,)
                self._suspend(call, suspension)

    async def _await(self, kind: str, name: str, check: Callable[[Call, Failure | None], T]) -> T:
        import asyncio

        await self._wait_for_cancellations()
        with self._call(kind, name, asyncio.current_task()) as call:
            self._refuse_race(call)
            await self._astore_failures()
            failure = self._failure_log.stored_failure(call)
            if failure and failure.cancelled_after is not None:
                await self._await_cancellation(call, failure)
            if kind in ("read", "select") and self._journal.find(call.name):
                order = self._stored_orders[asyncio.get_running_loop()]
                await order.wait_until_next((self._journal.position(call.name), 0))
                self._refuse_race(call)
                await self._after_stored_steps(call)
                return check(call, failure)
            try:
                value = await self._check_in_thread(call, check, failure)
                await self._after_stored_steps(call)
            except asyncio.CancelledError:
                if self._made_events and not (self._suspended or self._is_told_to_stop()):
                    await self._in_store_thread(self._made_events.cancelled, call)
                raise
            return value

    async def _check_in_thread(
        self, call: Call, check: Callable[[Call, Failure | None], T], failure: Failure | None
    ) -> T:
        try:
            value = await self._awaiting_store(self._in_store_thread(check, call, failure))
        except Suspend as suspension:
            self._refuse_race(call)
            self._unfinished_waits += (suspension,)
            await self._asuspend(call, suspension)
        self._refuse_race(call)
        return value

    async def _after_stored_steps(self, wait: Call) -> None:
        """Hold back the wait at which an earlier run stopped, until other branches have come as far again.

        A branch is behind while it takes its stored steps, and while it awaits an answer from the store.
        """
        import asyncio

        since = time.monotonic()
        while self._journal.repeats.is_at_checkpoint(wait):
            await self._stored_orders[asyncio.get_running_loop()].wait_until_next((self._journal.count, 0))
            if not self._is_held_up(since):
                return
            while self._is_held_up(since) and self._journal.repeats.is_at_checkpoint(wait):
                await asyncio.sleep(_CHECK_PAUSE)
            await let_handler_react()

    @property
    def _events(self) -> Events:
        if self._made_events is None:
            carried_over = spec_or_default(self._job.spec).channels
            with _opening:
                made = Events(self._handler._app._session, self._journal, carried_over)
                self._made_events = self._made_events or made
        return self._made_events

    def _carried_over(self) -> dict[str, Any]:
        positions = self._events.positions
        return super()._carried_over() | ({"channels": positions} if positions else {})

    def _run_ending(self, outcome: Outcome) -> None:
        super()._run_ending(outcome)
        waits = self._unfinished_waits
        if len(waits) > 1 and outcome.kind is Kind.SUSPENDED:
            _wake_on_any(outcome, waits)

    def _time_out(self, call: Call) -> NoReturn:
        self._timed_out += (call.name,)
        raise TimeoutError(f"{call.label} timed out")

    @cached_property
    def _races(self) -> Races:
        return Races()

    def _refuse_race(self, call: Call) -> None:
        if self._has_claim and call.task and self._races.is_racing(call.task):
            raise self._abort(
                InvalidState(
                    f"{call.label} is raced against another wait with FIRST_COMPLETED, but a suspended task "
                    "cannot tell asyncio which came first. Use ctx.aselect, which takes signals, channels "
                    "and tasks, and give it a timeout= in place of a sleep"
                )
            )

    def _sleep(self, name: str, duration: Duration) -> None:
        self._journal.sleep(name, validation.duration("duration", duration))

    def _receive(self, name: str, annotation: Any, timeout: Duration | None) -> Any:
        shape = shape_of(annotation, f"signal {name!r}")
        data = self._journal.receive(name, length_of(timeout))
        if not data:
            self._timed_out += (SIGNAL + name, f"wait:{name}")
            raise TimeoutError(f"the signal {name!r} did not come in time")
        try:
            return decode(self._handler._app, shape, data)
        except codec.UNREADABLE as error:
            self._undecodable_signals += (SIGNAL + name,)
            raise InvalidTask(
                f"signal {name!r} is {shown(codec.decode_or_none(data))}, which does not fit: {error}"
            ) from None

    def _gather(
        self,
        name: str,
        refs: Iterable[TaskLike],
        return_exceptions: bool,
        timeout: Duration | None,
        call: Call,
        before: Failure | None,
    ) -> list[Any]:
        if isinstance(refs, str) or not isinstance(refs, Iterable):
            raise InvalidTask(f"gather: expected a list of refs, tasks or ids, got {shown(refs)}")
        wanted = list(refs)
        # Once the handler has acted on a task's failure, later runs must see that failure too, even if the
        # task has been replayed since.
        failed_before = before.tasks if before else {}
        with self._events.lock:
            records = self._events.gather(
                call, options.task_ids("gather", wanted), failed_before, length_of(timeout)
            )
        if records is None:
            self._time_out(call)
        records = [_as_it_failed(r, *failed_before[r.id]) if r.id in failed_before else r for r in records]
        failed = {record.id: record for record in records if record.status is not Status.COMPLETED}
        self._gathered |= failed.keys()
        if before:
            self._failure_log.adopt_stored_failure(call, before)
        elif failed:
            self._failure_log.record(call, _failure_of(failed))
        found: list[Any] = []
        for task, ended in zip(wanted, records, strict=True):
            try:
                found.append(read_result(self._handler._app, ended, getattr(task, "_shape", None)))
            except TaskFailed as error:
                call.errors.append(error)
                if not return_exceptions:
                    raise
                found.append(error)
        return found


def length_of(timeout: Duration | None) -> int | None:
    return None if timeout is None else validation.duration("timeout", timeout)


def _wake_on_any(outcome: Outcome, waits: Sequence[Suspend]) -> None:
    """Have any of these concurrent waits wake the task, if one is a read, a select or a timed gather.

    Otherwise a branch that loops over a channel would stall behind the others, and a gather would also wait
    for the tasks of a wait that has yet to drop its edges.
    """
    if not any(one.wait or (isinstance(one, Gathering) and one.delay) for one in waits):
        return
    if outcome.awaits not in [one.awaits for one in waits]:  # A step has suspended the task.
        return
    signals: list[str] = []
    tasks: list[str] = []
    channels: dict[str, int] = {}
    for one in waits:
        if one.wait:
            signals += one.wait.signals
            tasks += one.wait.tasks
            channels |= {name: min(at, channels.get(name, at)) for name, at in one.wait.channels.items()}
        elif isinstance(one, Gathering):
            tasks.append(one.unfinished)
        elif one.awaits.startswith(SIGNAL):
            signals.append(one.awaits)
    outcome.status = Status.WAITING
    outcome.wait = Wait(tuple(dict.fromkeys(signals)), channels, tuple(dict.fromkeys(tasks)))
    delays = [outcome.delay, *(one.delay for one in waits)]
    outcome.delay = min((delay for delay in delays if delay is not None), default=None)


def _failure_of(failed: dict[str, Record]) -> Failure:
    tasks = {}
    for task_id, record in failed.items():
        error = codec.decode_error(record.error) or TaskError("", "")
        tasks[task_id] = record.status, error.type, error.message[: _MESSAGE_ROOM // len(failed)]
    return Failure(tasks=tasks, type="TaskFailed", message=f"{len(failed):,} of its tasks did not complete")


def _as_it_failed(record: Record, status: Status, error_type: str, message: str) -> Record:
    """Return the record as an earlier run saw it, in case the task has been replayed since."""
    error = codec.decode_error(record.error)
    if record.status is status and error and error.type == error_type and error.message.startswith(message):
        return record
    return replace(
        record, status=status, result=None, error=codec.encode_error(TaskError(error_type, message))
    )
