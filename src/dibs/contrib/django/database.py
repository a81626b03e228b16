"""One of Django's `DATABASES` as a dibs store."""

from __future__ import annotations

import functools
import os
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from django.db import connections

from dibs import ConfigError
from dibs.errors import shown

MEMORY = "memory://"
_WAY_OUT = "give a URL in place of DATABASE, and tasks are stored after each commit"


def check(alias: Any) -> None:
    """Raise `ConfigError` unless the queue can live in this database. Nothing connects."""
    if not isinstance(alias, str) or alias not in connections.settings:
        raise ConfigError(f"DATABASE: {shown(alias)} is not one of DATABASES: {', '.join(connections)}")
    db: Any = connections[alias]
    if db.vendor not in ("postgresql", "sqlite"):
        raise ConfigError(
            f"DATABASE: {alias!r} is {db.display_name}, but a queue can share only a PostgreSQL or SQLite "
            f"database; {_WAY_OUT}"
        )
    if db.vendor == "postgresql" and db.Database.__name__ != "psycopg":
        raise ConfigError(
            f"DATABASE: {alias!r} uses {db.Database.__name__}, whose transactions dibs cannot join; install "
            "psycopg 3, which Django then prefers, with: pip install 'dibs[postgres]'"
        )


def url(alias: str) -> str:
    """Return the URL of the database as it is now. One in memory gets a store in memory beside it."""
    given = connections.settings[alias]
    return _url(alias, given["NAME"], given["HOST"], given["PORT"])


@functools.lru_cache(maxsize=64)
def _url(alias: str, *_: object) -> str:
    db: Any = connections[alias]
    params = db.get_connection_params()
    if db.vendor == "postgresql":
        return _postgres_url(params, db.settings_dict["OPTIONS"].get("assume_role"))
    if db.is_in_memory_db():
        return MEMORY
    path = os.fspath(params["database"])
    path = os.path.abspath(unquote(urlsplit(path).path) if path.startswith("file:") else path)
    return f"sqlite:///file:{quote(path, errors='surrogateescape')}?uri=true"


def _postgres_url(params: dict[str, Any], role: str | None) -> str:
    from psycopg import pq

    # The other parameters are for psycopg's own objects, which the store does not use.
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} - {"client_encoding"}
    given = {name: str(value) for name, value in params.items() if name in known and value is not None}
    if role:
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={escaped}".strip()
    name = quote(given.pop("dbname", ""), safe="")
    return f"postgresql:///{name}?{urlencode(given, quote_via=quote)}".rstrip("?")
