"""Rows from JSON Lines or a JSON array, of any size."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from dibs.cli.rows.common import Row, TooLong, Unreadable
from dibs.cli.shared import finite, without_duplicates
from dibs.errors import shown

# Between rows there may be spaces, byte-order marks, comment lines and Markdown code fences.
_FILLER = re.compile(r"(?:[\s\ufeff\x1a]+|(?://|```)[^\n]*)*+")
_CHUNK = 1 << 16
# An error this close to the buffer's end may only mean that a chunk ended inside `false` or an escape.
_NEAR_THE_END = 16


class ExactFloat(float):
    """A number that remembers its digits, which a Decimal argument must not lose."""

    digits: str


def _exact_float(digits: str) -> ExactFloat:
    number = ExactFloat(finite(digits))
    number.digits = digits
    return number


DECODER = json.JSONDecoder(
    parse_constant=finite, parse_float=_exact_float, object_pairs_hook=without_duplicates
)


def looks_like_json(head: str) -> bool:
    rest = _FILLER.sub("", head, count=1)
    # A table's first cell may begin with a bracket too: [Report], or [id],[name].
    return bool(re.match(r'\{\s*(["\'}]|\w+\s*:|//|$)|\[\s*([\[\]{"]|//|$|[\d.-]+\s*[,\]])', rest))


class _Scanner:
    """Feeds `json` one value at a time, since neither it nor msgspec can stream an array."""

    def __init__(self, text: IO[str], limit: int) -> None:
        self._text = text
        self._limit = limit
        self._buffer = ""
        self._at = 0
        self.line = 1

    def _more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > self._limit:
            raise TooLong(self.line, self._limit)
        chunk = self._text.read(max(_CHUNK, min(held, self._limit - held)))
        self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return bool(chunk)

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """Skip filler, and return the next character, or an empty string at the end."""
        ended = False
        while True:
            filler = _FILLER.match(self._buffer, self._at)
            assert filler
            if ended or filler.end() + _NEAR_THE_END < len(self._buffer):
                self._move(filler.end())
                return self._buffer[self._at : self._at + 1]
            ended = not self._more()

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + _NEAR_THE_END > len(self._buffer) or error.msg.startswith("Unterminated")
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                near = self._buffer[error.pos : error.pos + 20]
                if cut and self._more():
                    continue
                place = f"at {shown(near)}" if near.strip() else "where the file ends"
                raise Unreadable(
                    line if near.strip() else self.line,
                    f"not JSON {place}: {error.msg.removesuffix(' at')}. JSON has double quotes, and "
                    "no comma before a closing bracket",
                ) from None
            except RecursionError:
                raise Unreadable(self.line, "it is nested too deeply") from None
            except ValueError as error:
                raise Unreadable(self.line, str(error)) from None
            self._move(end)
            return value


def rows(text: IO[str], limit: int) -> Iterator[Row]:
    """Yield the rows, and refuse one of more than about `limit` characters."""
    scanner = _Scanner(text, limit)
    in_array = scanner.take("[")
    while scanner.peek():
        if in_array and scanner.take("]"):
            if scanner.peek():
                raise Unreadable(scanner.line, "there is more after the array's end; give one array")
            return
        line, value = scanner.line, scanner.value()
        if not isinstance(value, dict):
            raise Unreadable(
                line, f'a row must be an object of arguments, such as {{"order": 7}}, not {shown(value)}'
            )
        yield Row(line, value)
        scanner.take(",")
    if in_array:
        raise Unreadable(scanner.line, "the array has no closing ]; the file may have been cut short")
