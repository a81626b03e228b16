"""Celery's values and ids, in the forms that a dibs task can hold."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import re
from typing import Any

import msgspec
from celery.exceptions import ImproperlyConfigured
from kombu import serialization
from kombu.utils import json

_PICKLE = "application/x-python-serialize"
_UUID = re.compile(r"[0-9a-f]{8}(-?)[0-9a-f]{4}\1[0-9a-f]{4}\1[0-9a-f]{4}\1[0-9a-f]{12}")


def dibs_id(celery_id: object) -> str:
    """Return the id of the first dibs task with this Celery id. A UUID only loses its hyphens."""
    text = str(celery_id)
    if _UUID.fullmatch(text):
        return text.replace("-", "")
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def refuse_pickle(setting: str, serializer: str | None) -> None:
    """Raise `ImproperlyConfigured` if this serializer is pickle, under whatever name."""
    if serializer == "pickle" or serialization.registry.name_to_type.get(serializer) == _PICKLE:
        raise ImproperlyConfigured(
            f"{setting}: dibs does not use pickle, which would let anyone who can write to the store run "
            "code in your workers. Use 'json', which also carries datetime, Decimal, UUID and bytes. Pass a "
            "model's id in place of the model, or teach JSON a class with kombu.utils.json.register_type"
        )


def pack(value: dict[str, Any] | list[Any], serializer: str = "json") -> Any:
    """Return the value as plain JSON if it can be, so that people can read it, and otherwise as a string.

    Raises kombu's `EncodeError` if the serializer refuses it.
    """
    refuse_pickle("serializer", serializer)
    content_type, encoding, data = serialization.dumps(value, serializer)
    # A key that starts with "$" could pass for one of dibs's markers, and plain JSON has no NaN.
    if serializer == "json" and '"$' not in data:
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(data)
    if isinstance(data, bytes):
        return f"{content_type};{encoding};base64;{base64.b64encode(data).decode()}"
    return f"{content_type};{encoding};text;{data}"


def unpack(packed: Any, accept: set[str] | None = None) -> Any:
    """Undo `pack`. Raises kombu's `ContentDisallowed` unless it is JSON or has an accepted content type."""
    if not isinstance(packed, str):
        data = msgspec.json.encode(packed)
        return json.loads(data) if b'"__type__"' in data else msgspec.json.decode(data)
    content_type, encoding, form, text = packed.split(";", 3)
    allowed = {"application/json", *(accept or ())} - {_PICKLE}
    body = base64.b64decode(text) if form == "base64" else text
    return serialization.loads(body, content_type, encoding, accept=allowed)
