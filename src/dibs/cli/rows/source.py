"""A file of rows, checked to be text."""

from __future__ import annotations

import contextlib
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from dibs import InvalidTask
from dibs.cli.decoding import UNDECODED, encoding_of, opened
from dibs.cli.rows.common import Notes, Unreadable
from dibs.errors import shown

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; unpack it, as in: gunzip -c FILE | dibs enqueue NAME --from -",
    b"PAR1\x15": "Parquet; export it as CSV or JSON Lines",
    b"%PDF-": "a PDF; export the table as CSV",
    b"SQLite format 3\0": "a SQLite database; export the table as CSV",
}
_NOT_ASCII = re.compile("[^\0-\x7f]")
# Any bytes pass for Windows-1252, so text that was read as that is refused if it shows signs of garbling:
# a UTF-8 character, or more accented letters and symbols in a row than Western words have.
_UTF8_CHARACTER = re.compile("[^\0-\x7f\udc80-\udcff]")
_GARBLED = re.compile(
    "[^\0-\x7f\xa0‘’“”„–—…€]{3}|[\udc80-\udcff]|[ƒ‚†‡ˆ‰‹›˜][^\0-@]|[a-z][ŒŠŽŸ]"  # noqa: RUF001
)
_ENCODING_ADVICE = "save it as UTF-8, or give --encoding, such as cp1252, cp1251 or shift_jis"


@contextlib.contextmanager
def private_copy(path: str) -> Iterator[IO[bytes]]:
    """Copy the input, since it is read more than once: a file might change, and a pipe cannot rewind."""
    with tempfile.TemporaryFile() as copy:
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
                shutil.copyfileobj(file, copy)
        except OSError as error:
            raise InvalidTask(f"it cannot be read: {error.strerror}") from None
        yield copy


class Source:
    def __init__(self, file: IO[bytes], encoding: str | None, notes: Notes) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        head = file.read(4096)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InvalidTask(f"it is {what}")
        chosen = encoding or encoding_of(file)
        if chosen is None:
            line, _ = self._find(_NOT_ASCII, "ascii") or (1, "")
            raise Unreadable(
                line, f"it is neither UTF-8 nor Western text, and not whole, valid utf-16; {_ENCODING_ADVICE}"
            )
        self._encoding = chosen
        name = encoding or chosen.replace("_", "-")
        if not encoding and chosen in ("utf_8", "cp1252"):
            self._refuse_garbled()
        try:
            if damage := self._find(UNDECODED, chosen):
                raise Unreadable(damage[0], f"it is not valid {name}; {_ENCODING_ADVICE}")
        except UnicodeError as error:
            raise InvalidTask(f"it is not whole, valid {name} ({error}); {_ENCODING_ADVICE}") from None
        if not encoding and chosen == "cp1252" and (example := self._find(_NOT_ASCII, chosen)):
            notes.add(
                "encoding",
                f"it is not UTF-8, so it is read as Windows-1252, with {shown(example[1])} on line "
                f"{example[0]}; if that is wrong, give --encoding",
            )

    @property
    def position(self) -> int:
        return self._file.tell()

    def text(self) -> contextlib.AbstractContextManager[IO[str]]:
        return opened(self._file, self._encoding)

    def _refuse_garbled(self) -> None:
        damage = self._find(UNDECODED, "utf_8")
        if damage and (valid := self._find(_UTF8_CHARACTER, "utf_8")):
            raise Unreadable(
                damage[0], f"it is not UTF-8, though part of line {valid[0]} could be; {_ENCODING_ADVICE}"
            )
        if damage and (garbled := self._find(_GARBLED, "cp1252")):
            raise Unreadable(garbled[0], f"it is neither UTF-8 nor Western text; {_ENCODING_ADVICE}")

    def _find(self, pattern: re.Pattern[str], encoding: str) -> tuple[int, str] | None:
        """Return the line of the first match, and the word around it."""
        line = 1
        with opened(self._file, encoding) as text:
            while chunk := text.read(1 << 20):
                if not chunk.isascii() and (found := pattern.search(chunk)):
                    at = found.start()
                    before = re.split(r"\W", chunk[max(at - 20, 0) : at])[-1]
                    after = re.split(r'[\s,;"|]', chunk[at : at + 20])[0]
                    return line + chunk.count("\n", 0, at), before + after
                line += chunk.count("\n")
        return None
