"""`BulkHandler`: a function that serves many tasks in one call.

Each task holds one item of the list that the function takes, and gets one item of the list that it returns.
`worker/bulk_claims.py` says how the tasks of a call are gathered.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import typing
from collections import abc
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Annotated, Any, Generic, Protocol, TypeVar, overload

from dibs.app.callables import EMPTY, Interface, Parameter
from dibs.app.context import Context
from dibs.app.handler import Handler
from dibs.app.signature import Signature, Unresolved, resolve, returned_by
from dibs.core import codec
from dibs.errors import InvalidTask, shown

T = TypeVar("T")  # This is the type of one task's item.
R = TypeVar("R")  # This is the type of one task's result.
C = TypeVar("C")  # A direct call returns this: all the results, or a coroutine that gives them.

_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)


class BulkSignature(Signature):
    """The signature of one task of a bulk handler, whose only argument is `item`."""

    def __init__(self, name: str, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        super().__init__(name, function, scope)
        # An annotation that names a class which is defined later is checked when it is first used.
        with contextlib.suppress(Unresolved):
            self._item_annotation()
        with contextlib.suppress(Unresolved):
            self._one_result(resolve(self.interface.source, self.interface.returns, scope, name))

    def _task_interface(self, interface: Interface) -> Interface:
        parameters = interface.parameters
        needs_more = any(other.default is EMPTY and not other.is_variadic for other in parameters[1:])
        if not (parameters and parameters[0].is_positional) or needs_more:
            raise InvalidTask(
                f"bulk handler {self._name!r} must take one positional argument, the list of items; to give "
                "each task several values, make its item a dataclass"
            )
        self._items = first = parameters[0]
        item = Parameter("item", Parameter.POSITIONAL_OR_KEYWORD, EMPTY, self._item_annotation, first.source)
        return dataclasses.replace(interface, parameters=[item])

    def _item_annotation(self) -> Any:
        what = f"argument {self._items.name!r} of {self._name!r}"
        return _element(resolve(self._items.source, self._items.annotation(), self.scope, what), what)

    @functools.cached_property
    def result(self) -> codec.Shape:
        return returned_by(self._function, self.scope, f"result of {self._name!r}", self._one_result)

    def _one_result(self, returns: Any) -> Any:
        """Make the annotation of a task's result, which is never an exception, from the function's."""
        if typing.get_origin(returns) in (abc.Awaitable, abc.Coroutine):
            returns = (typing.get_args(returns) or [Any])[-1]
        results = [
            result
            for one in _alternatives(returns)
            for result in _alternatives(
                one if one is types.NoneType else _element(one, f"result of {self._name!r}")
            )
            if not (isinstance(result, type) and issubclass(result, BaseException))
        ]
        return typing.Union[tuple(results)] if results and Any not in results else Any  # noqa: UP007

    def split(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [arguments["items"]], {}

    @property
    def takes_keywords(self) -> bool:
        return False


def _unaliased(annotation: Any) -> Any:
    """Look through an alias that was made with the `type` statement."""
    return annotation.__value__ if type(annotation).__name__ == "TypeAliasType" else annotation


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    value = _unaliased(annotation)
    is_union = typing.get_origin(value) in (typing.Union, types.UnionType)
    return typing.get_args(value) if is_union else (types.NoneType if annotation is None else annotation,)


def _element(annotation: Any, what: str) -> Any:
    """Return the `X` of `list[X]`, or raise `InvalidTask` if the annotation is not that of a list."""
    annotation = _unaliased(annotation)
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return _element(arguments[0], what)
    if origin in _LISTS:
        return arguments[0] if arguments else Any
    if annotation in (Any, object, typing.NoReturn, typing.Never):
        return Any
    raise InvalidTask(
        f"{what}: a bulk handler has one item for each task, so annotate it as list[...], not "
        f"{shown(annotation)}"
    )


class BulkHandler(Handler[[T], R, C], Generic[T, R, C]):
    """A handler that is enqueued with one item, and called with a list. `App.bulk_task` returns one."""

    _signature_type = BulkSignature

    def __call__(self, items: list[T], /) -> C:  # type: ignore[override]
        """Call the function here and now, with no task stored, and return or raise what it does."""
        context = Context._for_direct_call(self)
        context._members = [Context._for_direct_call(self, (item,)) for item in items]
        return self._call_in(context, (items,), {})


class BulkTaskDecorator(Protocol):
    """What `App.bulk_task` returns."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, None]], /
    ) -> BulkHandler[T, None, Coroutine[Any, Any, None]]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, list[R | BaseException]]], /
    ) -> BulkHandler[T, R, Coroutine[Any, Any, list[R | BaseException]]]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, list[R | Exception]]], /
    ) -> BulkHandler[T, R, Coroutine[Any, Any, list[R | Exception]]]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Sequence[R]]], /
    ) -> BulkHandler[T, R, Coroutine[Any, Any, list[R]]]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(self, function: Callable[[list[T]], None], /) -> BulkHandler[T, None, None]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], list[R | Exception]], /
    ) -> BulkHandler[T, R, list[R | Exception]]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""

    @overload
    def __call__(self, function: Callable[[list[T]], Sequence[R]], /) -> BulkHandler[T, R, list[R]]:
        """Register the function and return its `BulkHandler`. Raises `InvalidTask` if it cannot be one."""
