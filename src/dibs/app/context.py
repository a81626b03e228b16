"""`Context`: what a handler sees while it runs."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import msgspec

from dibs import checks, codec, drafts, options
from dibs.app import strands
from dibs.app.control import Unstorable
from dibs.app.journal import Journal, Scratch
from dibs.app.refs import TaskRef, decode, read_result
from dibs.app.signature import returned_by, shape_of
from dibs.app.strands import Strands, in_thread
from dibs.checks import Duration, shown
from dibs.client import history
from dibs.client.batch import Batch
from dibs.client.reading import fetch
from dibs.client.results import handler_context
from dibs.errors import InvalidState, InvalidTask, LeaseLost, StoreUnavailable, TaskFailed
from dibs.options import TaskLike
from dibs.records import SIGNAL, Draft, Job, Status, Step, Verdict
from dibs.stores.contract import Store

if TYPE_CHECKING:
    from dibs.app.handler import Handler

T = TypeVar("T")

# A variable and not an attribute, since the coroutines of one handler may each be in a step of their own.
_step: ContextVar[tuple[Context, str] | None] = ContextVar("dibs_step", default=None)


def context() -> Context:
    """The context of the handler that is running."""
    found: Context | None = handler_context.get()
    if found is None:
        raise InvalidState(
            "dibs.context() is for handlers; hand it to a thread of your own, or use asyncio.to_thread"
        )
    return found


class Context(Strands):
    _holds_slot = True
    _stop: str | None = None  # why the worker has told the handler to stop
    _draining = False  # the worker is shutting down, and under half of its grace is left
    _noticed = False  # the handler has read `cancelled` as true
    _refused = False  # the store has refused this claim's token
    _over = False  # the handler has ended, though coroutines that it started may not have
    # Of the signals since the last step: the records of those that timed out, and of those that did not fit.
    _timed_out: tuple[str, ...] = ()
    _misfits: tuple[str, ...] = ()
    _gathered: frozenset[str] = frozenset()  # tasks whose replay should revive this one, if it dies of them
    _threads: tuple[Any, ...] = ()  # futures of the threads that a coroutine has started

    def __init__(self, handler: Handler[Any, Any, Any], job: Job, lease: float) -> None:
        self._handler = handler
        self._job = job
        self._lease = lease

    @classmethod
    def _throwaway(cls, handler: Handler[Any, Any, Any]) -> Context:
        job = Job(
            drafts.new_id(), "", 0, handler.name, handler._plan.queue, b"", b"", 1, 1, (), False, False, 1
        )
        made = cls(handler, job, 0)
        made._holds_slot = False
        return made

    def __repr__(self) -> str:
        return f"<context of {self.name!r} {self.id}, attempt {self.attempt}>"

    @property
    def id(self) -> str:
        return self._job.id

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def queue(self) -> str:
        return self._job.queue

    @property
    def attempt(self) -> int:
        return self._job.attempt

    @property
    def max_attempts(self) -> int:
        return self._job.max_attempts

    @property
    def fence(self) -> int:
        """Grows with every claim in the namespace, so an outside system can refuse a lower one."""
        return self._job.fence

    @property
    def tick(self) -> datetime | None:
        """The time that a schedule made this task for, however late it runs."""
        tick = drafts.spec_or_default(self._job.spec).meta.get("tick")
        return None if tick is None else checks.moment(int(tick))

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt and replay. Inside a step, that step's own."""
        step = self._current_step()
        namespace = self._handler._app._link.namespace
        return drafts.derive("effect", namespace, self.id, *([step] if step else []))

    @property
    def cancelled(self) -> bool:
        """True after a cancellation, a timeout, a lost lease, or a shutdown's grace."""
        if self._stop is None and not self._refused:
            return False
        self._noticed = True
        return True

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the tasks in `after` that completed, by id."""
        app = self._handler._app
        parents = fetch(app._link, list(self._job.after))
        return {r.id: read_result(app, r) for r in parents if r and r.status is Status.COMPLETED}

    def log(self, /, message: object, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history."""
        line, request = history.encode_line(message, level, data), drafts.new_id()
        self._note(lambda store: store.log(self.id, self._job.token, request, line))

    def progress(self, done: float, total: float | None = None) -> None:
        """Each call is one write, so report a long loop every so often."""
        checks.number("done", done)
        if total is not None:
            checks.number("total", total)
        data = codec.PLAIN.encode([done, total], "progress", 1_000)
        self._note(lambda store: store.progress(self.id, self._job.token, data))

    def _note(self, write: Callable[[Store], Verdict]) -> None:
        """A note is not worth failing or holding up the attempt for."""
        for _ in range(2 if self._holds_slot and not self._refused else 0):
            with contextlib.suppress(StoreUnavailable):
                self._refused = write(self._handler._app._link.store) is not Verdict.OK
                return

    @overload
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, type: type[T], **kwargs: Any) -> T: ...
    @overload
    def step(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T: ...
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, type: Any = None, **kwargs: Any) -> Any:
        """Call `fn`, and keep what it returns. Once that is stored, no later run calls it again."""
        name, shape = self._reserve("step", name), self._shape(name, fn, type)
        step = self._journal.find(name)
        if step is None:
            with self._inside(name) as batch:
                value = _not_awaitable(fn(*args, **kwargs), "step", "use `await ctx.astep(...)`")
            step = self._save(name, shape, value, batch)
        return self._read(step, shape)

    @overload
    async def astep(
        self, name: str, fn: Callable[..., Any], /, *args: Any, type: type[T], **kwargs: Any
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T: ...
    async def astep(
        self, name: str, fn: Callable[..., Any], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> Any:
        """A plain `def` is called in a thread."""
        name, shape = self._reserve("step", name), self._shape(name, fn, type)
        blocks = not (inspect.iscoroutinefunction(fn) or getattr(fn, "_is_async", False))
        returned: list[Any] = []
        with self._under_way():
            if step := await in_thread(self._journal.find, name):
                return self._read(step, shape)
            try:
                with self._inside(name) as batch:
                    await strands.call(lambda: fn(*args, **kwargs), returned.append, blocks=blocks)
            finally:
                if returned:
                    saved = await in_thread(self._save, name, shape, returned[0], batch)
        return self._read(saved, shape)

    def atomic(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
        """A step whose `fn(connection, ...)` commits with it, and only while the claim holds."""
        name, shape = self._reserve("step", name), self._shape(name, fn, type)

        def work(connection: Any) -> tuple[bytes, Sequence[Draft]]:
            with self._inside(name, connection) as batch:
                value = _not_awaitable(fn(connection, *args, **kwargs), "atomic", "give it a plain def")
            return self._encode(name, shape, value), batch.drafts

        step = self._journal.find(name) or self._journal.atomic(name, work)
        return self._read(step, shape)  # type: ignore[no-any-return]

    def sleep(self, name: str, duration: Duration) -> None:
        """Give up the slot, and run again from the top once `duration` has passed."""
        self._reserve("sleep", name)
        with self._suspending():
            self._journal.sleep(name, checks.duration("duration", duration))

    @overload
    def receive(self, name: str, type: type[T], timeout: Duration | None = None) -> T: ...
    @overload
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any: ...
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """The value of `client.signal(id, name)`, waited for without a slot. Raises `TimeoutError`."""
        self._reserve("receive", name)
        shape = shape_of(type, f"signal {name!r}")
        length = None if timeout is None else checks.duration("timeout", timeout)
        with self._suspending():
            data = self._journal.receive(name, length)
        if not data:
            self._timed_out += (SIGNAL + name, f"wait:{name}")
            raise TimeoutError(f"the signal {name!r} did not come in time")
        try:
            return decode(self._handler._app, shape, data)
        except codec.UNREADABLE as error:
            self._misfits += (SIGNAL + name,)
            raise InvalidTask(
                f"signal {name!r} is {shown(codec.decode_or_none(data))}, which does not fit: {error}"
            ) from None

    @overload
    def gather(
        self, name: str, refs: Iterable[TaskRef[T]], return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    def gather(self, name: str, refs: Iterable[TaskLike], return_exceptions: bool = False) -> list[Any]: ...
    def gather(self, name: str, refs: Iterable[TaskLike], return_exceptions: bool = False) -> list[Any]:
        """The tasks' results in order, waited for without a slot until all have ended."""
        self._reserve("gather", name)
        if isinstance(refs, str) or not isinstance(refs, Iterable):
            raise InvalidTask(f"gather: expected a list of refs, tasks or ids, got {shown(refs)}")
        wanted = list(refs)
        with self._suspending():
            records = self._journal.gather(name, options.task_ids("gather", wanted))
        self._gathered |= {record.id for record in records if record.status is not Status.COMPLETED}
        found: list[Any] = []
        for task, ended in zip(wanted, records, strict=True):
            try:
                found.append(read_result(self._handler._app, ended, getattr(task, "_shape", None)))
            except TaskFailed as error:
                if not return_exceptions:
                    raise
                found.append(error)
        return found

    async def alog(self, /, message: object, level: str = "info", **data: Any) -> None:
        await in_thread(lambda: self.log(message, level, **data))

    async def aprogress(self, done: float, total: float | None = None) -> None:
        await in_thread(self.progress, done, total)

    async def aatomic(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """`fn` is a plain `def`, and is called in a thread."""
        with self._under_way():
            return await in_thread(lambda: self.atomic(name, fn, *args, type=type, **kwargs))

    async def asleep(self, name: str, duration: Duration) -> None:
        await self._await(lambda: self.sleep(name, duration))

    @overload
    async def areceive(self, name: str, type: type[T], timeout: Duration | None = None) -> T: ...
    @overload
    async def areceive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any: ...
    async def areceive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        return await self._await(lambda: self.receive(name, type, timeout))

    @overload
    async def agather(
        self, name: str, refs: Iterable[TaskRef[T]], return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    async def agather(
        self, name: str, refs: Iterable[TaskLike], return_exceptions: bool = False
    ) -> list[Any]: ...
    async def agather(
        self, name: str, refs: Iterable[TaskLike], return_exceptions: bool = False
    ) -> list[Any]:
        return await self._await(lambda: self.gather(name, refs, return_exceptions))

    @cached_property
    def _journal(self) -> Journal:
        kind = Journal if self._holds_slot else Scratch
        return kind(self._handler._app._link, self.id, self._job.token, self._lease)

    def _current_step(self) -> str | None:
        step = _step.get()
        return step[1] if step and step[0] is self else None

    def _reserve(self, kind: str, name: str) -> str:
        full = f"{kind}:{checks.text('name', name)}"
        if kind != "step" and (step := self._current_step()):
            raise InvalidState(f"{kind}: cannot wait inside the {step!r}; call it after the step")
        if kind == "step":  # the handler has acted on how those waits ended, so that must stand
            self._timed_out = self._misfits = ()
        mine = object()
        # One dictionary operation each, since threads may get here together.
        if self.__dict__.setdefault("_names", {}).setdefault(full, mine) is not mine:
            raise InvalidTask(f"name: the {kind} {name!r} is used twice in one run; give each its own name")
        return full

    def _shape(self, name: str, fn: Callable[..., Any], annotation: Any) -> codec.Shape:
        if not callable(fn):
            raise InvalidTask(f"step {name!r}: expected a function to call, got {shown(fn)}")
        if annotation is not None:
            return shape_of(annotation, f"step {name!r}")
        # A handler's `enqueue` is annotated with a type variable, and its ref needs no annotation.
        if getattr(fn, "__module__", "") == "dibs.app.handler":
            return codec.PLAIN
        return returned_by(fn, self._handler._signature.scope, f"step {name!r}")

    @contextlib.contextmanager
    def _inside(self, name: str, connection: Any = None) -> Iterator[Batch]:
        nested = self._current_step() is not None
        if self._stop is not None or self._refused or self._journal.refused or (self._over and not nested):
            raise LeaseLost(f"task {self.id} was told to stop, so {name!r} is not started")
        if not nested:
            self._stay_suspended(any_thread=self._handler._is_async)
        batch = Batch(self._handler._app._link, connection=connection)
        reset = _step.set((self, name))
        batch.begin()
        try:
            yield batch
        finally:
            batch.end()
            _step.reset(reset)

    def _encode(self, name: str, shape: codec.Shape, value: Any) -> bytes:
        # Code that saw `cancelled` may have returned half-way. Code that never looked has done its work.
        if self._noticed:
            raise LeaseLost(f"task {self.id} was told to stop, so {name!r} is not recorded as finished")
        try:
            return shape.encode(value, f"value of {name!r}", self._handler._app._link.max_result)
        except InvalidTask as error:
            raise Unstorable(str(error)) from None

    def _save(self, name: str, shape: codec.Shape, value: Any, batch: Batch) -> Step:
        step = self._journal.save(name, self._encode(name, shape, value), batch.drafts)
        batch.rename(step.aliases)
        return step

    def _read(self, step: Step, shape: codec.Shape) -> Any:
        data = step.value
        for draft_id, holder in step.aliases.items():
            data = data.replace(draft_id.encode(), holder.encode())
        try:
            return decode(self._handler._app, shape, data)
        except msgspec.DecodeError as error:
            raise Unstorable(
                f"the stored value of {step.name!r} no longer fits its annotation: {error}; replay afresh"
            ) from None


def _not_awaitable(value: T, kind: str, advice: str) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidTask(f"{kind}: its function is a coroutine; {advice}")
    return value
