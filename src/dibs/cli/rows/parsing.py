"""Numbers, dates and truth values as people write them. Each function gives every possible reading."""

from __future__ import annotations

import contextlib
import functools
import re
import unicodedata
from datetime import date, datetime, time

POINT, COMMA = "point", "comma"
DAY_FIRST, MONTH_FIRST = "dmy", "mdy"

BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


def _number(mark: str, group: str) -> re.Pattern[str]:
    # Digits are grouped in threes, or in the Indian way: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?P<g>[{group} '’])(?:(?:\d{{3}}(?P=g))*|(?:\d\d(?P=g))+)\d{{3}}"  # noqa: RUF001
    return re.compile(
        rf"(?P<sign>[-+]?)(?=[{mark}]?\d)(?P<whole>\d*|{grouped})(?:[{mark}](?P<part>\d+))?"
        r"(?P<power>[eE][-+]?\d{1,3})?",
        re.ASCII,
    )


_LONGEST_NUMBER = 400
_NUMBERS = {POINT: _number(".", ","), COMMA: _number(",", ".")}
# These are spelt out because the names in `calendar` follow the locale.
_MONTHS = "january february march april may june july august september october november december"
_CLOCK = r"(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d{1,9})?)?) ?([ap]m)? ?(z|utc|[-+]\d\d(?::?\d\d)?)?"


def numbers(text: str) -> dict[str, str]:
    """For each decimal mark under which the text is a number, return that number as Python writes it."""
    if len(text) > _LONGEST_NUMBER:
        return {}
    if text.isascii() and text.isdigit():
        return {POINT: text, COMMA: text}
    if not text.isascii():
        # Only digits, signs and spaces are normalised, since NFKC on the whole would turn 10² into 102.
        text = "".join(_plain_digit(char) for char in text)
    found = {}
    for mark, pattern in _NUMBERS.items():
        # Nobody groups digits before an exponent, so the point of 1.001E+03 is a decimal one.
        if (match := pattern.fullmatch(text)) and not (match["g"] and match["power"]):
            whole = (match["whole"].replace(match["g"], "") if match["g"] else match["whole"]) or "0"
            part = f".{match['part']}" if match["part"] else ""
            found[mark] = f"{match['sign'].strip('+')}{whole}{part}{match['power'] or ''}"
    return found


def _plain_digit(char: str) -> str:
    if char.isdecimal():
        return str(int(char))
    if char == "\N{MINUS SIGN}":
        return "-"
    return unicodedata.normalize("NFKC", char) if char.isspace() or "\uff0b" <= char <= "\uff0e" else char


@functools.lru_cache(4096)  # Most files repeat a few dates.
def dates(text: str) -> dict[str, str]:
    """For each order under which the text is a date, with or without a time, return its ISO 8601 form."""
    text, clock = " ".join(text.lower().split()), ""
    if timed := re.fullmatch(rf"(.+?)(?:t|,? )({_CLOCK})", text):
        text, clock = timed[1], f"T{clock_time(timed[2])}"
    orders: dict[str, tuple[str, str, str]] = {}
    if parts := re.fullmatch(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)", text):
        orders = dict.fromkeys((DAY_FIRST, MONTH_FIRST), (parts[1], parts[3], parts[4]))
    elif parts := re.fullmatch(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})", text):
        orders = {DAY_FIRST: (parts[4], parts[3], parts[1]), MONTH_FIRST: (parts[4], parts[1], parts[3])}
    elif parts := (
        re.fullmatch(r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[ -](?P<m>[a-z]{3,})[.,]?[ -](?P<y>\d{4})", text)
        or re.fullmatch(r"(?P<m>[a-z]{3,})\.? (?P<d>\d\d?)(?:st|nd|rd|th)?,? (?P<y>\d{4})", text)
    ):
        month = next((at for at, name in enumerate(_MONTHS.split(), 1) if name.startswith(parts["m"])), 0)
        orders = dict.fromkeys((DAY_FIRST, MONTH_FIRST), (parts["y"], str(month), parts["d"]))
    found = {}
    for order, fields in orders.items():
        with contextlib.suppress(ValueError):
            day = date(*map(int, fields)).isoformat()
            found[order] = datetime.fromisoformat(day + clock).isoformat() if clock else day
    return found


def clock_time(text: str) -> str | None:
    match = re.fullmatch(_CLOCK, " ".join(text.lower().split()))
    if not match or (match[3] and not 1 <= int(match[1]) <= 12):
        return None
    hour = int(match[1]) % 12 + 12 * (match[3] == "pm") if match[3] else int(match[1])
    zone = "Z" if match[4] in ("z", "utc") else match[4] or ""
    try:
        return time.fromisoformat(f"{hour:02}{match[2]}{zone}").isoformat()
    except ValueError:
        return None
