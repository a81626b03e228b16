"""`TaskRef`: a task's id, with the type of its result."""

from __future__ import annotations

import typing
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar, cast

from dibs.client import results
from dibs.client.aio import AsyncClient
from dibs.client.session import StoreSession
from dibs.client.sync import Client
from dibs.core import codec
from dibs.core.events import Chunk
from dibs.core.model import Task
from dibs.core.options import is_id
from dibs.core.records import Record
from dibs.core.validation import Duration

R = TypeVar("R", covariant=True)

_MARK = "$task"
_MARK_IN_JSON = b'"$task"'
# A decoded ref needs its app, and msgspec passes no state to a decoder's hook, so the app is kept here.
_reader: ContextVar[TaskSource] = ContextVar("dibs_reader")


class TaskSource(Protocol):
    """What a ref needs from the `App` that it reads its task through."""

    client: Client
    aclient: AsyncClient
    _session: StoreSession

    def _result_shape(self, name: str) -> codec.Shape:
        """Return the shape of this handler's results, or that of plain JSON for an unknown handler."""


class TaskRef(codec.Portable, Generic[R]):
    """A reference to a task, which knows the type of its result. `Handler.enqueue` returns one.

    A ref can be an argument of another task, a result, or the value of a step.
    """

    __slots__ = ("_app", "_shape", "id", "name")

    def __init__(self, app: TaskSource, task_id: str, name: str, shape: codec.Shape | None = None) -> None:
        self._app = app
        self._shape = shape
        self.id = task_id
        """The task's id."""
        self.name = name
        """The name of the task's handler."""

    def __repr__(self) -> str:
        return f"TaskRef({self.name!r}, {self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskRef) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def output(self) -> R:
        """A placeholder for the result. A task that is given it as an argument runs after this one.

        It can only be passed on whole. Any other use of it raises `InvalidTask`.
        """
        return cast(R, codec.Output(self.id))

    def get(self) -> Task:
        """Return the task as it is now. Raises `TaskNotFound` if the task is not kept."""
        return self._app.client.get(self.id)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the task to end, and return its result as the handler's return annotation describes it.

        Raises `TaskFailed` if it ends without one, the built-in `TimeoutError` if it has not ended within
        `timeout`, and `TaskNotFound` if it is not kept. Raises `InvalidState` if the result does not fit the
        annotation.
        """
        return self._read(results.wait(self._app._session, self.id, timeout))

    def stream(self, after: str | None = None) -> Iterator[Chunk]:
        """Return an iterator of the chunks that the task emits, from its first or after the cursor `after`.

        It waits for new chunks, and ends when the task does, in whatever way. A chunk whose `reset` is true
        withdraws earlier ones. Iterating raises `TaskNotFound` if the task is not kept.
        """
        return self._app.client.stream(self.id, after)

    def cancel(self, reason: str | None = None, *, descendants: bool = False) -> Task:
        """Cancel the task at once, and return it. If it is running, its handler is told to stop.

        With `descendants`, it also cancels every unfinished task that this one has spawned, at any depth, and
        the task itself may have ended. Raises `InvalidState` if it has ended in another way, and
        `TaskNotFound` if it is not kept.
        """
        return self._app.client.cancel(self.id, reason, descendants=descendants)

    async def aget(self) -> Task:
        """Return the task as it is now. Raises `TaskNotFound` if the task is not kept."""
        return await self._app.aclient.get(self.id)

    async def aresult(self, timeout: Duration | None = None) -> R:
        """Wait for the task to end, and return its result as the handler's return annotation describes it.

        Raises `TaskFailed` if it ends without one, the built-in `TimeoutError` if it has not ended within
        `timeout`, and `TaskNotFound` if it is not kept. Raises `InvalidState` if the result does not fit the
        annotation.
        """
        return self._read(await results.await_end(self._app._session, self.id, timeout))

    def astream(self, after: str | None = None) -> AsyncIterator[Chunk]:
        """Return an iterator of the chunks that the task emits, from its first or after the cursor `after`.

        It waits for new chunks, and ends when the task does, in whatever way. A chunk whose `reset` is true
        withdraws earlier ones. Iterating raises `TaskNotFound` if the task is not kept.
        """
        return self._app.aclient.stream(self.id, after)

    async def acancel(self, reason: str | None = None, *, descendants: bool = False) -> Task:
        """Cancel the task at once, and return it. If it is running, its handler is told to stop.

        With `descendants`, it also cancels every unfinished task that this one has spawned, at any depth, and
        the task itself may have ended. Raises `InvalidState` if it has ended in another way, and
        `TaskNotFound` if it is not kept.
        """
        return await self._app.aclient.cancel(self.id, reason, descendants=descendants)

    def _read(self, ended: Record) -> R:
        return cast(R, read_result(self._app, ended, self._shape))

    def _to_json(self) -> object:
        return {_MARK: self.id, "name": self.name}

    @classmethod
    def _from_json(cls, value: Any, annotation: Any) -> object:
        if not _is_mark(value):
            raise TypeError("expected a TaskRef")
        result = typing.get_args(annotation)
        shape = codec.Shape(result[0]) if result and result[0] is not Any else None
        # Without a reader, the ref is made only to be compared with the one that was sent.
        return cls(cast(TaskSource, _reader.get(None)), value[_MARK], value["name"], shape)


def _is_mark(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() == {_MARK, "name"}
        and all(isinstance(item, str) for item in value.values())
        and is_id(value[_MARK])
    )


def decode(app: TaskSource, shape: codec.Shape, data: bytes) -> Any:
    """Decode a value, with any refs in it bound to `app`."""
    if data.find(_MARK_IN_JSON) < 0:  # For bytes, `in` takes twice as long.
        return shape.decode(data)
    return _with_refs(app, lambda: shape.decode(data))


def _with_refs(app: TaskSource, read: Callable[[], Any]) -> Any:
    reset = _reader.set(app)
    try:
        return codec.substitute(read(), _MARK, lambda v: TaskRef._from_json(v, None) if _is_mark(v) else v)
    finally:
        _reader.reset(reset)


def read_result(app: TaskSource, ended: Record, shape: codec.Shape | None = None) -> Any:
    """Return the task's result, decoded by `shape` or else by its handler's return annotation."""
    shape = shape or app._result_shape(ended.name)
    if ended.result and _MARK_IN_JSON in ended.result:
        return _with_refs(app, lambda: results.read(ended, shape))
    return results.read(ended, shape)
