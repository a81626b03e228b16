"""From a file's bytes to its text."""

from __future__ import annotations

import codecs
import contextlib
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from dibs import InvalidTask
from dibs.checks import shown
from dibs.cli.rows.reading import Notes, Unreadable

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; unpack it, as in: gunzip -c FILE | dibs enqueue NAME --from -",
    b"PAR1\x15": "Parquet; export it as CSV or JSON Lines",
    b"%PDF-": "a PDF; export the table as CSV",
    b"SQLite format 3\0": "a SQLite database; export the table as CSV",
}
_STRAY = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")
# Western words have few accented letters in a row; other scripts, read as Windows-1252, have little else.
_NOT_WESTERN = re.compile(
    "[^\0-\x7f\xa0‘’“”„–—…€]{3}|[\udc80-\udcff]|[ƒ‚†‡ˆ‰‹›˜][^\0-@]|[a-z][ŒŠŽŸ]"  # noqa: RUF001
)
_CHOOSE = "save it as UTF-8, or give --encoding, such as cp1252, cp1251 or shift_jis"


@contextlib.contextmanager
def private_copy(path: str) -> Iterator[IO[bytes]]:
    """The file is read more than once, so it must not change meanwhile, and a pipe must be kept."""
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
        declared = encoding or _evident_encoding(head)
        self._encoding = declared or "utf-8"
        try:
            stray = self._find(_STRAY)
        except UnicodeError as error:
            raise InvalidTask(f"it is not whole, valid {self._encoding} ({error}); {_CHOOSE}") from None
        if stray is None:
            return
        line, word = stray
        if declared:
            raise Unreadable(line, f"it is not valid {declared}; {_CHOOSE}")
        valid = self._find(_DECODED)
        self._encoding = "cp1252"
        if foreign := self._find(_NOT_WESTERN) if not valid else None:
            raise Unreadable(foreign[0], f"it is neither UTF-8 nor Western text; {_CHOOSE}")
        if valid:
            raise Unreadable(line, f"it is not UTF-8, though part of line {valid[0]} could be; {_CHOOSE}")
        word = word.encode(errors="surrogateescape").decode("cp1252")
        notes.add(
            "encoding",
            f"it is not UTF-8, so it is read as Windows-1252, with {shown(word)} on line {line}; if that is "
            "wrong, give --encoding",
        )

    @property
    def position(self) -> int:
        return self._file.tell()

    @contextlib.contextmanager
    def text(self) -> Iterator[IO[str]]:
        """From the start, with every kind of line end as a newline."""
        self._file.seek(0)
        reader = io.TextIOWrapper(self._file, self._encoding, "surrogateescape")
        try:
            yield reader
        finally:
            if not self._file.closed:
                reader.detach()

    def _find(self, pattern: re.Pattern[str]) -> tuple[int, str] | None:
        """The line of the first match, and the word around it."""
        line = 1
        with self.text() as text:
            while chunk := text.read(1 << 20):
                if not chunk.isascii() and (found := pattern.search(chunk)):
                    at = found.start()
                    before = re.split(r"\W", chunk[max(at - 20, 0) : at])[-1]
                    after = re.split(r'[\s,;"|]', chunk[at : at + 20])[0]
                    return line + chunk.count("\n", 0, at), before + after
                line += chunk.count("\n")
        return None


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each separator, digit and Latin letter.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 10, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
