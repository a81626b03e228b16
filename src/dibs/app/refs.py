"""`TaskRef`: a task's id, with the type of its result."""

from __future__ import annotations

import typing
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from dibs.client import results
from dibs.core import codec
from dibs.core.model import Task
from dibs.core.options import is_id
from dibs.core.records import Record
from dibs.core.validation import Duration

if TYPE_CHECKING:
    from dibs.app.app import App

R = TypeVar("R", covariant=True)

_MARK = "$task"
_MARK_IN_JSON = b'"$task"'
# A decoder's hook is given no state, and a ref needs the app that it is read through.
_reader: ContextVar[App] = ContextVar("dibs_reader")


class TaskRef(codec.Portable, Generic[R]):
    """Can be an argument, a result or a step's value."""

    __slots__ = ("_app", "_shape", "id", "name")

    def __init__(self, app: App, task_id: str, name: str, shape: codec.Shape | None = None) -> None:
        self._app = app
        self._shape = shape
        self.id = task_id
        self.name = name

    def __repr__(self) -> str:
        return f"TaskRef({self.name!r}, {self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskRef) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def output(self) -> R:
        """A placeholder for the result. A task that is given it as an argument runs after this one."""
        return cast(R, codec.Output(self.id))

    def get(self) -> Task:
        return self._app.client.get(self.id)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the result. Raises `TaskFailed`, or the built-in `TimeoutError`."""
        return self._read(results.wait(self._app._session, self.id, timeout))

    def cancel(self, reason: str | None = None) -> Task:
        return self._app.client.cancel(self.id, reason)

    async def aget(self) -> Task:
        return await self._app.aclient.get(self.id)

    async def aresult(self, timeout: Duration | None = None) -> R:
        return self._read(await results.await_end(self._app._session, self.id, timeout))

    async def acancel(self, reason: str | None = None) -> Task:
        return await self._app.aclient.cancel(self.id, reason)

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
        return cls(cast("App", _reader.get(None)), value[_MARK], value["name"], shape)


def _is_mark(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() == {_MARK, "name"}
        and all(isinstance(item, str) for item in value.values())
        and is_id(value[_MARK])
    )


def mentioned_in(data: bytes) -> bool:
    return _MARK_IN_JSON in data


def decode(app: App, shape: codec.Shape, data: bytes) -> Any:
    """Decode a value, with any refs in it bound to `app`."""
    if _MARK_IN_JSON not in data:
        return shape.decode(data)
    return _with_refs(app, lambda: shape.decode(data))


def _with_refs(app: App, read: Callable[[], Any]) -> Any:
    reset = _reader.set(app)
    try:
        return codec.substitute(read(), _MARK, lambda v: TaskRef._from_json(v, None) if _is_mark(v) else v)
    finally:
        _reader.reset(reset)


def read_result(app: App, ended: Record, shape: codec.Shape | None = None) -> Any:
    """The task's result, as `shape` or else as its handler is annotated."""
    if shape is None:
        handler = app.handlers.get(ended.name)
        shape = handler._signature.result if handler else codec.PLAIN
    if ended.result and mentioned_in(ended.result):
        return _with_refs(app, lambda: results.read(ended, shape))
    return results.read(ended, shape)
