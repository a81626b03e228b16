"""Loads the SQL in `sql/`, and fills in the names of a namespace.

In that SQL, `@name` is the namespace's object of that name, `@@name` is the same without its schema, and
`{NAME}` is a constant of this module, of contract.py or of a module of core.

The name of each function and type ends in a hash of all their text. Two versions of dibs therefore each
install and call a **function set** of their own, over the same tables.
"""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path

from dibs.core import hooks, records, rotation, writes
from dibs.stores import contract

FOLDER = Path(__file__).with_name("sql")
# Every other file holds functions.
_NOT_FUNCTIONS = ("schema.sql", "statements.sql", "migrations.sql")
# A generation lasts at least this long, and until this many tasks have started: see generations.sql.
GENERATION_TIME, GENERATION_STARTS = records.SECOND // 10, 200


class Statements:
    """The statements of statements.sql, by name, for one namespace."""

    def __init__(self, schema: str, prefix: str) -> None:
        self.schema = schema
        self._prefix = prefix
        self.function_set = hashlib.sha256(functions().encode()).hexdigest()[:8]
        self._functions = set(re.findall(r"CREATE (?:FUNCTION|PROCEDURE) @(\w+)", functions()))
        types = "|".join(re.findall(r"CREATE TYPE @(\w+)", functions()))
        self._types = re.compile(rf"(?<!@)@({types})\b")
        self._named = {name: self.fill(text) for name, text in sections("statements.sql").items()}

    def __getitem__(self, name: str) -> str:
        return self._named[name]

    def fill(self, text: str) -> str:
        """Put this namespace's names into a piece of SQL."""

        def versioned(call: re.Match[str]) -> str:
            return f"@{call[1]}_{self.function_set}(" if call[1] in self._functions else call[0]

        text = self._types.sub(rf"@\1_{self.function_set}", text)
        text = re.sub(r"@(\w+)\(", versioned, text).replace("{FUNCTION_SET}", self.function_set)
        text = text.replace("@@", f"{self._prefix}__").replace("@", f'"{self.schema}".{self._prefix}__')
        return text.replace("{SCHEMA}", f"'{self.schema}'")


@cache
def sections(file: str) -> dict[str, str]:
    """The parts of a file, each of which starts with a line `-- name: NAME`."""
    parts = re.split(r"^-- name: (\w+)$", (FOLDER / file).read_text(), flags=re.MULTILINE)
    return {name: _without_comments(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}


def schema() -> str:
    """The SQL that creates the tables."""
    return _without_comments((FOLDER / "schema.sql").read_text())


def function_files() -> list[Path]:
    """The types come first, since the functions' signatures name them."""
    paths = (path for path in FOLDER.glob("*.sql") if path.name not in _NOT_FUNCTIONS)
    return sorted(paths, key=lambda path: (path.name != "types.sql", path))


@cache
def functions() -> str:
    """The SQL that creates the functions. It has no comments, so that rewording one makes no new set."""
    constants = vars(records) | vars(rotation) | vars(hooks) | vars(writes) | vars(contract) | globals()
    text = "\n".join(_without_comments(path.read_text()) for path in function_files())
    return re.sub(r"\{([A-Z_]+)\}", lambda match: _literal(constants[match[1]]), text)


def _without_comments(text: str) -> str:
    return re.sub(r"\s*--( .*)?$", "", text, flags=re.MULTILINE).strip()


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"'{{{','.join(map(str, value))}}}'::bigint[]"
    if isinstance(value, bytes):
        return f"'{value.decode()}'::bytea"
    return f"'{value}'" if isinstance(value, str) else f"{value}::bigint"
