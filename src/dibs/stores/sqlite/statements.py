"""The SQL in `sql/`, by name, with a namespace's prefix filled in.

SQLite compiles a statement afresh whenever a parameter that it planned with changes. So they say
`LIMIT 0 + ?`, and name their index where a parameter could match a partial one.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("sql")


@cache
def _templates() -> dict[str, str]:
    found: dict[str, str] = {}
    for path in _FOLDER.glob("*.sql"):
        parts = re.split(r"^-- name: (\w+)$", path.read_text(), flags=re.MULTILINE)
        found.update(zip(parts[1::2], parts[2::2], strict=True))
    return found


@lru_cache(maxsize=64)
def statements(prefix: str) -> dict[str, str]:
    return {name: text.strip().replace("$", f"{prefix}__") for name, text in _templates().items()}


def migration(prefix: str, version: int) -> list[str]:
    """The statements that bring the schema to `version` from the one before."""
    text = re.sub(r"--.*", "", (_FOLDER / f"schema_{version}.sql").read_text())
    return [part for part in text.replace("$", f"{prefix}__").split(";") if part.strip()]
