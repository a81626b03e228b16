"""What the parts of a file's reading share: the user's hints, a row, and a refusal."""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec import Struct

from dibs import InvalidTask


class Hints(Struct, frozen=True):
    """The options that settle what a file leaves open."""

    key_fields: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()
    skips: tuple[str, ...] = ()
    types: tuple[tuple[str, str], ...] = ()
    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    decimal: str | None = None
    dates: str | None = None
    verbatim: bool = False


class Row(NamedTuple):
    line: int
    values: dict[str, Any]


class Unreadable(InvalidTask):
    """The file cannot be read past this line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class TooLong(Unreadable):
    """A row is refused before it is read whole, so that memory stays small."""

    def __init__(self, line: int, limit: int) -> None:
        super().__init__(
            line,
            f"this row runs on for over {limit:,} characters, far more than a payload can hold. Look for a "
            "quote that is never closed or for missing line ends; keep large values in files, and pass paths",
        )


class Notes:
    """What was decided for the user, to be told once for each subject."""

    def __init__(self) -> None:
        self.said: dict[str, str] = {}

    def add(self, subject: str, sentence: str) -> None:
        self.said.setdefault(subject, sentence)
