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
    # Keepalives protect a handler's own statements, to which dibs cannot give a deadline.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}
# Options in the URLs of hosted services that tune another driver's pool or prepared statements.
_FOR_OTHERS = (
    *("pgbouncer", "supa", "connection_limit", "pool_timeout", "pool_mode", "uselibpqcompat"),
    *("statement_cache_size", "prepared_statement_cache_size", "prepare_threshold", "prepareThreshold"),
)
# How asyncpg, JDBC and node-postgres write what libpq or dibs writes otherwise.
_SPELLINGS = {
    r"ssl=([Tt]rue|1)|sslmode=no-verify": "sslmode=require",
    r"ssl=([Ff]alse|0)": "sslmode=disable",
    r"ssl=(.*)": r"sslmode=\1",
    r"currentSchema=(.*)": r"schema=\1",
}


class Address:
    def __init__(self, url: str) -> None:
        self.shown = redact(url)
        scheme, _, place = url.partition("://")
        base, _, query = f"postgresql://{place}".partition("?")
        if "+" in scheme:  # SQLAlchemy writes a space as a plus sign, which libpq would keep
            query = query.replace("+", "%20")
        options = [_respelled(option) for option in query.split("&") if option]
        self.ignored = [name for option in options if (name := option.partition("=")[0]) in _FOR_OTHERS]
        schemas = [option for option in options if option.startswith("schema=")]
        self.schema = checked_schema(unquote(schemas[-1].partition("=")[2])) if schemas else None
        rest = "&".join(one for one in options if one.partition("=")[0] not in ("schema", *self.ignored))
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


def _respelled(option: str) -> str:
    for pattern, spelling in _SPELLINGS.items():
        if match := re.fullmatch(pattern, option):
            return match.expand(spelling)
    return option


def checked_schema(name: str) -> str:
    # The name is written into the bodies of functions, where it cannot be quoted safely.
    if not re.fullmatch(r"[\w .-]+", name) or len(name.encode()) > 63:
        raise ConfigError(
            f"url: cannot use the schema {name!r}; set ?schema= to up to 63 letters, digits, _ - and ."
        )
    return name
