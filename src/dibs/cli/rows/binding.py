"""Matching a file's columns to a handler's arguments, to make each row's payload and key."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from dibs import InvalidTask
from dibs.app.introspection import HandlerDescription
from dibs.cli.rows.cells import Column, FileFormat
from dibs.cli.rows.common import TYPES, FileOptions, Row
from dibs.cli.rows.csv_rows import folded, is_unnamed
from dibs.errors import shown


def expected_names(handler: HandlerDescription | None, flags: FileOptions) -> set[str]:
    """Return the folded names whose presence marks a line as the header."""
    arguments = handler.arguments if handler else ()
    named = (name for name, _ in (*flags.columns, *flags.types))
    return set(map(folded, (*arguments, *named, *flags.key_fields, *flags.skips)))


class Binding:
    """Maps columns to arguments. `header` is None for JSON, whose rows each have their own names."""

    def __init__(
        self, handler: HandlerDescription | None, header: Collection[str] | None, file_format: FileFormat
    ) -> None:
        self._handler, self._header, self._file_format, self._flags = (
            handler,
            header,
            file_format,
            file_format.flags,
        )
        self._arguments = handler.arguments if handler else {}
        self._required = handler.required if handler else frozenset()
        self._takes_any = handler is None or handler.takes_others
        self._others = handler.others if handler else Any
        self._renames = {folded(name): argument for name, argument in self._flags.columns}
        self._types = {folded(name): TYPES[kind] for name, kind in self._flags.types}
        self._skips = set(map(folded, self._flags.skips))
        self._keys = [folded(name) for name in self._flags.key_fields]
        self._columns: dict[str, tuple[str | None, Column]] = {}
        self._key_columns: list[list[str]] = []
        for argument in self._renames.values():
            if argument not in self._arguments and not self._takes_any:
                raise InvalidTask(f"--column: there is no argument {shown(argument)}; {self._takes()}")

    def _takes(self) -> str:
        return f"the handler takes {', '.join(self._arguments) or 'none'}"

    def _argument(self, name: str) -> str | None:
        """Return the argument that a column fills, or None if the column is left out."""
        fold = folded(name)
        if fold in self._skips:
            return None
        if fold in self._renames:
            return self._renames[fold]
        if name in self._arguments:
            return name
        if len(alike := [argument for argument in self._arguments if folded(argument) == fold]) == 1:
            return alike[0]
        if not self._takes_any or (self._header is not None and is_unnamed(name)):
            return None
        if self._header is None or self._flags.verbatim:
            return name
        words = re.split(r"[\s_-]+", unicodedata.normalize("NFC", name))
        # `Order ID` is a label for people, while `orderId` is already some program's name.
        label = all(word.isalnum() and (word.isupper() or word[1:] == word[1:].lower()) for word in words)
        return "_".join(words).lower() if label else name

    def _column(self, name: str) -> tuple[str | None, Column]:
        if name not in self._columns:
            argument = self._argument(name)
            annotation = str if argument is None else self._arguments.get(argument, self._others)
            annotation = (
                self._types.get(folded(name)) or self._types.get(folded(argument or "")) or annotation
            )
            self._columns[name] = argument, Column(name, annotation, self._file_format)
        return self._columns[name]

    def _aliases(self, name: str) -> set[str]:
        return {folded(name), folded(self._column(name)[0] or name)}

    def observe(self, row: Row) -> None:
        for name, cell in row.values.items():
            self._column(name)[1].observe(row.line, cell)

    def check_columns(self) -> None:
        """Refuse columns and options that do not match. Call this once every row has been observed."""
        for name in self._header or ():
            if not is_unnamed(name):
                self._column(name)
        names, flags = list(self._columns), self._flags
        listed = ", ".join(map(shown, names[:30]))
        known = {fold for name in names for fold in self._aliases(name)}
        for option, wanted in (
            ("--key-field", flags.key_fields),
            ("--skip", flags.skips),
            ("--column", [name for name, _ in flags.columns]),
            ("--type", [name for name, _ in flags.types]),
        ):
            if absent := [name for name in wanted if folded(name) not in known]:
                raise InvalidTask(f"{option}: there is no column {shown(absent[0])}; there are {listed}")
        self._key_columns = [[n for n in names if key in self._aliases(n)] for key in self._keys]
        given = {argument for argument, _ in self._columns.values()}
        unfilled = [argument for argument in self._arguments if argument not in given]
        if missing := [argument for argument in unfilled if argument in self._required]:
            raise InvalidTask(
                f"no column gives the argument {missing[0]!r}; there are {listed}. Rename one, or "
                f"give --column COLUMN={missing[0]}"
            )
        for name, (argument, _) in self._columns.items():
            if argument is None and folded(name) not in (*self._skips, *self._keys):
                self._leave_out(name, unfilled)
        self._add_notes()

    def _leave_out(self, name: str, unfilled: list[str]) -> None:
        """Skip an unknown column, or refuse it if it may be meant for an argument that has none."""
        if unfilled or self._takes_any:
            meant = next(iter(get_close_matches(name.lower(), unfilled, 1, 0)), "ARGUMENT")
            what = "has no name" if is_unnamed(name) else f"is not an argument: {self._takes()}"
            raise InvalidTask(
                f"column {shown(name)} {what}. Give --skip {shown(name)} or "
                f"--column {shown(f'{name}={meant}')}"
            )
        self._file_format.notes.add(
            f"extra {name}", f"column {shown(name)} is left out, since {self._takes()}"
        )

    def _add_notes(self) -> None:
        notes, passed = self._file_format.notes, {n: pair for n, pair in self._columns.items() if pair[0]}
        chosen = {*self._arguments, *self._renames.values()}
        if changed := [
            f"{shown(n)} as {to}" for n, (to, _) in passed.items() if to != n and to not in chosen
        ]:
            notes.add(
                "names", f"columns are passed in lower case: {', '.join(changed)}; --verbatim keeps them"
            )
        if untyped := [argument for argument, column in passed.values() if column.looks_typed]:
            remedy = "annotate the handler" if self._handler else "give --app MODULE:APP"
            notes.add(
                "text",
                f"the cells of {', '.join(map(shown, untyped))} stay text; to convert them, {remedy}, or "
                f"give --type, as in --type {untyped[0]}=int",
            )

    def read(self, row: Row) -> tuple[dict[str, Any], str | None]:
        """Return the row's payload and key."""
        payload: dict[str, Any] = {}
        values: dict[str, Any] = {}
        sources: dict[str, str] = {}
        for name, cell in row.values.items():
            argument, column = self._columns[name]
            if argument is not None and sources.setdefault(argument, name) != name:
                raise InvalidTask(f"{shown(sources[argument])} and {shown(name)} both give {shown(argument)}")
            try:
                if cell != "" or self._header is None:
                    values[name] = column.convert(row.line, cell)
                elif argument in self._arguments and argument not in self._required:
                    continue
                else:
                    values[name] = self._blank(argument, column)
            except InvalidTask as error:
                raise InvalidTask(f"column {shown(name)}: {error}") from None
            if argument is not None:
                payload[argument] = values[name]
        ordered = {name: payload[name] for name in self._arguments if name in payload}
        return ordered | payload, self._key(values)

    def _blank(self, argument: str | None, column: Column) -> str | None:
        if column.nullable:
            return None
        if column.kind in (str, object):
            return ""
        if argument in self._arguments:
            raise InvalidTask("it is empty, and the argument has no default; fill it in")
        return None

    def _key(self, values: dict[str, Any]) -> str | None:
        parts = []
        for field, names in zip(self._flags.key_fields, self._key_columns, strict=True):
            value = next((values[name] for name in names if name in values), None)
            if value in (None, "") or isinstance(value, list | dict):
                raise InvalidTask(
                    f"the key field {shown(field)} needs text or a number, and has {shown(value)}"
                )
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            parts.append(unicodedata.normalize("NFC", value) if isinstance(value, str) else json.dumps(value))
        return json.dumps(parts, ensure_ascii=False) if len(parts) > 1 else next(iter(parts), None)
