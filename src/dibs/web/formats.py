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


def relative(at: datetime, now: datetime) -> str:
    ahead = (at - now).total_seconds()
    if abs(ahead) < 1:
        return "now"
    length = f"{abs(ahead):.0f} s" if abs(ahead) < 10 else span(abs(ahead))
    return f"in {length}" if ahead > 0 else f"{length} ago"


def clip(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}\N{HORIZONTAL ELLIPSIS}"


def as_json(value: Any, longest: int, indent: int | None = None) -> str:
    """Return the start of a value's JSON. Encoding stops there, so a large value costs little."""
    text = ""
    for part in json.JSONEncoder(ensure_ascii=False, indent=indent).iterencode(value):
        text += part
        if len(text) > longest:
            break
    return clip(text, longest)
