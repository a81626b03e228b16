"""Loads the SQL in `sql/`, and replaces each "$" with a namespace's prefix.

SQLite compiles a statement again whenever a parameter that affected its query plan changes. To avoid that,
statements say `LIMIT 0 + ?`, and name their index where a parameter could match a partial one.

A statement with `OR FAIL` does not undo its own changes after an error, so SQLite need not copy each page
first. An error rolls back the whole transaction anyway.

"$$" stands for a plain "$", which JSON paths need. "$is_paused" stands for the test below.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("sql")

# Whether the lane of the row `g` is paused. SQLite evaluates the first test only once in a statement.
_IS_PAUSED = """(EXISTS (SELECT 1 FROM $pauses) AND (
    EXISTS (SELECT 1 FROM $pauses p WHERE p.queue = g.queue AND p.name IN ('', g.name))
    OR EXISTS (SELECT 1 FROM $pauses p WHERE p.queue = '' AND p.name IN ('', g.name))
))"""
# A row of `members` in the shape of `Member` in groups.py, less any defaults at its end.
_AS_MEMBER = """CASE WHEN expires_at IS NULL AND permit_costs IS NULL AND cost IN ('1', '1.0')
    THEN json_array(rank, run_at, seq, size)
    ELSE json_array(rank, run_at, seq, size, expires_at, cost, json(permit_costs))
END"""


@cache
def _templates() -> dict[str, str]:
    found: dict[str, str] = {}
    for path in _FOLDER.glob("*.sql"):
        parts = re.split(r"^-- name: (\w+)$", path.read_text(), flags=re.MULTILINE)
        found.update(zip(parts[1::2], parts[2::2], strict=True))
    return found


def _render(template: str, prefix: str) -> str:
    text = re.sub(r"--.*", "", template).strip().replace("$is_paused", _IS_PAUSED)
    text = text.replace("$as_member", _AS_MEMBER)
    return "$".join(part.replace("$", f"{prefix}__") for part in text.split("$$"))


@lru_cache(maxsize=64)
def statements(prefix: str) -> dict[str, str]:
    """The statements that transactions run, by name."""
    return {name: _render(template, prefix) for name, template in _templates().items()}


@lru_cache(maxsize=1_024)
def with_rows(sql: str, count: int) -> str:
    """The statement with its one row of `VALUES` repeated."""
    before, row, after = re.split(r"(?<=VALUES )(\([^()]*\))", sql)
    return before + ", ".join([row] * count) + after


def schema_script(name: str, prefix: str) -> list[str]:
    """The statements of a file in `sql/schema/`. They are split because `executescript` would commit."""
    return _render((_FOLDER / "schema" / f"{name}.sql").read_text(), prefix).removesuffix(";").split(";")
