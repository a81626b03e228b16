"""An exception as JSON, and back.

A class is only ever found among those that are already loaded, and its `__init__` is not called. So what is
stored can neither import a module nor choose a function to call.
"""

from __future__ import annotations

import builtins
import contextlib
import math
import operator
import sys
import types
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NoReturn, TypeVar
from uuid import UUID

import msgspec
from msgspec import Struct

from dibs.core import codec
from dibs.core.model import Task

T = TypeVar("T")

_MAX_CHARACTERS = 64_000
_MAX_DEPTH = 12
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_CONVERTED = {kind.__name__: kind for kind in (bytes, Decimal, UUID, datetime, date, time, timedelta, Task)}

ClassName = tuple[str, str]  # A module's name, and the qualified name within it.


class StoredException(Struct, omit_defaults=True):
    classes: list[ClassName]  # Its own class comes first, and then that one's ancestors.
    message: str
    args: list[Any] = []
    attributes: dict[str, Any] = {}
    left_out: list[str] = []  # The names of the attributes that are not plain values.
    cause: StoredException | None = None
    members: list[StoredException] = []  # Only an exception group has these.
    validation: Any = None  # The title and errors of a pydantic ValidationError.


def store(error: BaseException) -> StoredException:
    """Describe the exception in a bounded size."""
    return _Writer().exception(error, 0)


def rebuild(stored: StoredException) -> tuple[BaseException, list[str]]:
    """Return the exception, and a phrase for each way in which it differs from the original."""
    reader = _Reader()
    return reader.exception(stored), reader.differences


class _NotPlain(Exception):
    pass


class _LeftOut:
    """Takes the place of an attribute that was not stored, and says so when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name} was not stored with its step's failure>"

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{vars(self).get('_name')} is not a plain value, so a resumed run does not have it"
        )


class _Writer:
    def __init__(self) -> None:
        self._characters_left = _MAX_CHARACTERS

    def exception(self, error: BaseException, depth: int) -> StoredException:
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        stored = StoredException([_name_of(kind) for kind in kinds], _message_of(error))
        self._characters_left -= len(stored.message) + 50 * len(kinds)
        if isinstance(error, BaseExceptionGroup):
            stored.args = [codec.printable(error.message)]
            stored.members = self._members(error, stored, depth)
        else:
            stored.args = [self._argument(argument, depth) for argument in error.args[:100]]
        for name, value in _attributes_of(error):
            try:
                stored.attributes[codec.printable(name)] = self._value(value, depth + 1)
            except Exception:
                stored.left_out.append(codec.printable(name))
        if _is_validation_error(type(error)):
            with contextlib.suppress(Exception):
                stored.validation = self._validation(error, depth)
        if error.__cause__ is not None and depth < _MAX_DEPTH and self._characters_left > 0:
            stored.cause = self.exception(error.__cause__, depth + 1)
        return stored

    def _members(
        self, group: BaseExceptionGroup, stored: StoredException, depth: int
    ) -> list[StoredException]:
        members, seen = [], set()
        for member in group.exceptions:
            # Past the size limit, one member of each class is still kept, so the same `except*` clauses
            # match.
            if self._characters_left > 0 or type(member) not in seen:
                members.append(self.exception(member, depth + 1))
                seen.add(type(member))
        if len(members) < len(group.exceptions):
            stored.left_out.append("exceptions")
        return members

    def _validation(self, error: Any, depth: int) -> Any:
        problems = [
            [problem["type"], problem["msg"], list(problem["loc"]), self._argument(problem["input"], depth)]
            for problem in error.errors()[:100]
        ]
        return [error.title, problems]

    def _argument(self, value: object, depth: int) -> Any:
        try:
            return self._value(value, depth + 1)
        except Exception:
            return {"text": _message_of(value)}

    def _value(self, value: Any, depth: int) -> Any:
        """Return a JSON scalar, or an object whose one key names the type. Raises for any other value."""
        kind = type(value)
        size = 10 + (len(value) if kind in (str, bytes) else 0)
        if size > self._characters_left or depth > _MAX_DEPTH:
            raise _NotPlain
        self._characters_left -= size
        if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
            return msgspec.Raw(msgspec.json.encode(value))
        if kind in _COLLECTIONS.values():
            return {kind.__name__: [self._value(item, depth + 1) for item in value]}
        if kind is dict:
            return {"dict": [self._value(pair, depth + 1) for pair in value.items()]}
        if kind in _CONVERTED.values():
            data = msgspec.json.encode(value)
            self._characters_left -= len(data)
            return {kind.__name__: msgspec.Raw(data)}
        if isinstance(value, Enum):
            return {"enum": [_name_of(kind), value.name]}
        if isinstance(value, BaseException):
            return {"exception": self.exception(value, depth)}
        raise _NotPlain


class _Reader:
    def __init__(self) -> None:
        self.differences: list[str] = []

    def exception(self, stored: StoredException) -> BaseException:
        kind = self._class_of(stored)
        error = self._fill(kind, stored)
        if _message_of(error) != stored.message and stored.validation is None:
            # Its own `__str__` needs something that was left out.
            error = self._fill(_subclass((type(error),), stored), stored)
        self.differences += [f"{kind.__name__}.{name} is not a plain value" for name in stored.left_out]
        return error

    def _class_of(self, stored: StoredException) -> type[BaseException]:
        own, *ancestors = (_loaded(BaseException, name) for name in stored.classes)
        if len(own) != 1:
            problem = "is defined more than once" if own else "is not loaded in this process"
            self.differences.append(f"the class {'.'.join(stored.classes[0])} {problem}")
        if own:
            return own[-1]
        return _subclass(tuple(found[-1] for found in ancestors if found), stored)

    def _fill(self, kind: type[BaseException], stored: StoredException) -> BaseException:
        args = tuple(map(self._value, stored.args))
        error = self._instance(kind, stored, args)
        slots = _slots_of(type(error))
        for name, encoded in stored.attributes.items():
            try:
                value = self._value(encoded)
                if name in slots:
                    slots[name].__set__(error, value)
                else:
                    error.__dict__[name] = value
            except (LookupError, AttributeError):
                self.differences.append(f"{kind.__name__}.{name} cannot be restored")
        for name in stored.left_out:
            error.__dict__[name] = _LeftOut(f"{kind.__name__}.{name}")
        if stored.cause:
            object.__setattr__(error, "__cause__", self.exception(stored.cause))
        return error

    def _instance(self, kind: Any, stored: StoredException, args: tuple[Any, ...]) -> BaseException:
        if stored.members:
            group: type[BaseExceptionGroup] = kind
            return BaseExceptionGroup.__new__(group, args[0], list(map(self.exception, stored.members)))
        if stored.validation and _is_validation_error(kind):
            return self._validation(kind, *stored.validation)
        builtin: Any = next(base for base in kind.__mro__ if base is vars(builtins).get(base.__name__))
        try:
            error: BaseException = builtin.__new__(kind)
        except TypeError:
            self.differences.append(f"{kind.__name__} can only be made by its own extension module")
            error = builtin.__new__(_subclass((builtin,), stored))
        object.__setattr__(error, "args", args)
        return error

    def _validation(self, kind: Any, title: str, problems: list[Any]) -> BaseException:
        """pydantic's error keeps its state in Rust, so only its own constructor can make one."""
        custom = sys.modules["pydantic_core"].PydanticCustomError
        errors = [
            {"type": custom(name, message), "loc": tuple(place), "input": self._value(given)}
            for name, message, place, given in problems
        ]
        error: BaseException = kind.from_exception_data(title, errors)
        return error

    def _value(self, encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        ((tag, body),) = encoded.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(self._value, body))
        if tag in _CONVERTED:
            return msgspec.convert(body, _CONVERTED[tag])
        if tag == "dict":
            return dict(map(self._value, body))
        if tag == "enum":
            return _loaded(Enum, tuple(body[0]))[-1][body[1]]
        if tag == "exception":
            return self.exception(msgspec.convert(body, StoredException))
        self.differences.append("one of its arguments is not a plain value")
        return body


def _name_of(kind: type) -> ClassName:
    return str(kind.__module__), kind.__qualname__


def _message_of(value: object) -> str:
    return codec.printable(codec.message_of(value))


def _is_validation_error(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic_core")
    return pydantic is not None and issubclass(kind, pydantic.ValidationError)


def _slots_of(kind: type) -> dict[str, Any]:
    """Return the fields that are stored outside `__dict__`, such as `OSError.errno`."""
    return {
        name: member
        for base in kind.__mro__
        if base not in (BaseException, BaseExceptionGroup)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _attributes_of(error: BaseException) -> Iterator[tuple[str, Any]]:
    for name, slot in _slots_of(type(error)).items():
        with contextlib.suppress(AttributeError):
            # OSError prints a filename that was set to None, so the interpreter's empty fields stay unset.
            if (value := slot.__get__(error)) is not None or slot.__objclass__.__module__ != "builtins":
                yield name, value
    yield from ((str(name), value) for name, value in vars(error).items())


def _loaded(root: type[T], name: tuple[str, ...]) -> list[type[T]]:
    """Return the loaded subclasses of `root` with this name, oldest first. Local classes can share a name."""
    found, seen, todo = [], {root}, [root]
    for kind in todo:
        if _name_of(kind) == name and "_dibs_stand_in" not in vars(kind):
            found.append(kind)
        todo += (fresh := [sub for sub in kind.__subclasses__() if sub not in seen])
        seen.update(fresh)
    if len(found) > 1:
        # After a reload, the module's own is the one that `except` clauses name.
        with contextlib.suppress(KeyError, AttributeError):
            current = operator.attrgetter(name[1])(sys.modules[name[0]])
            return [kind for kind in found if kind is current] or found
    return found


def _subclass(bases: tuple[type[BaseException], ...], stored: StoredException) -> type[BaseException]:
    """Make a substitute for the stored class, with its name and message and these base classes."""
    module, qualified = stored.classes[0]
    body = {"__module__": module, "__qualname__": qualified, "_dibs_stand_in": True}
    return type(qualified.rpartition(".")[2], bases, {**body, "__str__": lambda _: stored.message})
