"""Converting a column's cells to the type of its argument."""

from __future__ import annotations

import math
import re
import unicodedata
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from msgspec import inspect as types

from dibs import InvalidTask
from dibs.cli.rows import parsing
from dibs.cli.rows.common import FileOptions, Notes
from dibs.cli.rows.json_rows import DECODER, ExactFloat
from dibs.cli.rows.parsing import COMMA, DAY_FIRST, MONTH_FIRST, POINT
from dibs.errors import shown

_KINDS: dict[type, type] = {
    types.StrType: str,
    types.IntType: int,
    types.FloatType: float,
    types.DecimalType: Decimal,
    types.BoolType: bool,
    types.DateType: date,
    types.DateTimeType: datetime,
    types.TimeType: time,
    types.UUIDType: bytes,  # `bytes` stands for any type that is decoded from a string as it is
    types.BytesType: bytes,
    types.ByteArrayType: bytes,
    types.TimeDeltaType: bytes,
    types.AnyType: object,
}
_NUMERIC = (int, float, Decimal)
_LEADING_ZERO = re.compile(r"-?0\d")
_WORDS = {
    POINT: "a decimal point",
    COMMA: "a decimal comma",
    DAY_FIRST: "the day first",
    MONTH_FIRST: "the month first",
}


class FileFormat:
    """What is known about how the whole file is written. `separator` is None for JSON."""

    def __init__(self, flags: FileOptions, separator: str | None, notes: Notes) -> None:
        self.flags, self.separator, self.notes = flags, separator, notes
        # For each decimal mark and order of dates, this has the first line that can be read in no other way.
        self.seen: dict[str, int] = {}


class Column:
    """Converts one column's cells. `kind` is `object` if their type is unknown, and `list` for JSON."""

    def __init__(self, name: str, annotation: Any, file_format: FileFormat) -> None:
        self.name, self._file_format = name, file_format
        self._seen: dict[str, int] = {}
        self._choices: list[Any] = []
        self.nullable = False
        self.kind = self._kind_of(types.type_info(annotation))
        # These describe the cells seen so far, in a column that has no type.
        self._all_numbers = self._all_booleans = True
        self._commas = self._filled = False

    def _kind_of(self, info: types.Type) -> type:
        if isinstance(info, types.Metadata):
            return self._kind_of(info.type)
        if isinstance(info, types.UnionType):
            self.nullable = info.includes_none
            kinds = {self._kind_of(one) for one in info.types if not isinstance(one, types.NoneType)}
            return next((kind for kind in (str, object, float, *_KINDS.values()) if kind in kinds), list)
        if isinstance(info, types.LiteralType | types.EnumType):
            literal = isinstance(info, types.LiteralType)
            self._choices += info.values if literal else [member.value for member in info.cls]  # type: ignore[union-attr]
            self.nullable |= None in self._choices
            return bytes
        if isinstance(info, types.CustomType) and not hasattr(info.cls, "model_validate_json"):
            return object if info.cls is object else bytes
        return _KINDS.get(type(info), list)

    def observe(self, line: int, cell: Any) -> None:
        """Note the decimal mark or the order of dates, if this cell allows only one."""
        if not isinstance(cell, str) or not cell:
            return
        readings: dict[str, str] = {}
        if self.kind in _NUMERIC and not cell.isdigit():
            readings = parsing.numbers(cell)
        elif self.kind in (date, datetime):
            readings = parsing.dates(cell)
        elif self.kind is object and self._file_format.separator:
            self._filled = True
            self._all_booleans = self._all_booleans and cell.lower() in ("true", "false")
            if self._all_numbers:
                readings = parsing.numbers(cell)
                self._all_numbers = bool(readings) and not _LEADING_ZERO.match(cell) and cell[0] != "+"
                self._commas |= "," in cell and COMMA in readings
        if len(readings) == 1:
            (way,) = readings
            self._seen.setdefault(way, line)
            if self.kind is not object:
                self._file_format.seen.setdefault(way, line)

    @property
    def looks_typed(self) -> bool:
        """Whether the column has no type and so stays text, though all its cells are numbers or booleans."""
        return self.kind is object and self._filled and (self._all_numbers or self._all_booleans)

    def convert(self, line: int, cell: Any) -> Any:
        """Return the cell's JSON value. Raises `InvalidTask` with the cause."""
        kind = self.kind
        if isinstance(cell, ExactFloat) and kind in (int, Decimal):
            return self._number(line, cell.digits, {POINT: cell.digits})
        if not isinstance(cell, str):
            return cell
        if kind in (str, object):
            return self._text(line, cell) if self._file_format.separator else cell
        if kind in _NUMERIC:
            return self._number(line, cell, parsing.numbers(cell.strip()))
        if kind in (date, datetime):
            return self._date(line, cell)
        if kind is time:
            return parsing.clock_time(cell) or cell
        if kind is bool:
            if (truth := parsing.BOOLEANS.get(cell.strip().lower())) is None:
                raise InvalidTask(f"{shown(cell)} is not true or false, yes or no, 1 or 0")
            return truth
        if kind is list and self._file_format.separator:
            try:
                return DECODER.decode(cell)
            except (ValueError, RecursionError) as error:
                raise InvalidTask(f'{shown(cell)} must be JSON, such as ["a", "b"]: {error}') from None
        return self._choice(cell) if self._choices else cell

    def _note(self, subject: str, line: int, sentence: str) -> None:
        self._file_format.notes.add(
            f"{subject} {self.name}", f"line {line}, column {shown(self.name)}: {sentence}"
        )

    def _text(self, line: int, cell: str) -> str:
        flags = self._file_format.flags
        if flags.verbatim or not cell:
            return cell
        commas = flags.decimal == COMMA or (flags.decimal is None and self._file_format.separator == ";")
        if self.kind is object and commas and self._all_numbers and self._commas:
            number = self._pick(line, cell, parsing.numbers(cell), flags.decimal, "--decimal", COMMA)
            if number != cell:
                keep = f"--type {self.name}=str keeps such cells as they are"
                self._note("comma", line, f"{shown(cell)} is written as {shown(number)}; {keep}")
            return number
        if "\xa0" in cell:
            self._note("spaces", line, f"{shown(cell)} has a no-break space, which is kept")
        if not unicodedata.is_normalized("NFC", cell):
            self._note(
                "accents", line, "accents are joined to their letters (NFC); --verbatim keeps them apart"
            )
            return unicodedata.normalize("NFC", cell)
        return cell

    def _choice(self, cell: str) -> Any:
        for same in (str, str.casefold):
            found = [choice for choice in self._choices if same(str(choice)) == same(cell)]
            if len(found) == 1:
                return found[0]
        return cell

    def _pick(
        self,
        line: int,
        cell: str,
        readings: dict[str, str],
        given: str | None,
        option: str,
        usual: str | None,
    ) -> str:
        """Choose among a cell's possible readings, or refuse it as ambiguous.

        The user's option decides first, then the column's other cells, then the file's, and last `usual`.
        """
        if given:
            if given not in readings:
                raise InvalidTask(f"{shown(cell)} does not have {_WORDS[given]}, as {option} {given} says")
            return readings[given]
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        shown_by = self._seen if self._seen.keys() & readings.keys() else self._file_format.seen
        ways = [way for way in readings if way in shown_by]
        if len(ways) == 1:
            way, reason = ways[0], f"line {shown_by[ways[0]]} has {_WORDS[ways[0]]}"
        elif usual and not ways:
            way, reason = usual, f"such a file usually has {_WORDS[usual]}"
        else:
            either = " or ".join(readings.values())
            raise InvalidTask(f"{shown(cell)} could be {either}; give {option} {' or '.join(readings)}")
        if readings[way] != cell or not ways or self.kind is int:
            told = f"{shown(cell)} is read as {readings[way]}, since {reason}; if not, give {option}"
            self._note("reading", line, told)
        return readings[way]

    def _number(self, line: int, cell: str, readings: dict[str, str]) -> Any:
        if not readings:
            raise InvalidTask(f"{shown(cell)} is not a number; write only the number, with no unit or word")
        separator, given = self._file_format.separator, self._file_format.flags.decimal
        usual = None
        if self.kind is not int and (separator == ";") == ("," in cell):
            usual = COMMA if separator == ";" else POINT
        literal = separator is None and readings.keys() == {POINT}
        digits = self._pick(line, cell, readings, None if literal else given, "--decimal", usual)
        if _LEADING_ZERO.match(digits):
            self._note("zeros", line, f"{shown(cell)} loses its leading zeros, since it is read as a number")
        if self.kind is Decimal:
            return str(Decimal(digits))
        if self.kind is float:
            if not math.isfinite(number := float(digits)):
                raise InvalidTask(f"{shown(cell)} is too large for a float")
            return number
        exact = Decimal(digits)
        if exact != exact.to_integral_value():
            raise InvalidTask(f"{shown(cell)} is not a whole number")
        # Spreadsheets save 123456789012 as 1.23457E+11.
        if "e" in digits.lower() and abs(exact) >= 10**10 and int(exact.as_tuple().exponent) > 0:
            raise InvalidTask(f"{shown(cell)} may have lost digits; format the column as text and save again")
        return int(exact)

    def _date(self, line: int, cell: str) -> str:
        readings = parsing.dates(cell)
        if not readings:
            serial = "; a spreadsheet's day number needs a date format" if parsing.numbers(cell) else ""
            raise InvalidTask(f"{shown(cell)} is not a date with a full year, such as 2030-01-31{serial}")
        value = self._pick(line, cell, readings, self._file_format.flags.dates, "--dates", None)
        moment = datetime.fromisoformat(value)
        if self.kind is date:
            if moment.time() != time():
                raise InvalidTask(f"{shown(cell)} has a time of day, which a date would lose")
            return moment.date().isoformat()
        if moment.tzinfo is None:
            self._note("zone", line, f"{shown(cell)} has no time zone, so the handler gets a naive datetime")
        return moment.isoformat()
