"""The JSON objects that stand for something else: a task's ref or output, or one member of a union."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn

from dibs.errors import InvalidTask

OUTPUT = "$output"
# A union's value is stored as {MEMBER: its type's name, VALUE: its JSON} if it would be read as another type.
MEMBER, VALUE = "$union", "$value"
MEMBER_IN_JSON = b'"$union"'


class Portable:
    """An object that has a JSON form of its own, which needs no annotation to be recognised."""

    __slots__ = ()

    def _to_json(self) -> object:
        raise NotImplementedError

    @classmethod
    def _from_json(cls, value: Any, annotation: Any) -> object:
        raise NotImplementedError


class Output:
    """Stands for the result of a task that has not run yet."""

    __slots__ = ("_task_id",)

    def __init__(self, task_id: str) -> None:
        self._task_id = task_id

    def __repr__(self) -> str:
        return f"<output of task {self._task_id}>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidTask(
            "output: this is a placeholder, since the task has not run; pass it on whole as an argument of "
            "another task, or wait for ref.result()"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


# Python looks operators up on the class, so `__getattr__` does not catch them.
_OPERATORS = """
    bool str format bytes int float index len iter getitem contains call eq ne lt le gt ge hash
    neg add radd sub rsub mul rmul truediv rtruediv floordiv mod pow or and round abs
"""
for _operator in _OPERATORS.split():
    setattr(Output, f"__{_operator}__", Output._refuse)


def substitute(value: Any, marker: str, replace: Callable[[dict[str, Any]], Any]) -> Any:
    """Rebuild plain containers, with each object that has the key `marker` replaced."""
    if type(value) is dict:
        if marker in value:
            return replace(value)
        return {key: substitute(item, marker, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(substitute(item, marker, replace) for item in value)
    return value


def with_placeholders(value: Any, parents: Collection[str]) -> Any:
    """Return decoded JSON with an `Output` again wherever one was stored for any of these parents."""

    def output(mark: dict[str, Any]) -> Any:
        if len(mark) == 1 and isinstance(mark[OUTPUT], str) and mark[OUTPUT] in parents:
            return Output(mark[OUTPUT])
        return {key: with_placeholders(item, parents) for key, item in mark.items()}

    return substitute(value, OUTPUT, output)


def is_tagged(value: Any) -> bool:
    return type(value) is dict and value.keys() == {MEMBER, VALUE}


def untagged(value: Any) -> Any:
    """Return decoded JSON without the tags of unions, for a reader that has no union to choose from."""

    def inner(found: dict[str, Any]) -> Any:
        if is_tagged(found):
            return untagged(found[VALUE])
        return {key: untagged(item) for key, item in found.items()}

    return substitute(value, MEMBER, inner)
