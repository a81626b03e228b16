"""The types that all stages of reading a file share."""

from __future__ import annotations

from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import Struct

from dibs import InvalidTask

# These are the names that `--type` takes.
TYPES: dict[str, type] = {
    **{kind.__name__.lower(): kind for kind in (str, int, float, Decimal, bool, date, datetime, time)},
    "json": list,
}


class FileOptions(Struct, frozen=True):
    """The command's options that say how to read a file, where its content does not."""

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
    """A row is too long. It is refused before it has been read whole, so that memory stays small."""

    def __init__(self, line: int, limit: int) -> None:
        super().__init__(
            line,
            f"this row runs on for over {limit:,} characters, far more than a payload can hold. Look for a "
            "quote that is never closed or for missing line ends; keep large values in files, and pass paths",
        )


class Notes:
    """Warnings about what was inferred from the file. Only the first on each subject is kept."""

    def __init__(self) -> None:
        self.by_subject: dict[str, str] = {}

    def add(self, subject: str, sentence: str) -> None:
        self.by_subject.setdefault(subject, sentence)
