"""Where tasks live. A driver is imported only when a URL asks for it."""

from __future__ import annotations

from importlib import import_module

from dibs.errors import ConfigError, missing_extra
from dibs.stores.contract import Settings, Store
from dibs.stores.urls import redact

_PACKAGES = {
    "memory": "sqlite",
    "sqlite": "sqlite",
    "redis": "redis",
    "rediss": "redis",
    "valkey": "redis",
    "valkeys": "redis",
    "unix": "redis",
    "redis+sentinel": "redis",
    "rediss+sentinel": "redis",
    "redis+cluster": "redis",
    "rediss+cluster": "redis",
    "postgresql": "postgres",
    "postgres": "postgres",
}


def open_store(settings: Settings) -> Store:
    """The store that the URL names, not yet connected."""
    scheme, separator, _ = settings.url.partition("://")
    package = _PACKAGES.get(scheme) if separator else None
    if package is None:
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
