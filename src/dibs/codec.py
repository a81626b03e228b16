"""Values to JSON and back. A value comes back equal, or is refused on its way in."""

from __future__ import annotations

import dataclasses
import math
import os
import pathlib
import traceback
import typing
from collections.abc import Callable, Iterable
from enum import Enum
from types import GenericAlias
from typing import Any, NoReturn

import msgspec

from dibs.checks import shown
from dibs.errors import InvalidTask, TooLarge
from dibs.model import TaskError
from dibs.records import EXPIRED, LOST, UPSTREAM

MAX_SIZE = 1_048_576
MAX_DEPTH = 100
OUTPUT = "$output"
_MAX_MESSAGE = 4_000
_MAX_TRACEBACK = 16_000

# What decoding bytes of unknown origin can raise.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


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


for _operator in (
    *(
        "bool",
        "str",
        "format",
        "bytes",
        "int",
        "float",
        "index",
        "len",
        "iter",
        "getitem",
        "contains",
        "call",
    ),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "neg", "add", "radd", "sub", "rsub", "mul", "rmul"),
    *("truediv", "rtruediv", "floordiv", "mod", "pow", "or", "and", "round", "abs"),
):
    setattr(Output, f"__{_operator}__", Output._refuse)


class _Refusal(Exception):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.path = ""


class _Oversize(Exception):
    pass


class _HasOutput(Exception):
    pass


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")


def _encode_other(value: Any) -> Any:
    if type(value) is Output:
        raise _HasOutput
    if isinstance(value, Portable):
        return value._to_json()
    if _is_pydantic(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True).encode())
    if isinstance(value, pathlib.PurePath):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)  # its own __str__ may say something else
    for plain in (int, float):
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def _decode_other(annotation: Any, value: Any) -> Any:
    kind = typing.get_origin(annotation) or annotation
    if kind is object:
        return value
    if kind is Iterable:  # msgspec reads Sequence and Collection as lists, but not this
        items = GenericAlias(list, typing.get_args(annotation) or Any)
        return Shape(items).decode(_encode(value))
    if _is_pydantic(kind):
        return kind.model_validate_json(_encode(value))
    if isinstance(kind, type) and issubclass(kind, Portable):
        return kind._from_json(value, annotation)
    if isinstance(kind, type) and issubclass(kind, pathlib.PurePath):
        return kind(value)
    raise TypeError(f"{getattr(kind, '__name__', kind)} cannot be read from JSON")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
decode: Callable[[bytes | msgspec.Raw], Any] = msgspec.json.Decoder().decode


def _survey(value: Any, room: int, depth: int, typed: bool) -> int:
    """Refuse what JSON would change, and return the room left. Stops early, so a huge value costs little."""
    kind = type(value)
    room -= 1
    if kind is str or kind is bytes:
        room -= len(value)
    if room < 0:
        raise _Oversize
    if kind is str or kind is int or kind is bool or value is None or kind is Output:
        return room
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Refusal(f"is {value}, which JSON cannot hold (no NaN or infinity)")
        return room
    if isinstance(value, dict):
        items: Any = value.items()
        for key in value:
            if isinstance(key, str):
                room -= len(key)
            elif not typed:
                raise _Refusal("has keys that are not strings, which only an annotation could bring back")
    elif isinstance(value, list) or (typed and isinstance(value, tuple | set | frozenset)):
        items = enumerate(value)
    elif typed or isinstance(value, str | int | Portable):
        items = _fields(value).items()
    else:
        raise _Refusal(
            f"is a {kind.__name__}, which would not come back as one; use dict, list, str, numbers, bool or "
            "None, or give its type in a typed handler's annotation or a step's type="
        )
    if depth >= MAX_DEPTH:
        raise RecursionError
    for key, item in items:
        if type(item) is int:  # the commonest leaf, without a call
            room -= 1
            if room >= 0:
                continue
        try:
            room = _survey(item, room, depth + 1, typed)
        except _Refusal as refusal:
            refusal.path = f"[{shown(key)}]{refusal.path}"
            raise
    return room


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, type):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(value) if _is_pydantic(type(value)) else {}


def _same(sent: Any, back: Any) -> bool:
    """Equality, extended to classes that define none, and to those whose own looks past their fields."""
    if sent == back:
        return True
    if type(sent) is not type(back) or isinstance(sent, Enum):
        return False
    if isinstance(sent, list | tuple):
        return len(sent) == len(back) and all(map(_same, sent, back))
    left, right = (sent, back) if isinstance(sent, dict) else (_fields(sent), _fields(back))
    return bool(left) and left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)


def too_large(what: str, limit: int, size: int | None = None) -> TooLarge:
    measured = f"{_megabytes(size)}, " if size else ""
    if size and _megabytes(size) == _megabytes(limit):
        measured = f"{size:,} bytes, "
    setting = "max_payload" if what.startswith(("payload", "argument")) else "max_result"
    return TooLarge(
        f"{what} is {measured}over the {_megabytes(limit)} limit: store the data elsewhere and pass its "
        f"address, or raise {setting}"
    )


def _megabytes(size: int) -> str:
    return f"{size / MAX_SIZE:.3g} MB" if size >= MAX_SIZE else f"{size:,} bytes"


class Shape:
    """The JSON form of one annotation."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation
        self._typed = annotation not in (Any, object)
        self.decode = (
            msgspec.json.Decoder(annotation, dec_hook=_decode_other).decode if self._typed else decode
        )

    def is_plain(self, value: Any, limit: int) -> bool:
        """Whether the value is a small scalar that surely comes back equal, and so needs no checks."""
        kind = type(value)
        if self._typed and kind is not self.annotation:
            return False
        if kind is str:
            return 6 * len(value) + 2 <= limit and bool(value.isascii())
        if kind is float:
            return limit > 30 and math.isfinite(value)
        return limit > 30 and (value is None or kind is bool or (kind is int and value.bit_length() < 64))

    def encode(self, value: Any, what: str, limit: int, outputs: list[str] | None = None) -> bytes:
        """The value's JSON. The ids of any placeholders in it are added to `outputs`."""
        if type(value) is not dict and self.is_plain(value, limit):
            return _encode(value)
        try:
            _survey(value, limit, 0, self._typed)
            try:
                data = _encode(value)
            except _HasOutput:
                data = _encode_with_outputs(value, outputs)
            else:
                if self._typed and len(data) <= limit:
                    self._check_return_trip(value, data)
        except _Refusal as refusal:
            raise InvalidTask(f"{what}{refusal.path} {refusal.cause}") from None
        except _Oversize:
            raise too_large(what, limit) from None
        except RecursionError:
            raise InvalidTask(
                f"{what} is nested deeper than the limit of {MAX_DEPTH}, or holds itself"
            ) from None
        except (TypeError, ValueError, ArithmeticError, msgspec.EncodeError) as error:
            raise InvalidTask(f"{what} cannot be stored: {printable(str(error))}") from None
        if len(data) > limit:
            raise too_large(what, limit, len(data))
        return data

    def _check_return_trip(self, value: Any, data: bytes) -> None:
        try:
            back = self.decode(data)
        except msgspec.DecodeError as error:
            raise _Refusal(f"does not fit its annotation: {error}") from None
        if not _same(value, back):
            raise _Refusal(
                f"is {shown(value)}, but would come back as {shown(back)}; make its annotation exact"
            )


PLAIN = Shape()


def _encode_with_outputs(value: Any, outputs: list[str] | None) -> bytes:
    if outputs is None:
        raise _Refusal("holds a task's .output, which can only be an argument of another task")

    def hook(item: Any) -> Any:
        if type(item) is not Output:
            return _encode_other(item)
        outputs.append(item._task_id)
        return {OUTPUT: item._task_id}

    return msgspec.json.encode(value, enc_hook=hook)


def substitute(value: Any, marker: str, replace: Callable[[dict[str, Any]], Any]) -> Any:
    """Rebuild plain containers, with each object that has the key `marker` replaced."""
    if type(value) is dict:
        if marker in value:
            return replace(value)
        return {key: substitute(item, marker, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(substitute(item, marker, replace) for item in value)
    return value


def fill_outputs(payload: bytes, results: dict[str, bytes | None]) -> bytes:
    """Put the parents' results where their placeholders are. A parent without one gives null."""

    def result(mark: dict[str, Any]) -> Any:
        task_id = mark[OUTPUT]
        if len(mark) == 1 and isinstance(task_id, str) and task_id in results:
            return msgspec.Raw(results[task_id] or b"null")
        return {key: substitute(item, OUTPUT, result) for key, item in mark.items()}

    return _encode(substitute(decode(payload), OUTPUT, result))


def decode_or_none(data: bytes | None) -> Any:
    try:
        return None if data is None else decode(data)
    except (*UNREADABLE, TypeError):
        return None


def printable(text: str, longest: int = _MAX_MESSAGE) -> str:
    """Text that can always be encoded, cut in the middle if it is long."""
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]} ... {len(text) - 2 * half:,} characters left out ... {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def message_of(value: object) -> str:
    try:
        return str(value)
    except BaseException:
        return "(its message could not be printed)"


def describe(error: BaseException) -> TaskError:
    """Never raises, whatever the exception's own methods do."""
    try:
        trace = "".join(traceback.format_exception(error))
    except BaseException:
        trace = None
    return TaskError(type(error).__name__, message_of(error), trace)


def encode_error(error: TaskError) -> bytes:
    trace = error.traceback and printable(error.traceback, _MAX_TRACEBACK)
    return _encode(TaskError(printable(error.type, 200), printable(error.message), trace))


def decode_error(data: bytes | None) -> TaskError | None:
    if data is None:
        return None
    if data == LOST:
        return TaskError(
            "LeaseExpired", "its worker stopped renewing the lease: it crashed, froze or was cut off"
        )
    if data == EXPIRED:
        return TaskError("Expired", "it expired before any worker started it")
    try:
        if data[: len(UPSTREAM)] == UPSTREAM:
            return TaskError(
                "UpstreamFailed", f"its parent {data[len(UPSTREAM) :].decode()} did not complete"
            )
        return msgspec.json.decode(data, type=TaskError)
    except (*UNREADABLE, TypeError):
        return TaskError("Unreadable", "the stored error cannot be read")
