"""Which argument each column is, and so a row's payload and key."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from dibs import InvalidTask
from dibs.app.introspection import HandlerDescription
from dibs.cli.rows.cells import TYPES, Column, Habits
from dibs.cli.rows.reading import Hints, Row
from dibs.cli.rows.table import folded, is_unnamed
from dibs.errors import shown


def expected_names(handler: HandlerDescription | None, hints: Hints) -> set[str]:
    """Those that mark a line as the header."""
    arguments = handler.arguments if handler else ()
    named = (name for name, _ in (*hints.columns, *hints.types))
    return set(map(folded, (*arguments, *named, *hints.key_fields, *hints.skips)))


class Binding:
    """`header` is None for JSON, whose rows each have their own names."""

    def __init__(
        self, handler: HandlerDescription | None, header: Collection[str] | None, habits: Habits
    ) -> None:
        self._handler, self._header, self._habits, self._hints = handler, header, habits, habits.hints
        self._arguments = handler.arguments if handler else {}
        self._required = handler.required if handler else frozenset()
        self._takes_any = handler is None or handler.takes_others
        self._others = handler.others if handler else Any
        self._renames = {folded(name): argument for name, argument in self._hints.columns}
        self._types = {folded(name): TYPES[kind] for name, kind in self._hints.types}
        self._skips = set(map(folded, self._hints.skips))
        self._keys = [folded(name) for name in self._hints.key_fields]
        self._columns: dict[str, tuple[str | None, Column]] = {}
        self._key_columns: list[list[str]] = []
        for argument in self._renames.values():
            if argument not in self._arguments and not self._takes_any:
                raise InvalidTask(f"--column: there is no argument {shown(argument)}; {self._takes()}")

    def _takes(self) -> str:
        return f"the handler takes {', '.join(self._arguments) or 'none'}"

    def _argument(self, name: str) -> str | None:
        """None for a column that is not passed on."""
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
        if self._header is None or self._hints.verbatim:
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
            self._columns[name] = argument, Column(name, annotation, self._habits)
        return self._columns[name]

    def _answers_to(self, name: str) -> set[str]:
        return {folded(name), folded(self._column(name)[0] or name)}

    def survey(self, row: Row) -> None:
        for name, cell in row.values.items():
            self._column(name)[1].survey(row.line, cell)

    def check_columns(self) -> None:
        """Once every row has been surveyed."""
        for name in self._header or ():
            if not is_unnamed(name):
                self._column(name)
        names, hints = list(self._columns), self._hints
        listed = ", ".join(map(shown, names[:30]))
        known = {fold for name in names for fold in self._answers_to(name)}
        for option, wanted in (
            ("--key-field", hints.key_fields),
            ("--skip", hints.skips),
            ("--column", [name for name, _ in hints.columns]),
            ("--type", [name for name, _ in hints.types]),
        ):
            if absent := [name for name in wanted if folded(name) not in known]:
                raise InvalidTask(f"{option}: there is no column {shown(absent[0])}; there are {listed}")
        self._key_columns = [[n for n in names if key in self._answers_to(n)] for key in self._keys]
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
        self._tell()

    def _leave_out(self, name: str, unfilled: list[str]) -> None:
        """Only where it cannot have been meant for an argument, whose default would then stand in for it."""
        if unfilled or self._takes_any:
            meant = next(iter(get_close_matches(name.lower(), unfilled, 1, 0)), "ARGUMENT")
            what = "has no name" if is_unnamed(name) else f"is not an argument: {self._takes()}"
            raise InvalidTask(
                f"column {shown(name)} {what}. Give --skip {shown(name)} or "
                f"--column {shown(f'{name}={meant}')}"
            )
        self._habits.notes.add(f"extra {name}", f"column {shown(name)} is left out, since {self._takes()}")

    def _tell(self) -> None:
        notes, passed = self._habits.notes, {n: pair for n, pair in self._columns.items() if pair[0]}
        chosen = {*self._arguments, *self._renames.values()}
        if changed := [
            f"{shown(n)} as {to}" for n, (to, _) in passed.items() if to != n and to not in chosen
        ]:
            notes.add(
                "names", f"columns are passed in lower case: {', '.join(changed)}; --verbatim keeps them"
            )
        if untyped := [argument for argument, column in passed.values() if column.looks_typed]:
            cure = "annotate the handler" if self._handler else "give --app MODULE:APP"
            notes.add(
                "text",
                f"the cells of {', '.join(map(shown, untyped))} stay text; to convert them, {cure}, or give "
                f"--type, as in --type {untyped[0]}=int",
            )

    def read(self, row: Row) -> tuple[dict[str, Any], str | None]:
        """The payload and the key."""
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
        for field, names in zip(self._hints.key_fields, self._key_columns, strict=True):
            value = next((values[name] for name in names if name in values), None)
            if value in (None, "") or isinstance(value, list | dict):
                raise InvalidTask(
                    f"the key field {shown(field)} needs text or a number, and has {shown(value)}"
                )
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            parts.append(unicodedata.normalize("NFC", value) if isinstance(value, str) else json.dumps(value))
        return json.dumps(parts, ensure_ascii=False) if len(parts) > 1 else next(iter(parts), None)
