"""Reading what a request carries, up to a limit."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request

from dibs import Client, InvalidTask, TooLarge
from dibs.client import admin
from dibs.errors import printable, shown
from dibs.web.errors import HttpError

S = TypeVar("S", bound=msgspec.Struct)

# A client that is still sending misses the answer, so this much more is read and dropped.
_DRAIN = 32 << 20


def body_limit(client: Client) -> int:
    """Return a size that fits the largest value with every non-ASCII letter escaped, and the options."""
    limits = admin.size_limits(client)
    return 3 * max(limits.payload, limits.result) + (1 << 20)


async def read(request: Request, limit: int) -> bytes:
    too_large = TooLarge(
        f"the body is over the limit of {limit:,} bytes: store the data elsewhere and pass its address"
    )
    declared = request.headers.get("content-length", "")
    waits = request.headers.get("expect", "").lower() == "100-continue"
    if declared.isdecimal() and float(declared) > (limit if waits else limit + _DRAIN):
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= limit:
            chunks.append(chunk)
        elif size > limit + _DRAIN:
            break
    if size > limit:
        raise too_large
    return b"".join(chunks)


def parse(data: bytes, kind: type[S]) -> S:
    """Decode JSON whatever the Content-Type is, since `curl -d` calls everything a form."""
    try:
        return msgspec.json.decode(data.removeprefix(BOM_UTF8).strip() or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise _invalid(error, kind) from None
    except RecursionError:
        raise InvalidTask(f"the body is nested deeper than the limit of {admin.MAX_DEPTH}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(400, "BadRequest", f"the body must be a JSON object in UTF-8: {error}") from None


def query(request: Request, kind: type[S]) -> S:
    given: dict[str, str | int] = {}
    flags = {field.name for field in msgspec.structs.fields(kind) if isinstance(field.default, bool)}
    whole = {field.name for field in msgspec.structs.fields(kind) if isinstance(field.default, int)}
    for name, text in request.query_params.multi_items():
        if name in given:
            raise InvalidTask(f"{shown(name)} is given twice; a filter takes one value")
        # Integers are converted here, since lax conversion would read a name such as "null" as no filter.
        given[name] = int(text) if name in whole and re.fullmatch("-?[0-9]{1,18}", text) else text
        if name in flags:
            given[name] = {"true": True, "false": False}.get(text, text)
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise _invalid(error, kind) from None


def form(data: bytes) -> dict[str, str]:
    return dict(parse_qsl(data.decode(errors="replace")))


def _invalid(error: msgspec.ValidationError, kind: type[msgspec.Struct]) -> InvalidTask:
    cause, at, field = printable(str(error), 400).rpartition(" - at `$.")
    if at:
        return InvalidTask(f"{field.rstrip('`')}: {cause}")
    return InvalidTask(f"{field}; the fields are {', '.join(kind.__struct_fields__)}")
