"""Whether a value comes back from its JSON equal, and the cause if it does not."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timezone
from enum import Enum
from numbers import Number
from typing import Any

import msgspec

from dibs.core.codec import models
from dibs.core.codec.values import Refusal, encode, encode_by_name, fields_of
from dibs.errors import shown

_SECRET = (
    "is a secret, which dibs does not store, since anyone who can read the queue would see it; pass a name "
    "by which the handler can look it up"
)
_EXCLUDED = "is marked exclude=True, so its model does not write it; remove that, or pass it separately"
_BINARY = (
    "holds bytes that are not UTF-8, which its model cannot write; set ser_json_bytes and val_json_bytes to "
    "'base64' in its model_config"
)


def checked_json(value: Any, written: Any, read: Callable[[bytes], Any], limit: float) -> bytes:
    """Encode `written`, and raise `Refusal` unless `read` turns that JSON back into `value`.

    `written` is the value with any union tags added. JSON that is over the limit is returned unchecked.
    """
    try:
        data = encode(written)
    except ValueError as error:
        raise _lost_field(value, str(error)) or error from None
    if len(data) > limit:
        return data
    try:
        _check(value, data, read)
    except Refusal:
        # A pydantic model may write a field under an alias that it does not read.
        if (by_name := encode_by_name(written)) == data:
            raise
        _check(value, by_name, read)
        return by_name
    return data


def _check(value: Any, data: bytes, read: Callable[[bytes], Any]) -> None:
    try:
        back = read(data)
    except msgspec.DecodeError as error:
        misfit = Refusal(f"does not fit its annotation: {error}")
        raise _lost_field(value, str(error)) or misfit from None
    compare(value, back)


def compare(sent: Any, back: Any, in_model: bool = False) -> None:
    """Raise `Refusal` at the first difference. Classes with no equality are compared by their fields."""
    if sent == back or _same_instant(sent, back):
        return None
    if models.is_secret(sent):
        raise Refusal(_SECRET)
    if isinstance(sent, set | frozenset) and isinstance(back, set | frozenset):
        return _compare_members(sent - back, back - sent, "member")
    if isinstance(sent, dict) and isinstance(back, dict):
        if sent.keys() == back.keys():
            return _compare_items(((key, sent[key], back[key]) for key in sent), in_model)
        _compare_members(sent.keys() - back.keys(), back.keys() - sent.keys(), "key")
        return _compare_items(zip(sent, sent.values(), back.values(), strict=True), in_model)
    for sequence in (list, tuple, deque):
        if isinstance(sent, sequence) and isinstance(back, sequence) and len(sent) == len(back):
            return _compare_items(zip(range(len(sent)), sent, back, strict=True), in_model)
    if type(sent) is type(back) and not isinstance(sent, Enum):
        left, right = fields_of(sent), fields_of(back)
        if left is not None and right is not None:
            return _compare_fields(sent, back, left, right, in_model)
    raise Refusal(_change(sent, back, in_model))


def _same_instant(sent: Any, back: Any) -> bool:
    """In an hour that the clocks repeat or skip, Python holds a zoned time unequal to any in another zone."""
    if not isinstance(sent, datetime) or (offset := sent.utcoffset()) is None:
        return False
    return bool(sent.replace(tzinfo=timezone(offset)) == back)


def _compare_items(items: Iterable[tuple[Any, Any, Any]], in_model: bool) -> None:
    for key, sent, back in items:
        try:
            compare(sent, back, in_model)
        except Refusal as refusal:
            raise refusal.under(key) from None


def _compare_members(sent: Iterable[Any], back: Iterable[Any], noun: str) -> None:
    """Pair off the members of a set, or the keys of a dict, that `==` could not."""
    unmatched = list(back)
    for member in sent:
        for index, candidate in enumerate(unmatched):
            with contextlib.suppress(Refusal):
                compare(member, candidate)
                del unmatched[index]
                break
        else:
            raise Refusal(
                f"has the {noun} {shown(member)}, which would come back changed or not at all; make its "
                "annotation exact"
            )
    if unmatched:
        raise Refusal(f"would come back with the extra {noun} {shown(unmatched[0])}")


def _compare_fields(
    sent: Any, back: Any, left: dict[str, Any], right: dict[str, Any], in_model: bool
) -> None:
    kind = type(sent)
    if not models.is_model(kind):
        return compare(left, right, in_model)
    for name, field in kind.model_fields.items():
        if field.exclude and name in left and left[name] != right.get(name):
            raise Refusal(_EXCLUDED).under(name)
    compare(left, right, in_model=True)
    if sent.__pydantic_private__ != back.__pydantic_private__:
        warnings.warn(
            f"dibs does not store the private attributes of {kind.__name__}, so they come back as the model "
            "first sets them; make them fields to keep them",
            stacklevel=2,
        )
    return None


def _change(sent: Any, back: Any, in_model: bool) -> str:
    """Describe how a value would change. Only numbers and times are quoted, since text may be a secret."""
    quoted = isinstance(sent, Number | datetime) and not models.is_secret(back)
    if type(sent) is not type(back):
        before, after = f"a {type(sent).__name__}", f"a {type(back).__name__}"
        before = f"{shown(sent)}, {before}" if quoted else before
        return f"is {before}, but would come back as {after}; pass the annotated type, or annotate this one"
    change = (
        f"is {shown(sent)}, but would come back as {shown(back)}" if quoted else "would come back changed"
    )
    if in_model:
        return f"{change}, because a validator, serializer or alias of its model alters it"
    if isinstance(sent, datetime):
        return f"{change}, because JSON keeps an offset only to the minute; convert it to UTC"
    return f"{change}, so JSON cannot hold it"


def _lost_field(value: Any, complaint: str) -> Refusal | None:
    """Find the field that pydantic left out, masked or could not write, if the error is about one."""
    for path, owner, item in _parts(value, (), None):
        field = type(owner).model_fields.get(path[-1]) if models.is_model(type(owner)) else None
        named = not path or str(path[-1]) in complaint
        if field is not None and field.exclude and field.is_required():
            refusal = Refusal(_EXCLUDED)
        elif models.is_secret(item) and named:
            refusal = Refusal(_SECRET)
        elif (
            isinstance(item, bytes) and "utf-8" in complaint and item.decode(errors="ignore").encode() != item
        ):
            refusal = Refusal(_BINARY)
        else:
            continue
        for key in reversed(path):
            refusal.under(key)
        return refusal
    return None


def _parts(value: Any, path: tuple[Any, ...], owner: Any) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    yield path, owner, value
    if isinstance(value, list | tuple | set | frozenset):
        items: Iterable[tuple[Any, Any]] = enumerate(value)
    else:
        items = (value if isinstance(value, dict) else fields_of(value) or {}).items()
    for key, item in items:
        yield from _parts(item, (*path, key), value)
