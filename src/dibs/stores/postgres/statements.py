"""The SQL in `sql/`, with a namespace's names and the constants of records.py filled in."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from dibs.core import records

VERSION = 1
_FOLDER = Path(__file__).with_name("sql")


class Statements:
    def __init__(self, schema: str, prefix: str) -> None:
        self.schema = schema
        self._prefix = prefix
        self._named = {name: self._fill(text) for name, text in _named().items()}

    def __getitem__(self, name: str) -> str:
        return self._named[name]

    def creation(self) -> str:
        """Makes the namespace, unless it is there by the time that it has the lock."""
        return self["create"].replace("{SCRIPT}", self._fill(_script()))

    def silent_call(self, request: str) -> str:
        """One message that does what `serve` does, but sends no notification. `request` is a literal."""
        return self["serve_silently"].replace("{CALL}", self["call_silently"]).replace("{REQUEST}", request)

    def _fill(self, text: str) -> str:
        text = text.replace("@@", f"{self._prefix}__").replace("@", f'"{self.schema}".{self._prefix}__')
        return text.replace("{SCHEMA}", f"'{self.schema}'")


def locating() -> str:
    return _named()["locate"]


@cache
def _named() -> dict[str, str]:
    parts = re.split(r"^-- name: (\w+)$", (_FOLDER / "admin.sql").read_text(), flags=re.MULTILINE)
    return {name: _bare(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}


@cache
def _script() -> str:
    tables = [_FOLDER / f"schema_{version}.sql" for version in range(1, VERSION + 1)]
    functions = sorted(set(_FOLDER.glob("*.sql")) - {*tables, _FOLDER / "admin.sql"})
    text = "\n".join(_bare(path.read_text()) for path in (*tables, *functions))
    return re.sub(r"\{([A-Z_]+)\}", lambda match: _literal(getattr(records, match[1])), text)


def _bare(text: str) -> str:
    return re.sub(r"-- .*", "", text).strip()


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"'{{{','.join(map(str, value))}}}'::bigint[]"
    if isinstance(value, bytes):
        return f"'{value.decode()}'::bytea"
    return f"'{value}'" if isinstance(value, str) else f"{value}::bigint"
