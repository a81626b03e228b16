"""Rows from CSV: finding the separator and the header."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from dibs import InvalidTask
from dibs.cli.rows.common import FileOptions, Notes, Row, TooLong, Unreadable
from dibs.errors import shown

UNNAMED = "#"
_SEPARATORS = ",;\t|"
_SAMPLE = 200
_PADDING = " \t\n\xa0\u2007\u202f\u3000\ufeff\0\x1a"
_NUMERIC_CELL = re.compile(r"[-+]?\d[\d\s.,:/-]*(?:[eE][-+]?\d+)?")
_VALUE = re.compile(rf"{_NUMERIC_CELL.pattern}|\S+@\S+\.\w+|\w+://\S+|\d{{4}}-\d\d-\d\dT.*")
_HEADER_FIX = "give --header-line with the line of the column names"


def folded(name: str) -> str:
    """Return a form of the name that is the same for `Order ID`, `order_id` and `orderId`."""
    return re.sub(r"[\s_.\ufeff-]+", "", unicodedata.normalize("NFKC", name).casefold())


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def could_be_names(self) -> bool:
        return not any(map(_VALUE.fullmatch, self.cells))


def _lines(text: IO[str], limit: int) -> Iterator[str]:
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) > limit:
            raise TooLong(number, limit)
        yield line


def _records(
    lines: Iterable[str], separator: str, first: int, limit: int, trim: bool = True
) -> Iterator[_Record]:
    """Yield the records that are not blank, from line `first` on. Each may have `limit` characters."""
    line, size = first, 0

    def counted() -> Iterator[str]:
        # Quotes can make one record of many lines, and csv limits only the size of a cell.
        nonlocal size
        for text in islice(lines, first - 1, None):
            size += len(text)
            if size > limit:
                raise TooLong(line, limit)
            yield text.removeprefix("\ufeff")

    csv.field_size_limit(max(limit, csv.field_size_limit()))
    reader = csv.reader(counted(), delimiter=separator, skipinitialspace=trim, strict=True)
    try:
        for cells in reader:
            trimmed = [cell.strip(_PADDING) for cell in cells]
            if any(trimmed) and not (len(cells) == 1 and re.fullmatch(r"```\w*", trimmed[0])):
                yield _Record(line, trimmed if trim else cells)
            line, size = first + reader.line_num, 0
    except csv.Error as error:
        cause = "is never closed" if "end of data" in str(error) else "has more after its closing quote"
        raise Unreadable(
            line, f'a quoted cell {cause}; put the whole cell in quotes, and write a quote inside it as ""'
        ) from None


def _head(text: IO[str], first: int, limit: int) -> list[str]:
    """Return the lines in which to look for the header. There are fewer if they are long."""
    lines, size = [], 0
    for number, line in enumerate(islice(_lines(text, limit), first + _SAMPLE), 1):
        lines.append("\n" if 1 < number < first else line)
        size += len(lines[-1])
        if size > limit and number > first:
            break
    return lines


def _sample(lines: list[str], separator: str, first: int, limit: int) -> list[_Record]:
    found: list[_Record] = []
    while True:
        try:
            found += _records(lines, separator, first, limit)
        except Unreadable:
            # A title may hold quotes of any kind. In the table itself, they are refused when it is read.
            first = max(first, found[-1].line if found else 0) + 1
        else:
            return found


def _shape(sample: list[_Record]) -> tuple[int, int]:
    """Return how many records have the commonest width, and that width."""
    widths = Counter(len(record.cells) for record in sample)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


class CsvTable:
    """A CSV file's separator and header. `csv.Sniffer` would guess, where this refuses what is ambiguous.

    `expected` are the folded names that the header is likely to hold. `limit` is a row's most characters.
    """

    def __init__(
        self, text: IO[str], expected: Collection[str], flags: FileOptions, notes: Notes, limit: int
    ) -> None:
        self._expected, self._flags, self._notes, self._limit = expected, flags, notes, limit
        first = flags.header_line or 1
        lines = _head(text, first, limit)
        separator = flags.separator
        if told := re.fullmatch(r'\ufeff?"?sep=([^"\n])"?[,;\s]*', lines[0] if lines else "", re.IGNORECASE):
            separator, first = separator or told[1], max(first, 2)
        samples = {each: _sample(lines, each, first, limit) for each in separator or _SEPARATORS}
        self.separator = separator or self._choose_separator(samples)
        sample = samples[self.separator]
        if not sample:
            list(_records(lines, self.separator, first, limit))
            raise InvalidTask(f"it has no header on line {first} or below, and no rows")
        header = sample[0] if flags.header_line else self._find_header(sample)
        if header is not sample[0]:
            notes.add(
                "title",
                f"the header is on line {header.line}; {shown(' '.join(sample[0].filled))} and all else "
                "above it is left out",
            )
        self.line = header.line
        cells = header.cells[: max(at for at, cell in enumerate(header.cells) if cell) + 1]
        self.names = [cell or f"{UNNAMED}{at}" for at, cell in enumerate(cells, 1)]
        if duplicates := [name for name, count in Counter(self.names).items() if count > 1]:
            raise Unreadable(self.line, f"two columns are named {shown(duplicates[0])}; rename one")

    def _known(self, record: _Record) -> int:
        return len({folded(cell) for cell in record.filled}.intersection(self._expected))

    def _choose_separator(self, samples: dict[str, list[_Record]]) -> str:
        def score(separator: str) -> tuple[int, int, int]:
            sample = samples[separator]
            count, width = _shape(sample)
            header = max(sample, key=self._known, default=_Record(0, []))
            known = self._known(header)
            splits = width > 1 and not (known and len(header.cells) == 1)
            return known, count * splits, width * splits

        scores = {separator: score(separator) for separator in samples}
        best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
        if scores[best] == scores[second] and scores[best][1]:
            raise Unreadable(
                samples[best][0].line,
                f"both {best!r} and {second!r} could separate the cells; give --separator",
            )
        return best

    def _find_header(self, sample: list[_Record]) -> _Record:
        named = max(sample, key=self._known)
        at, known = sample.index(named), self._known(named)
        # A row in the midst of the table may happen to hold an argument's name as a value.
        amid = (
            at and sample[at - 1].line + 1 == named.line and len(sample[at - 1].filled) >= len(named.filled)
        )
        if known and not (amid and known < len(named.filled)):
            self._check_below(named, sample[at + 1 :], typed=True)
            return named
        width = max(len(record.filled) for record in sample if len(record.cells) == _shape(sample)[1])
        at = next(at for at, record in enumerate(sample) if 2 * len(record.filled) > width)
        header = sample[at]
        # Details of an export, such as `Source,CRM`, are narrower than the table and set apart from it.
        for above, below in zip(sample[at:], sample[at + 1 : at + 12], strict=False):
            if len(above.filled) >= width:
                break
            if below.line > above.line + 1 and len(below.filled) == width and below.could_be_names:
                header, at = below, sample.index(below)
                break
        if not header.could_be_names:
            value = next(filter(_VALUE.fullmatch, header.cells))
            raise Unreadable(
                header.line,
                f"{shown(value)} is a value, where column names are expected; add a header, or {_HEADER_FIX}",
            )
        above = sample[at - 1]
        if at and above.line + 1 == header.line and all(re.fullmatch("[a-z_]+", c) for c in above.filled):
            raise Unreadable(
                above.line,
                f"this could be a title, or a header with fewer cells than line {header.line}; quote the "
                f"cells that hold {self.separator!r}, or {_HEADER_FIX}",
            )
        self._check_below(header, sample[at + 1 :], typed=False)
        return header

    def _check_below(self, header: _Record, below: list[_Record], typed: bool) -> None:
        """Refuse a row that may be the real header, a second one, or units."""
        for at, record in enumerate(below[:10]):
            apart = record.line > (below[at - 1] if at else header).line + 1
            if (at and (typed or not apart)) or not record.could_be_names or record.cells == header.cells:
                continue
            rest = [other.cells for other in below[at + 1 :] if other.cells != header.cells]
            figures = [
                cell
                for cell, *others in zip(record.cells, *rest, strict=False)
                if others and all(map(_NUMERIC_CELL.fullmatch, others))
            ]
            units = any(figures) and all(re.fullmatch(r"[(\[].*[)\]]", cell) for cell in record.filled)
            titled = apart and not at and any(" " in cell for cell in header.cells) and bool(rest)
            spaced = at + 1 < len(below) and below[at + 1].line > record.line + 1
            second = any(figures) and (len(rest) > 1 or apart)
            if units or (not typed and (second or (titled and not spaced))):
                raise Unreadable(
                    record.line,
                    f"this looks like column names or units, but so does line {header.line}; remove the one "
                    f"that is not the header, or {_HEADER_FIX}",
                )

    def rows(self, text: IO[str]) -> Iterator[Row | Unreadable]:
        """Yield the rows. One of the wrong width is yielded as an error, so that later ones are checked."""
        names, width = self.names, len(self.names)
        lines = _lines(text, self._limit)
        records = _records(lines, self.separator, self.line, self._limit, trim=not self._flags.verbatim)
        header = next(records).cells
        for line, cells in records:
            if cells == header and width > 1:
                self._notes.add("header", f"line {line} repeats the header, and is left out")
            elif len(cells) < width or any(cells[width:]):
                remedy = "add the missing ones, or remove the line"
                if len(cells) > width:
                    remedy = f"put a cell that holds {self.separator!r} in quotes"
                yield Unreadable(line, f"the header has {width} cells, and this has {len(cells)}; {remedy}")
            else:
                pairs = zip(names, cells, strict=False)
                yield Row(line, {name: cell for name, cell in pairs if cell or not is_unnamed(name)})


def is_unnamed(name: str) -> bool:
    return name.startswith(UNNAMED) and name[1:].isdigit()
