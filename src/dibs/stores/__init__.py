"""Where tasks live. A driver is imported only when a URL asks for it.

Read `contract.py` first, and then the SQLite store, which is the plainest. Each store's `__init__.py` says
where a claim, a retry and a step go in it.
"""

from __future__ import annotations

import re
from importlib import import_module

from dibs.errors import ConfigError, missing_extra
from dibs.stores.contract import Settings, Store
from dibs.stores.urls import redact

# Each store's schemes, with those that SQLAlchemy, Django and Celery users already have.
_SCHEMES = {
    "sqlite": r"memory|sqlite(\+(aiosqlite|pysqlite))?",
    "redis": r"(redis|valkey)s?(\+(sentinel|cluster|socket|unix))?|sentinel|unix",
    "postgres": r"(postgres|postgresql|pgsql|postgis|timescale|timescaledb)(\+\w+)?",
}


def open_store(settings: Settings) -> Store:
    """The store that the URL names, not yet connected."""
    scheme, separator, _ = settings.url.partition("://")
    package = next((name for name, pattern in _SCHEMES.items() if re.fullmatch(pattern, scheme)), None)
    if package is None or not separator:
        raise ConfigError(
            f"url: {redact(settings.url)!r} has an unknown scheme; use memory://, sqlite:///FILE, "
            "redis://HOST or postgresql://HOST/DATABASE"
        )
    try:
        module = import_module(f"dibs.stores.{package}")
    except ImportError as error:
        if package == "sqlite" or (error.name or "").startswith("dibs"):
            raise
        raise missing_extra(f"url: {scheme}://", package, error) from None
    store: Store = module.connect(settings)
    return store
