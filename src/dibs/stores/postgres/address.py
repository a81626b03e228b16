"""A postgresql:// URL: whatever libpq takes, and `schema`."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from dibs.errors import ConfigError
from dibs.stores.urls import redact

_DEFAULTS = {
    "target_session_attrs": "read-write",
    "fallback_application_name": "dibs",
    # For a handler's own statements, which dibs cannot give a deadline.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}


class Address:
    def __init__(self, url: str) -> None:
        self.shown = redact(url)
        base, _, query = url.partition("?")
        options = [option for option in query.split("&") if option]
        schemas = [option for option in options if option.startswith("schema=")]
        self.schema = checked_schema(unquote(schemas[-1].partition("=")[2])) if schemas else None
        rest = "&".join(option for option in options if option not in schemas)
        # libpq would take part of such a password for the host or the database, and quote it in its errors.
        if not re.fullmatch(r"\w+://([^@/]*@)?[^@]*", base) or re.search(r"(^|&)[^=]*@", query):
            raise self._malformed()
        try:
            given = conninfo_to_dict(f"{base}?{rest}" if rest else base)
        except (psycopg.Error, ValueError):
            raise self._malformed() from None
        if not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            raise self._malformed()
        self.params: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}

    def _malformed(self) -> ConfigError:
        return ConfigError(
            f"url: cannot read {self.shown!r}; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
            "@ / ? and % in the password percent-encoded, and no options but libpq's and schema"
        )


def checked_schema(name: str) -> str:
    # It is written into the bodies of functions, where no quoting would hold.
    if not re.fullmatch(r"[\w .-]+", name) or len(name.encode()) > 63:
        raise ConfigError(
            f"url: cannot use the schema {name!r}; set ?schema= to up to 63 letters, digits, _ - and ."
        )
    return name
