"""Values as the pages show them."""

from __future__ import annotations

import json
import re
from datetime import datetime
from typing import Any

from markupsafe import Markup

from dibs import Status

# These are control characters, and the marks that would reverse the text around them.
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT_NAME = 20
_LABELS: dict[str, str] = {Status.RETRY_SCHEDULED: "retrying", Status.DEAD_LETTER: "dead letter"}


def visible(value: Any) -> Any:
    """Spell out invisible characters. Every value in a page passes through here before it is escaped."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], value.replace("\r\n", "\n"))
    return "" if value is None else value


def label(status: str) -> str:
    return _LABELS.get(status) or status.replace("_", " ")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.{1 if value >= 1 else 2}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def span(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    for size, unit in ((86_400, "days"), (3_600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1_000:.0f} ms"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def exact(value: float) -> str:
    """Return a number that someone has set, which unlike a measurement must not be rounded."""
    return f"{value:,.15g}"


def period(seconds: float) -> str:
    """Return a duration that someone has set, in the largest unit that divides it."""
    for size, unit in ((86_400, "day" if seconds == 86_400 else "days"), (3_600, "h"), (60, "min")):
        if seconds >= size and seconds % size == 0:
            return f"{exact(seconds / size)} {unit}"
    return f"{exact(seconds)} s"


def relative(at: datetime, now: datetime) -> str:
    ahead = (at - now).total_seconds()
    if abs(ahead) < 1:
        return "now"
    length = f"{abs(ahead):.0f} s" if abs(ahead) < 10 else span(abs(ahead))
    return f"in {length}" if ahead > 0 else f"{length} ago"


def clip(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}\N{HORIZONTAL ELLIPSIS}"


def clip_middle(text: str, longest: int) -> str:
    """Shorten a name. Dotted names differ at their ends, so most of what is kept is the end."""
    head = longest // 5
    return (
        text if len(text) <= longest else f"{text[:head]}\N{HORIZONTAL ELLIPSIS}{text[head + 1 - longest :]}"
    )


def breakable(name: str) -> Markup:
    """Return a name as HTML that wraps after its dots and slashes, if it is long enough to need that."""
    parts = re.split("(?<=[./])", name) if len(name) > _SHORT_NAME else [name]
    return Markup("<wbr>").join(map(visible, parts))


def editable(value: Any) -> str:
    """Return a value's whole JSON. Invisible characters get JSON's escapes, so it parses back the same."""
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def readable(value: Any, longest: int | None = None) -> str:
    """Return a string as the text that it is, and any other value as indented JSON."""
    if longest is None:
        return value if isinstance(value, str) else editable(value)
    return clip(value, longest) if isinstance(value, str) else as_json(value, longest, 2)


def as_json(value: Any, longest: int, indent: int | None = None) -> str:
    """Return the start of a value's JSON. Encoding stops there, so a large value costs little."""
    text = ""
    for part in json.JSONEncoder(ensure_ascii=False, indent=indent).iterencode(value):
        text += part
        if len(text) > longest:
            break
    return clip(text, longest)
