"""`Shape`: the values of one annotation, to JSON and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, get_origin

import msgspec

from dibs.core.codec import forms, models, typeinfo, values
from dibs.core.codec.markers import MEMBER_IN_JSON, untagged
from dibs.core.codec.roundtrip import checked_json
from dibs.core.codec.values import MAX_DEPTH, HasOutput, Oversize, Refusal, check_storable, encode
from dibs.errors import InvalidTask, TooLarge, printable

MAX_SIZE = 1_048_576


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
    """Encodes and decodes the values of one annotation.

    The constructor raises `TypeError` or `NameError` if the annotation has no JSON form.
    """

    def __init__(self, annotation: Any = Any) -> None:
        form, parts = forms.form_of(annotation), list(typeinfo.walk(annotation))
        self.annotation = form.for_schema  # msgspec can always describe this one in a JSON schema.
        self._decoded_type = form.for_decoder
        self._typed = annotation not in (Any, object)
        self._tag = form.tag if any(map(forms.is_ambiguous, parts)) else None
        # This is faster than `decode`, for JSON that is known to have no tags but this shape's own.
        self.decode_own: Callable[[bytes | msgspec.Raw], Any] = form.decode if self._typed else values.decode
        metadata = [item for part in parts if get_origin(part) is Annotated for item in part.__metadata__]
        self.ignored_serializers = models.serializers(metadata)

    def decode(self, data: bytes) -> Any:
        """Decode JSON that may have been written under another annotation, as a parent's result is."""
        if self._tag is None and data.find(MEMBER_IN_JSON) >= 0:  # For bytes, `in` takes twice as long.
            data = encode(untagged(values.decode(data)))
        return self.decode_own(data)

    def is_plain(self, value: Any, limit: int) -> bool:
        """Whether the value is a small scalar that surely comes back equal, and so needs no checks."""
        kind = type(value)
        if self._typed and kind is not self._decoded_type:
            return False
        if kind is str:
            return 6 * len(value) + 2 <= limit and bool(value.isascii())
        if kind is float:
            return limit > 30 and math.isfinite(value)
        return limit > 30 and (value is None or kind is bool or (kind is int and value.bit_length() < 64))

    def encode(self, value: Any, what: str, limit: int, outputs: list[str] | None = None) -> bytes:
        """Return the value's JSON, and add the ids of any placeholders in it to `outputs`.

        Raises `InvalidTask` or `TooLarge`, with `what` as the subject of the message.
        """
        if type(value) is not dict and self.is_plain(value, limit):
            return encode(value)
        try:
            data = self._write(value, limit, outputs)
        except Refusal as refusal:
            raise InvalidTask(printable(f"{what}{refusal.path} {refusal.cause}")) from None
        except Oversize:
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

    def _write(self, value: Any, limit: int, outputs: list[str] | None) -> bytes:
        check_storable(value, limit, 0, self._typed)
        written = self._tag(value) if self._tag else value
        try:
            return checked_json(value, written, self.decode_own, limit) if self._typed else encode(written)
        except HasOutput:
            return values.encode_with_outputs(written, outputs)


class LenientShape(Shape):
    """A shape for results, which stores a value that would not come back equal in its JSON form."""

    _takes_objects = True

    def decode(self, data: bytes) -> Any:
        try:
            return super().decode(data)
        except msgspec.ValidationError:
            return values.decode(data)

    def _write(self, value: Any, limit: int, outputs: list[str] | None) -> bytes:
        try:
            return super()._write(value, limit, outputs)
        except (Refusal, TypeError):
            check_storable(value, limit, 0, typed=True)  # This refuses a huge value before it is copied.
        value = values.json_form(value, self._takes_objects)
        check_storable(value, limit, 0, typed=True)
        try:
            return encode(value)
        except HasOutput:
            return values.encode_with_outputs(value, outputs)


class _StepShape(LenientShape):
    """The handler uses a step's value at once, and would fail on a dict where it expects attributes."""

    _takes_objects = False


PLAIN = Shape()
JSON_FORM = LenientShape()
UNANNOTATED_STEP = _StepShape()


def encode_sent(value: Any, what: str, limit: int) -> bytes:
    """Encode a signal, a message or a chunk, for a receiver that states the type itself.

    An object with fields is checked against its own class, which refuses one that would lose a secret.
    """
    if PLAIN.is_plain(value, limit):
        return encode(value)
    shape = JSON_FORM if values.fields_of(value) is None else _shape_of_class(value.__class__)
    return shape.encode(value, what, limit)


@functools.lru_cache(maxsize=1_000)
def _shape_of_class(kind: Any) -> Shape:
    try:
        return Shape(kind)
    except (TypeError, NameError):  # Its annotations cannot be read here, though its values may have JSON.
        return JSON_FORM
