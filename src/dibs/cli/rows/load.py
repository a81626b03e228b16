"""Checking every row of a file, and only then storing them."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

import msgspec

from dibs import Client, DibsError, Handler, InvalidTask
from dibs.app.introspection import HandlerDescription
from dibs.cli import progress, terminal
from dibs.cli.connecting import missing_file
from dibs.cli.rows import json_rows
from dibs.cli.rows.binding import Binding, expected_names
from dibs.cli.rows.cells import FileFormat
from dibs.cli.rows.common import FileOptions, Notes, Row, Unreadable
from dibs.cli.rows.csv_rows import CsvTable
from dibs.cli.rows.source import Source, private_copy
from dibs.cli.rows.spool import CheckedRow, Spool
from dibs.client import admin
from dibs.errors import shown, unknown_parent

_MAX_PROBLEMS = 10
# A row may be this many times longer than a payload, since it has escapes, and columns that are left out.
_ROW_SLACK = 8


class FileLoader:
    """One run of `dibs enqueue --from`."""

    def __init__(
        self,
        client: Client,
        name: str,
        handler: Handler[Any, Any, Any] | None,
        options: dict[str, Any],
        flags: FileOptions,
    ) -> None:
        self._client, self._name, self._flags = client, name, flags
        self._handler = handler and handler.using(**options)
        self._described = HandlerDescription(self._handler) if self._handler else None
        self._template = (
            self._described.template() if self._described else admin.TaskTemplate(name, **options)
        )
        if self._template.unique or (self._template.key and not flags.key_fields):
            raise InvalidTask(f"handler {name!r} declares a key or unique, so all rows would give one task")
        if self._template.is_debounced and flags.key_fields:
            raise InvalidTask("debounce: it cannot be combined with --key-field, which gives each task a key")
        self._notes = Notes()
        self._problems: list[str] = []
        self._refused = self._rows = 0

    def run(self, path: str, dry_run: bool, as_json: bool) -> None:
        label = "standard input" if path == "-" else path
        with contextlib.closing(Spool()) as spool:
            try:
                with private_copy(path) as file:
                    self._check_file(Source(file, self._flags.encoding, self._notes), spool)
                known = 0 if self._problems else self._check_store(spool)
            except InvalidTask as error:
                self._refuse(str(error))
            except sqlite3.Error as error:
                self._refuse(f"the checked rows cannot be kept in the temporary folder ($TMPDIR): {error}")
            for note in self._notes.by_subject.values():
                terminal.warn(f"{label}: {note}")
            if self._problems:
                lines = [f"{label}: {problem}" for problem in self._problems]
                if more := self._refused - len(self._problems):
                    lines.append(f"and {more:,} more")
                raise InvalidTask("\n".join(["nothing was stored.", *lines]))
            if not dry_run:
                known += self._store(spool)
            elif not as_json:
                for part in spool.parts():
                    terminal.say(*(terminal.literal(msgspec.json.decode(row.payload)) for row in part))
            self._print_summary(spool.count - known, dry_run, as_json)

    def _refuse(self, problem: str) -> None:
        self._refused += 1
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)

    def _check_file(self, source: Source, spool: Spool) -> None:
        flags, table = self._flags, None
        limit = _ROW_SLACK * max(admin.size_limits(self._client).payload, 1 << 20)
        with source.text() as text:
            head = text.read(1 << 16)
        if not head.strip("\ufeff \t\n"):
            raise InvalidTask("it is empty")
        if flags.format == "csv" or not (flags.format or json_rows.looks_like_json(head)):
            with source.text() as text:
                table = CsvTable(text, expected_names(self._described, flags), flags, self._notes, limit)
        file_format = FileFormat(flags, table.separator if table else None, self._notes)
        binding = Binding(self._described, table.names if table else None, file_format)
        # The file is read twice, since only a cell near its end may show how to read 01/02/2030.
        for row in _read(source, table, limit, "Reading"):
            self._rows += 1
            if isinstance(row, Row):
                binding.observe(row)
        if not self._rows:
            self._notes.add("rows", "it has no rows")
            if table is None:
                return
        try:
            binding.check_columns()
        except InvalidTask as error:
            raise Unreadable(table.line, str(error)) if table else error from None
        for row in _read(source, table, limit, "Checking"):
            if isinstance(row, Unreadable):
                self._refuse(str(row))
                continue
            try:
                spool.add(self._check_row(row.line, *binding.read(row)))
            except InvalidTask as error:
                self._refuse(f"line {row.line}: {error}")

    def _check_row(self, line: int, payload: dict[str, Any], key: str | None) -> CheckedRow:
        lists = [name for name, value in payload.items() if self._rows == 1 and isinstance(value, list)]
        if wrapped := [name for name in lists if payload[name] and isinstance(payload[name][0], dict)]:
            self._notes.add(
                "wrapped",
                f"it is one object, and so one task; for one from each of {shown(wrapped[0])}, give "
                "that array alone",
            )
        if self._handler:
            payload = dict(self._handler.new_task(payload).payload or {})
        return CheckedRow(line, key, self._template.check(self._client, payload, key))

    def _check_store(self, spool: Spool) -> int:
        """Check the parents and keys against the store, and return how many keys name a task already."""
        client, after, known = self._client, self._template.after, 0
        if missing_file(client):
            client = Client("memory://")  # It is equally empty, and a dry run must not create the file.
        for parent, found in zip(after, client.get_many(after), strict=True):
            if found is None:
                raise unknown_parent(self._name, parent)
        if not self._flags.key_fields:
            return 0
        with progress.bar("Comparing", spool.count) as advance:
            for part in spool.parts():
                tasks = client.get_many(self._template.id_for(row.key or "") for row in part)
                for row, task in zip(part, tasks, strict=True):
                    known += task is not None
                    if task and not row.has_payload(task.payload):
                        self._refuse(
                            f"line {row.line}: the key {shown(row.key)} already names task {task.id}, whose "
                            f"payload is {shown(task.payload)}; restore the row, or give it a new key"
                        )
                advance(len(part))
        return known

    def _store(self, spool: Spool) -> int:
        """Store the rows, and return how many of them a pending task took instead, by `debounce`."""
        stored = merged = 0
        with progress.bar("Storing", spool.count) as advance:
            for part in spool.parts():
                try:
                    began = self._client.stats().at if self._template.is_debounced else None
                    tasks = self._client.enqueue_many(
                        self._template.new_task(msgspec.json.decode(row.payload), row.key) for row in part
                    )
                except (DibsError, KeyboardInterrupt):
                    again = "adds only what is missing" if self._flags.key_fields else "would repeat them"
                    terminal.warn(
                        f"stopped with {terminal.counted(stored)} stored, from above line {part[0].line}. "
                        f"From there to line {part[-1].line}, all are stored or none is. A rerun {again}"
                    )
                    raise
                if began:
                    merged += len(part) - len({task.id for task in tasks if task.created_at >= began})
                stored += len(part)
                advance(len(part))
        return merged

    def _print_summary(self, new: int, dry_run: bool, as_json: bool) -> None:
        old = self._rows - new
        debounced = self._template.is_debounced
        verb = "Enqueued" if not dry_run else "Would enqueue at most" if debounced else "Would enqueue"
        fate = "replaced the payload of a pending task" if debounced else "had a task already"
        sentence = f"{verb} {terminal.counted(new)}"
        sentence += f"; {terminal.counted(old, 'row')} {fate}." if old else "."
        if dry_run and not as_json:
            terminal.say_on_stderr(sentence)
        else:
            counts = {"rows": self._rows, "enqueued": new, "existing": old, "dry_run": dry_run}
            terminal.answer(as_json, counts, sentence)


def _read(source: Source, table: CsvTable | None, limit: int, title: str) -> Iterator[Row | Unreadable]:
    with source.text() as text, progress.bar(title, source.size) as advance:
        done = 0
        for count, row in enumerate(table.rows(text) if table else json_rows.rows(text, limit)):
            yield row
            if not count % 1_000:
                advance(source.position - done)
                done = source.position
        advance(source.size - done)
