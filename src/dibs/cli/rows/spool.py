"""Checked rows, kept on disk until all are checked, so that memory does not grow with the file."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import msgspec

from dibs import InvalidTask
from dibs.client.admin import MAX_BATCH
from dibs.errors import shown

_PART_BYTES = 16 << 20


class CheckedRow(NamedTuple):
    line: int
    key: str | None
    payload: bytes

    def has_payload(self, other: Any) -> bool:
        """Compare as a task's key does: the order of fields is ignored, but 1 is not 1.0 or true."""
        own = msgspec.json.decode(self.payload)
        return msgspec.json.encode(own, order="sorted") == msgspec.json.encode(other, order="sorted")


class Spool:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # This makes a temporary file, which is deleted on closing.
        self._db.execute("CREATE TABLE rows (line, key UNIQUE, payload)")
        self.count = 0

    def close(self) -> None:
        self._db.close()

    def add(self, row: CheckedRow) -> None:
        """A row that repeats an earlier one's key and payload is dropped."""
        if self._db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?)", row).rowcount:
            self.count += 1
            return
        line, payload = self._db.execute("SELECT line, payload FROM rows WHERE key = ?", [row.key]).fetchone()
        if not row.has_payload(msgspec.json.decode(payload)):
            raise InvalidTask(
                f"the key {shown(row.key)} is on line {line} too, with other values; remove one, or add a "
                "second --key-field"
            )

    def parts(self) -> Iterator[list[CheckedRow]]:
        """Yield the rows in the file's order, in parts that are small enough to store atomically."""
        part: list[CheckedRow] = []
        size = 0
        for row in starmap(CheckedRow, self._db.execute("SELECT * FROM rows ORDER BY rowid")):
            part.append(row)
            size += len(row.payload)
            if len(part) == MAX_BATCH or size > _PART_BYTES:
                yield part
                part, size = [], 0
        if part:
            yield part
