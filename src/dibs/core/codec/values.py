"""Writing a value as JSON, which needs no annotation."""

from __future__ import annotations

import dataclasses
import functools
import ipaddress
import math
import os
import pathlib
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set, ValuesView
from datetime import date
from typing import Any

import msgspec

from dibs.core.codec import models
from dibs.core.codec.markers import MEMBER_IN_JSON, OUTPUT, Output, Portable, substitute, untagged
from dibs.errors import shown

MAX_DEPTH = 100
# What decoding bytes of unknown origin can raise.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
ADDRESSES = (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)
_TYPED_COLLECTIONS = (tuple, set, frozenset, deque)


class Refusal(Exception):
    """Why a value cannot be stored, and where in it the cause is."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.path = ""

    def under(self, key: Any) -> Refusal:
        self.path = f"[{shown(key)}]{self.path}"
        return self


class Oversize(Exception):
    """The value is over its size limit."""


class HasOutput(Exception):
    """The value holds a task's `.output`, so it has to be written by `encode_with_outputs`."""


def numpy_base(kind: Any) -> type | None:
    """Return the built-in type that one of numpy's number types stands for, and otherwise None."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(kind, type) or not issubclass(kind, numpy.generic):
        return None
    if issubclass(kind, numpy.timedelta64):  # numpy counts it as an integer, which would lose its unit
        return None
    pairs = ((numpy.bool_, bool), (numpy.integer, int), (numpy.floating, float))
    return next((base for family, base in pairs if issubclass(kind, family)), None)


def _encode_other(value: Any, by_alias: bool = True) -> Any:
    kind: Any = type(value)
    if kind is Output:
        raise HasOutput
    if isinstance(value, Portable):
        return value._to_json()
    if models.is_model(kind):
        return msgspec.Raw(value.model_dump_json(by_alias=by_alias, round_trip=True).encode())
    if isinstance(value, pathlib.PurePath):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)  # A subclass's own __str__ may return other text.
    for plain in (int, float):
        if isinstance(value, plain):
            return plain(value)
    if base := numpy_base(kind):
        return base(value)
    if isinstance(value, date):  # msgspec leaves subclasses, such as pandas' Timestamp, to this hook.
        return value.isoformat()
    # A secret prints as asterisks, so the round trip check refuses it.
    if isinstance(value, ADDRESSES) or models.is_secret(value):
        return str(value)
    if isinstance(value, deque):
        return list(value)
    if models.is_type(kind):
        return models.adapter(kind).dump_python(value, mode="json")
    advice = "; call its .tolist()" if hasattr(kind, "tolist") else ""
    raise TypeError(f"{kind.__name__} cannot be written as JSON{advice}")


encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
encode_by_name = msgspec.json.Encoder(enc_hook=functools.partial(_encode_other, by_alias=False)).encode
decode: Callable[[bytes | msgspec.Raw], Any] = msgspec.json.Decoder().decode


def decode_or_none(data: bytes | None) -> Any:
    """Decode stored JSON without an annotation, or return None if it is damaged."""
    if data is None:
        return None
    try:
        return untagged(decode(data)) if MEMBER_IN_JSON in data else decode(data)
    except (*UNREADABLE, TypeError):
        return None


def check_storable(value: Any, room: int, depth: int, typed: bool) -> int:
    """Refuse what JSON would change, and return how many of the `room` bytes are left at most.

    It stops as soon as there is no room, so a huge value costs little. `typed` says that an annotation will
    guide the decoding, which allows more types.
    """
    kind: type = type(value)
    room -= 1
    if kind is str or kind is bytes:
        room -= len(value)
    if room < 0:
        raise Oversize
    if kind is str or kind is int or kind is bool or value is None or kind is Output:
        return room
    if isinstance(value, float):
        if not math.isfinite(value):
            raise Refusal(f"is {value}, which JSON cannot hold (no NaN or infinity)")
        return room
    if isinstance(value, dict):
        items: Any = value.items()
        for key in value:
            if isinstance(key, str):
                room -= len(key)
            elif not typed:
                raise Refusal("has keys that are not strings, which only an annotation could bring back")
    elif isinstance(value, list) or (typed and isinstance(value, _TYPED_COLLECTIONS)):
        items = enumerate(value)
    elif base := numpy_base(kind):
        room = check_storable(base(value), room + 1, depth, typed)
        if base(value) != value:
            raise Refusal(f"is a {kind.__name__} with more digits than a float; round it with float()")
        return room
    elif typed or isinstance(value, str | int | Portable):
        items = (fields_of(value) or {}).items()
    else:
        raise Refusal(
            f"is a {kind.__name__}, which would not come back as one; use dict, list, str, numbers, bool or "
            "None, or give its type in a typed handler's annotation or a step's type="
        )
    if depth >= MAX_DEPTH:
        raise RecursionError
    for key, item in items:
        # This saves a call for each of the most common items.
        kind = type(item)
        if kind is str:
            room -= len(item) + 1
        elif kind is int or kind is bool or item is None or (kind is float and math.isfinite(item)):
            room -= 1
        else:
            try:
                room = check_storable(item, room, depth + 1, typed)
            except Refusal as refusal:
                raise refusal.under(key) from None
        if room < 0:
            raise Oversize
    return room


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a struct, dataclass, attrs instance or pydantic model, and otherwise None."""
    kind: Any = type(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(kind, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in _dataclass_fields(kind)}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in kind.__attrs_attrs__}
    if models.is_model(kind):
        declared = {name: item for name, item in vars(value).items() if name in kind.model_fields}
        return declared | (value.model_extra or {})
    return None


@functools.lru_cache(maxsize=1_000)
def _dataclass_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def json_form(value: Any, objects: bool, depth: int = 0) -> Any:
    """Return the value with its collections as lists and dicts, and every key a string.

    Without `objects`, one that has fields is refused instead of becoming a dict.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str | int | float | bytes | bytearray | memoryview | Output):
        return value
    if not objects and fields_of(value) is not None:
        raise Refusal(
            f"is a {type(value).__name__} or holds one, which would come back as a dict; give its type in "
            "the function's return annotation or the step's type="
        )
    if dataclasses.is_dataclass(type(value)):
        value = fields_of(value)
    if isinstance(value, Mapping):
        rebuilt = {_key_text(key): json_form(item, objects, depth + 1) for key, item in value.items()}
        if len(rebuilt) < len(value):
            raise Refusal("has two keys that JSON spells alike, such as 1 and '1'")
        return rebuilt
    if isinstance(value, Sequence | Set | ValuesView):
        return [json_form(item, objects, depth + 1) for item in value]
    if hasattr(type(value), "tolist") and not numpy_base(type(value)):
        return json_form(value.tolist(), objects, depth + 1)
    return value


def _key_text(key: Any) -> str:
    data = encode(key)
    return decode(data) if data.startswith(b'"') else data.decode()


def encode_with_outputs(value: Any, outputs: list[str] | None) -> bytes:
    """Encode a value that holds placeholders, and add the ids of their tasks to `outputs`."""
    if outputs is None:
        raise Refusal("holds a task's .output, which can only be an argument of another task")

    def hook(item: Any) -> Any:
        if type(item) is not Output:
            return _encode_other(item)
        outputs.append(item._task_id)
        return {OUTPUT: item._task_id}

    return msgspec.json.encode(value, enc_hook=hook)


def fill_outputs(payload: bytes, results: dict[str, bytes | None]) -> bytes:
    """Put the parents' results where their placeholders are. A parent without one gives null."""

    def result(mark: dict[str, Any]) -> Any:
        task_id = mark[OUTPUT]
        if len(mark) == 1 and isinstance(task_id, str) and task_id in results:
            return msgspec.Raw(results[task_id] or b"null")
        return {key: substitute(item, OUTPUT, result) for key, item in mark.items()}

    return encode(substitute(decode(payload), OUTPUT, result))
